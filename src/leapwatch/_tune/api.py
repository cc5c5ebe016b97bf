"""`tune`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpyro.infer
from numpyro.infer import NUTS

from leapwatch._arguments import require_key, require_model
from leapwatch._backends.pymc.api import from_pymc, is_pymc
from leapwatch._compat import numpyro as private
from leapwatch._diagnose.api import read_and_diagnose
from leapwatch._driver.results import state_of
from leapwatch._geometry.columns import run_of
from leapwatch._geometry.mixing import rough_mixing
from leapwatch._model.translated import DATA_KEYWORD
from leapwatch._report.phrases import counted
from leapwatch._report.report import Kind
from leapwatch._report.text import duration
from leapwatch._sampling.mcmc import MCMC, request_of, run_unwatched
from leapwatch._sampling.stoppers import TimeLimit
from leapwatch._timing.timing import stage_seconds
from leapwatch._tune.result import Tried, Tuned
from leapwatch._types import Kwargs, Options, PyTree
from leapwatch._warmup import plan, words
from leapwatch._warmup.kernel import TunedHMC, first_chain, latest_rows, tuned_copy

_CHAINS, _WARMUP, _DRAWS = 4, 1000, 150
_BAD_NUMBERS = {Kind.BAD_DATA, Kind.NONFINITE_VALUE, Kind.NONFINITE_GRADIENT, Kind.WRONG_GRADIENT}
_REFUSAL = "The model has a fault that no tuning can cure: "


def tune(
    kernel: Any,
    rng_key: jax.Array,
    *,
    model_args: Sequence[object] = (),
    model_kwargs: Kwargs | None = None,
    init_params: PyTree = None,
    run: object = None,
    time_limit: float | None = None,
    progress_bar: bool = True,
) -> Tuned:
    """Run the warmup of ``MCMC(..., tune=True)`` and a few draws, and keep what it learns.

    Ctrl-C returns what has been learned so far.

    Args:
        kernel: ``NUTS`` or ``HMC``, with a model or a ``potential_fn``, or else a PyMC or Bambi
            model. It is left as it is.
        rng_key: Seeds the run.
        model_args: The model's positional arguments, as for ``mcmc.run``.
        model_kwargs: Its keyword arguments.
        init_params: One unconstrained position to start near. A ``potential_fn`` needs it, unless
            ``run`` is an ``MCMC``.
        run: An earlier ``MCMC`` of this kernel, whose arguments serve if none are given.
        time_limit: Seconds after which to return. A compilation under way is finished first.
        progress_bar: Whether to show progress on stderr.

    Returns:
        The kernel to sample with, what was tried, and the problems that remain.

    Raises:
        ValueError: If the model's numbers are at fault, with `check`'s finding.
    """
    kernel = NUTS(from_pymc(kernel)) if is_pymc(kernel) else kernel
    made = tuned_copy(kernel)
    require_key(rng_key)
    require_model(kernel.model or private.potential_fn(kernel), model_args)
    args: tuple[Any, ...] = tuple(model_args)
    kwargs: Options = dict(model_kwargs or {})
    if isinstance(run, numpyro.infer.MCMC) and (state := run.last_state) is not None:
        if not args and not kwargs:
            args, given = private.last_arguments(run)
            kwargs = {name: value for name, value in given.items() if name != DATA_KEYWORD}
        if kernel.model is None and init_params is None:
            init_params = jax.tree.map(lambda z: z[0] if np.ndim(state.i) else z, state.z)
    if kernel.model is None:
        made.start = jax.device_get(made.start if init_params is None else init_params)
        init_params = None
    starts = jax.tree.map(lambda z: np.stack([z] * _CHAINS), init_params)
    limit = [] if time_limit is None else [TimeLimit(time_limit)]
    sizes: Options = {"num_warmup": _WARMUP, "num_samples": _DRAWS, "num_chains": _CHAINS}
    mcmc = MCMC(made, callbacks=limit, progress_bar=progress_bar, **sizes)
    try:
        run_unwatched(mcmc, rng_key, *args, init_params=starts, **kwargs)
    except KeyboardInterrupt:
        if mcmc.stop_reason is None:
            raise
    except RuntimeError as error:
        if "leapwatch.check found: " not in str(error):
            raise
        raise ValueError(_REFUSAL + str(error).partition("leapwatch.check found: ")[2]) from error
    return _result(kernel, mcmc, progress_bar)


def _result(given: Any, mcmc: MCMC, progress_bar: bool) -> Tuned:
    # So short a run is not meant to reach the ESS and R-hat that a verdict needs.
    ignoring = ("chains disagree", "too few draws")
    record, report = read_and_diagnose(mcmc, progress_bar, ignoring=ignoring)
    if fault := next((f for f in report.findings if f.kind in _BAD_NUMBERS), None):
        raise ValueError(f"{_REFUSAL}{fault}")
    state, request = state_of(mcmc), request_of(mcmc)
    assert state
    kernel: Any = request.kernel
    first = first_chain(state.states[0])
    z, own = first.z, first.adapt_state.mm_state
    space = kernel.space(request.arguments.args, request.arguments.kwargs, z)
    changes = tuple(words.changes(space, own, latest_rows(state.states[0])))
    is_improper = any(finding.kind == Kind.IMPROPER for finding in report.findings)
    if is_improper or not (changes or isinstance(given, TunedHMC)):
        kernel, changes = given, ()
    else:
        kernel = tuned_copy(kernel)
        kernel.keep(space, own.transform)
    trials = [
        Tried(
            f"window {i + 1}",
            int(draws),
            float(gradients / cost),
            int(gradients),
            None,
            int(diverged),
            False,
        )
        for i, (draws, gradients, diverged, cost) in enumerate(own.log.tolist())
        if draws
    ]
    run = run_of(record)
    if run.length >= plan.FEWEST_ITERATIONS:
        with np.errstate(all="ignore"):
            ess, count = (
                float(np.nan_to_num(rough_mixing(run).ess).min()),
                int(run.gradient_count or 0),
            )
        seconds = sum(timing.sampling_seconds for timing in mcmc.chain_timings)
        trials.append(
            Tried(
                "after warmup",
                run.total,
                ess,
                count,
                seconds,
                int(run.stats["diverging"].sum()),
                True,
            )
        )
    phases = [
        rows.rows(chain, groups=["stats"])
        for rows in state.rows.values()
        for chain in range(_CHAINS)
    ]
    gradients = int(own.learning.probes) + sum(int(p["stats"]["n_gradients"].sum()) for p in phases)
    summary = [
        f"Tuning took {duration(sum(stage_seconds(mcmc.timing).values()))} and "
        f"{counted(gradients, 'gradient')}."
    ]
    if mcmc.stop_reason:
        summary.append(f"It was cut short: {mcmc.stop_reason}.")
    if kernel is given:
        summary.append("Nothing beat the kernel given.")
    return Tuned(
        kernel, changes, report.findings, tuple(trials), gradients, mcmc.stop_reason, tuple(summary)
    )
