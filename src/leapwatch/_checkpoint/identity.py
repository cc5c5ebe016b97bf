"""What makes two runs the same run: their settings, key, data and model, as plain values."""

import functools
import hashlib
import inspect
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to
from numpyro.infer import HMC, NUTS
from numpyro.infer.mcmc import MCMCKernel

from leapwatch._backends.numpyro.kernels import Arguments
from leapwatch._backends.numpyro.start import Request
from leapwatch._checkpoint.behaviour import are_close, project
from leapwatch._checkpoint.program import DIGEST_FORMAT, digests
from leapwatch._compat import numpyro as private
from leapwatch._model.arguments import numeric_arguments
from leapwatch._model.model import Model, unconstrain
from leapwatch._model.translated import DATA_KEYWORD
from leapwatch._model.trees import host_leaves, is_key
from leapwatch._types import Array, Message, Options, PyTree
from leapwatch._warmup.kernel import TunedHMC
from leapwatch._warmup.stored import as_before_trials


class OtherRun(ValueError):
    """The store at a checkpoint's path is not this run's."""

    path: Path
    cause: str


def environment() -> dict[str, str]:
    """What the draws' last bits depend on."""
    libraries = {name: version(name) for name in ("leapwatch", "numpyro", "jax", "jaxlib")}
    return {**libraries, "device": f"{jax.devices()[0].device_kind} on {platform.machine()}"}


def kernel_identity(kernel: MCMCKernel) -> dict[str, Any]:
    """The kernel's class and arguments. Call it early: some kernels change them in ``init``."""
    is_tuned = isinstance(kernel, TunedHMC)
    declared = (NUTS if isinstance(kernel, NUTS) else HMC) if is_tuned else type(kernel)
    names = set(inspect.signature(declared).parameters) - {"model", "potential_fn"}
    settings = private.kernel_settings(kernel)
    given = {name: _plain(settings.get(name, getattr(kernel, name, None))) for name in names}
    if is_tuned:
        given["tuning"] = settings.get("learned") and _digest(settings["learned"]["transform"])
    return {"kernel": type(kernel).__name__, **given}


def identify(request: Request, settings: Options) -> tuple[Options, dict[str, Message]]:
    """The run's identity, and the model's trace at the point where it was probed."""
    arguments, fields, resume = request.arguments, request.fields, request.resume
    kwargs = {name: arg for name, arg in arguments.kwargs.items() if name != DATA_KEYWORD}
    named = {f"argument {i}": arg for i, arg in enumerate(arguments.args)}
    named |= {f"argument {name!r}": arg for name, arg in kwargs.items()}
    sites, probes = _probe(request)
    functions = _functions(request, sites)
    traced = {name: digests(*call) for name, call in functions.items()}
    for name, (function, *inputs) in functions.items():
        if name.startswith("gibbs_fn"):
            probes[name] = jax.tree.leaves(function(*inputs))
    numbers = numeric_arguments(None, arguments.args, kwargs)
    identity = {
        "start": None
        if resume is None
        else _digest(as_before_trials(resume)._replace(rng_key=None)),
        "key": _digest(request.key),
        "data": {name: _plain(arg) for name, arg in named.items()},
        "fields": {label: _digest([x]) for label, x in numbers.items() if "." in label},
        "model": {name: project(values) for name, values in probes.items()},
        "programs": {name: own.program for name, own in traced.items()},
        "arrays": {name: own.arrays for name, own in traced.items()},
        # The same data trace differently as NumPy's arrays and as JAX's.
        "traced as": [DIGEST_FORMAT, *(type(x).__name__ for x in jax.tree.leaves(named))][:100],
        "settings": _plain(
            {
                **settings,
                "vectorized chains": request.batch_size,
                "init_params": request.init_params,
                "extra_fields": (fields.extra, fields.dropped),
                "gradients": fields.gradients,
                "postprocess_fn": fields.postprocess,
                "float type": jnp.result_type(float).name,
            }
        ),
    }
    return identity, sites


def _plain(value: Any) -> Any:
    """A value as JSON can hold it, with arrays by their content and functions by their name."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float | np.number):
        return repr(float(value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return items if len(items) < 20 else hashlib.sha256(repr(items).encode()).hexdigest()
    if isinstance(value, MCMCKernel):
        return kernel_identity(value)
    if isinstance(value, functools.partial):
        return _plain((value.func, value.args, value.keywords))
    if hasattr(value, "__array__") and not isinstance(value, type):
        return _digest([value])
    return getattr(value, "__qualname__", type(value).__qualname__)


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            # Each process holds other shards, and all must come to the same digest.
            leaf = np.array(project([leaf]), np.float32)
        (array,) = host_leaves(leaf if is_key(leaf) else np.asarray(leaf))
        if array.dtype.kind in "biuf":
            # The same numbers are the same data, whether NumPy or JAX holds them.
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        digest.update(repr(array.shape).encode() + content)
    return digest.hexdigest()


def _probe(request: Request) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Each site's value and log-probability at a point that owes nothing to a random generator.

    This sees changes in the model's code, and in data that it closes over.
    """
    model = getattr(request.kernel, "model", None)
    if model is None:
        kernel = request.kernel
        potential = private.potential_fn(kernel) or getattr(kernel, "potential_fn", None)
        if potential is None or (first := _first_start(request)) is None:
            return {}, {}
        moved = jax.tree.map(lambda x: x + _pattern(np.shape(x)) / 10, first)
        return {}, {"potential_fn": [potential(first), potential(moved)]}

    with numpyro.validation_enabled(False):
        sites, probes = _evaluate(Model(model, request.arguments.args, request.arguments.kwargs), 0)
    return sites, {f"site {name!r}": values for name, values in probes.items()}


