"""What stands in for each function that ``pm.sample`` calls to make a fit.

Each is given the blocks, ``pm.sample``'s variables, and the call that it stands in for.
"""

import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import pymc as pm
from pytensor.compile.mode import get_mode

from leapwatch._backends.pymc.evaluate import plain_python
from leapwatch._compat.pymc import is_supported, sample_arguments
from leapwatch._pickles import import_private
from leapwatch._report.phrases import quoted
from leapwatch._types import Args, Options
from leapwatch._watch.block import Block
from leapwatch._watch.pymc import own
from leapwatch._watch.pymc.fit import Fit

if TYPE_CHECKING:
    from leapwatch._record.record import Record

# With another value for one of these, nutpie does not return a trace of NUTS in memory.
_USUAL = {"sampler": "nuts", "zarr_store": None, "blocking": True, "return_raw_trace": False}
# A fit of PyMC's own sampler is known by its step. With it is the way to a compiled step.
_fits: WeakKeyDictionary[object, tuple[Fit, Callable[[], Any] | None]] = WeakKeyDictionary()
# The fit that PyMC is handing to nutpie, with its starts and step if it is to be tuned.
_external: ContextVar[tuple[Fit, Any] | None] = ContextVar("external", default=None)


def take(
    name: str, blocks: list[Block], function: Callable[..., Any], args: Args, kwargs: Options
) -> object:
    arguments = sample_arguments()
    if arguments is None:
        return function(*args, **kwargs)
    if not is_supported():
        if name in ("run_external", "run_chains", "run_population"):
            why = f"PyMC is {pm.__version__}, and leapwatch needs 5.28 or 6"
            Fit(blocks, arguments).leave_unwatched(why)
        return function(*args, **kwargs)
    return _STEPS[name](blocks, arguments, partial(function, *args, **kwargs))


def _initialise(blocks: list[Block], arguments: Options, call: partial) -> object:
    """PyMC is about to compile its NUTS, which a tuned fit is spared."""
    fit = Fit(blocks, arguments)
    own_options = inspect.signature(call.func).parameters
    fit.choose_sampler({k: v for k, v in call.keywords.items() if k not in own_options})
    starts, step = _uncompiled(fit, call) or call()
    _fits[step] = fit, call if fit.is_to_tune else None
    return starts, step


def _uncompiled(fit: Fit, init_nuts: Callable[..., Any]) -> tuple[list[Options], object] | None:
    """PyMC's starting points, and a step that has its density in plain Python."""
    if not fit.is_to_tune:
        return None
    mode = get_mode("FAST_COMPILE").including("stabilize")
    try:
        with plain_python(), warnings.catch_warnings(action="ignore"):
            return init_nuts(quiet=True, compile_kwargs={"mode": mode})
    # If the model is at fault, its own sampler raises the error that the program expects.
    except Exception as error:
        fit.leave_after(error)
        return None


def _run_chains(blocks: list[Block], arguments: Options, call: partial) -> None:
    loop = dict(call.keywords)
    fit, compile_step = _fits.get(loop["step"], (None, None))
    if fit is None or arguments["provided_steps"]:
        fit = Fit(blocks, arguments)
        fit.choose_sampler({}, _why_not_nuts(arguments))
    if fit.is_to_tune:
        saves_warmup = not arguments["discard_tuned_samples"]
        if record := _run_tuned(fit, loop["start"], loop["step"], saves_warmup):
            return own.fill_traces(fit, record, loop)
    if compile_step:
        loop["start"], loop["step"] = compile_step()
    return own.follow(fit, call.func, loop)


def _why_not_nuts(arguments: Options) -> str:
    model = arguments["model"]
    if discrete := [model.values_to_rvs[value].name for value in model.discrete_value_vars]:
        return f"the model has the discrete {quoted(discrete)}"
    if arguments["provided_steps"]:
        return "it names its own step="
    return "PyMC has no gradient for some of the model"


def _run_population(blocks: list[Block], arguments: Options, call: partial) -> object:
    Fit(blocks, arguments).leave_unwatched("a population sampler does not report its draws")
    return call()


def _make_result(blocks: list[Block], arguments: Options, call: partial) -> object:
    fit, _ = _fits.pop(arguments["step"], (None, None))
    if fit is None or fit.tuned_warmup is None:
        return call()
    return call(tune=fit.tuned_warmup)


def _run_external(blocks: list[Block], arguments: Options, call: partial) -> object:
    sampler, given = call.keywords["sampler"], call.keywords
    # That run reaches the patch of NumPyro's own method.
    if sampler == "numpyro":
        return call()
    fit = Fit(blocks, arguments)
    # PyMC 6 has the first of these, and PyMC 5 the others.
    settings = dict(given.get("nuts_kwargs") or given.get("nuts_sampler_kwargs") or {})
    settings |= {name: given[name] for name in given.keys() & {"target_accept"}}
    if sampler != "nutpie":
        fit.leave_unwatched(f"its sampler is {sampler}")
        return call()
    if unreadable := [name for name, usual in _USUAL.items() if settings.get(name, usual) != usual]:
        fit.leave_unwatched(f"it gives nutpie {unreadable[0]}=")
        return call()
    if (given["idata_kwargs"] or {}).get("include_transformed"):
        settings["include_transformed"] = True
    fit.choose_sampler(settings)
    options = {name: arguments[name] for name in ("model", "chains", "initvals")}
    init_nuts = partial(pm.init_nuts, random_seed=arguments["random_seed_list"], **options)
    token = _external.set((fit, _uncompiled(fit, init_nuts)))
    try:
        trace = call(progressbar=False)
    finally:
        _external.reset(token)
    if fit.tuned_warmup is not None:
        # PyMC 5 notes the number that was asked for.
        trace.posterior.attrs["tuning_steps"] = fit.tuned_warmup
    return trace


def _compile_nutpie(blocks: list[Block], arguments: Options, call: partial) -> object:
    """A fit that is to be tuned gets the call itself, in case it has to be left to nutpie."""
    found = _external.get()
    return call if found and found[0].is_to_tune else call()


def _run_nutpie(blocks: list[Block], arguments: Options, call: partial) -> object:
    found = _external.get()
    if found is None:
        return call()
    # This imports ArviZ, which PyMC's own sampler may not need.
    from leapwatch._watch.pymc import nutpie

    fit, uncompiled = found
    compiled, options = call.args[0], call.keywords
    if fit.is_to_tune:
        starts, step = uncompiled
        if record := _run_tuned(fit, starts, step, options.get("save_warmup", True)):
            from leapwatch._watch.pymc.nutpie_trace import nutpie_trace

            return nutpie_trace(fit, record, call.func, options)
        compiled = compiled()
    return nutpie.follow(fit, call.func, compiled, options)


def _run_tuned(
    fit: Fit, starts: list[Options], step: object, saves_warmup: bool
) -> "Record | None":
    """Only here is JAX imported."""
    return import_private("_watch.pymc.tuned").run_tuned(fit, starts, step, saves_warmup)


_STEPS: dict[str, Callable[[list[Block], Options, partial], object]] = {
    "initialise": _initialise,
    "run_chains": _run_chains,
    "run_population": _run_population,
    "make_result": _make_result,
    "run_external": _run_external,
    "compile_nutpie": _compile_nutpie,
    "run_nutpie": _run_nutpie,
}