def _evaluate(model: Model, shift: float) -> tuple[dict[str, Message], dict[str, list[Array]]]:
    """The sites, and each one's value and log-probability, at a fixed point plus ``shift``."""

    def value(site: Message) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
        if support.is_discrete:
            return support.feasible_like(jnp.zeros(shape, int))
        transform = biject_to(support)
        return transform(_pattern(transform.inverse_shape(shape)) + shift)

    sites = model.run(value)
    probes = {name: jax.tree.leaves(site["value"]) for name, site in sites.items()}
    for name, site in sites.items():
        if site["type"] == "sample":
            scale = 1.0 if site["scale"] is None else site["scale"]
            probes[name].append(scale * site["fn"].log_prob(site["value"]))
    return sites, probes


def _functions(request: Request, sites: dict[str, Message]) -> dict[str, tuple[Any, ...]]:
    """Each function of the user's that decides the draws, with inputs to call it on."""
    kernel, postprocess = request.kernel, request.fields.postprocess
    arguments = Arguments(request.arguments.args, request.arguments.kwargs, traced=False)
    found: dict[str, tuple[Any, ...]] = {}
    if model := getattr(kernel, "model", None):

        def terms(shift: float, data: PyTree) -> PyTree:
            return _evaluate(Model(model, *arguments.given(data)), shift)[1]

        found["model"] = terms, 0.0, arguments.data
        values = {k: v["value"] for k, v in sites.items() if not v.get("is_observed", True)}
        position: PyTree = values | unconstrain(sites)
        for i, gibbs in enumerate(private.gibbs_functions(kernel, values)):
            name = f"gibbs_fn {i + 1}" if i else "gibbs_fn"
            found[name] = gibbs, jax.random.key(0), values
    elif (position := _first_start(request)) is not None and private.potential_fn(kernel):
        found["potential_fn"] = private.potential_fn(kernel), position
    if postprocess and position is not None:
        found["postprocess_fn"] = postprocess, position
    return found


def _first_start(request: Request) -> PyTree:
    if (first := private.position_in(request.init_params)) is None:
        return getattr(request.kernel, "start", None)
    return jax.tree.map(lambda x: x[0], first) if request.chains > 1 else first


def _pattern(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.sin(1.0 + np.arange(np.prod(shape, dtype=int))).reshape(shape) / 2)


def difference(stored: Options, new: Options) -> str | None:
    """What makes the new run another than the stored one, apart from its model and data."""
    if stored["key"] != new["key"]:
        return "another PRNG key"
    for name, old in ({"tune": False} | stored["settings"]).items():
        if (now := new["settings"].get(name, old)) != old:
            return f"other settings: {name} was {_shown(old)} and is now {_shown(now)}"
    return None


def model_difference(
    stored: Options, new: Options, same_libraries: bool, same_start: bool
) -> str | None:
    """What can be compared exactly always is, and what the functions compute to rounding error."""
    for kind in ("data", "fields"):
        then, now = (new | stored)[kind], new[kind]
        if name := next((k for k in then | now if then.get(k, ...) != now.get(k, ...)), None):
            return f"other data: {name} differs"
    then, now = stored["model"], new["model"]
    # Format 1 did not probe a gibbs_fn.
    for name in then | {k: v for k, v in now.items() if "arrays" in stored or k.startswith("site")}:
        if not are_close(then.get(name, []), now.get(name, [])):
            return f"another model, or other data inside it: {name} differs"
    for name, arrays in stored.get("arrays", {}).items():
        for kind, old in arrays.items():
            # Another version may split an array, or convert it, but it does not change its values.
            if len(found := new["arrays"].get(name, {}).get(kind, ())) == len(old) and found != old:
                return f"another {name}, or other data inside it: an array of {kind} differs"
    is_comparable = same_libraries and stored.get("traced as") == new["traced as"]
    for name, old in stored["programs"].items() if is_comparable else ():
        if old and new["programs"].get(name) not in (None, old):
            return f"another {name}, or other data inside it: its traced program differs"
    if same_start and (old := stored.get("step")) and (step := new.get("step")):
        is_edited = is_comparable and old["program"] != step["program"]
        if is_edited or not are_close(old["state"], step["state"]):
            return "another kernel: its step differs"
    return None


def _shown(value: Any) -> str:
    return str(value).removesuffix(".0")[:60]
