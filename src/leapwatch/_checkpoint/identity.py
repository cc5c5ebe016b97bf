"""What makes two runs the same run: their settings, key, data and model, as plain values."""

import functools
import hashlib
import inspect
import platform
from importlib.metadata import version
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
from leapwatch._backends.numpyro.tuned import TunedHMC
from leapwatch._checkpoint.program import DIGEST_FORMAT, digest
from leapwatch._compat import numpyro as private
from leapwatch._model.model import Model, unconstrain
from leapwatch._model.trees import host_leaves, is_key
from leapwatch._types import Array, Message, Options, PyTree

_TO_EXTEND = (
    ". To extend it, run it with the old num_samples, which loads it; then set "
    "mcmc.post_warmup_state = mcmc.last_state and call mcmc.run(mcmc.last_state.rng_key, ...)"
)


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
        wiring = repr([centring.wiring for centring in settings["centrings"]])
        given["centrings"] = _digest((list(wiring.encode()), settings["centrings"]))
        given["starts"] = _digest(settings["starts"])
    return {"kernel": type(kernel).__name__, **given}


def identify(request: Request, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's identity, and the model's trace at the point where it was probed."""
    arguments, fields = request.arguments, request.fields
    named = {f"argument {i}": arg for i, arg in enumerate(arguments.args)}
    named |= {f"argument {name!r}": arg for name, arg in arguments.kwargs.items()}
    sites, probes = _probe(request)
    resume = request.resume
    identity = {
        "start": None if resume is None else _digest(resume._replace(rng_key=None)),
        "key": _digest(request.key),
        "data": {name: _plain(arg) for name, arg in named.items()},
        "model": {name: _project(values) for name, values in probes.items()},
        "programs": _programs(request, sites),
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
            leaf = np.array(_project([leaf]), np.float32)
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


def _programs(request: Request, sites: dict[str, Message]) -> dict[str, str | None]:
    """A digest of each function of the user's that decides the draws."""
    kernel, postprocess = request.kernel, request.fields.postprocess
    arguments = Arguments(request.arguments.args, request.arguments.kwargs, traced=False)
    found = {}
    if model := getattr(kernel, "model", None):

        def terms(shift: float, data: PyTree) -> PyTree:
            return _evaluate(Model(model, *arguments.given(data)), shift)[1]

        found["model"] = digest(terms, 0.0, arguments.data)
        values = {k: v["value"] for k, v in sites.items() if not v.get("is_observed", True)}
        position: PyTree = values | unconstrain(sites)
        if gibbs := private.gibbs_function(kernel, values):
            found["gibbs_fn"] = digest(gibbs, jax.random.key(0), values)
    else:
        position = _first_start(request)
        found["potential_fn"] = digest(private.potential_fn(kernel), position)
    if postprocess:
        found["postprocess_fn"] = digest(postprocess, position)
    return found


def _first_start(request: Request) -> PyTree:
    first = request.init_params
    if first is None and isinstance(request.kernel, TunedHMC) and request.kernel.starts:
        return jax.tree.map(lambda x: x[0], request.kernel.starts[0])
    return jax.tree.map(lambda x: x[0], first) if request.chains > 1 else first


def _pattern(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.sin(1.0 + np.arange(np.prod(shape, dtype=int))).reshape(shape) / 2)


def _project(arrays: list[Any]) -> list[list[float]]:
    """For each array its size, a weighted sum and its norm, to compare despite rounding."""
    found = []
    for array in arrays:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            from jax.experimental.multihost_utils import process_allgather

            array = process_allgather(array, tiled=True)
        flat = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0.0, neginf=0.0)
        weights = np.cos(np.arange(flat.size))
        found.append([flat.size, float(flat @ weights), float(np.linalg.norm(flat))])
    return found


def difference(stored: dict[str, Any], new: dict[str, Any], tolerance: float) -> str | None:
    """What makes the new run another run than the stored one, if anything."""
    for name, old in stored["settings"].items():
        if (now := new["settings"].get(name, old)) != old:
            cause = f"other settings: {name} was {_shown(old)} and is now {_shown(now)}"
            return cause + _TO_EXTEND * (name == "num_samples")
    if stored["key"] != new["key"]:
        return "another PRNG key"
    return model_difference(stored, new, tolerance)


def model_difference(stored: dict[str, Any], new: dict[str, Any], tolerance: float) -> str | None:
    for name in stored["data"] | new["data"]:
        if stored["data"].get(name, ...) != new["data"].get(name, ...):
            return f"other data: {name} differs"
    for name in stored["model"] | new["model"]:
        old, now = (np.array(run["model"].get(name, [])) for run in (stored, new))
        same = old.shape == now.shape and np.array_equal(old[:, 0], now[:, 0])
        if not (same and np.all(np.abs(old - now)[:, 1:] <= tolerance * old[:, 2:])):
            return f"another model, or other data inside it: {name} differs"
    return None


def program_difference(stored: Options, new: Options) -> str | None:
    for name, old in stored["programs"].items():
        if old and new["programs"].get(name) not in (None, old):
            return f"another {name}, or other data inside it: its traced program differs"
    return None


def _shown(value: Any) -> str:
    return str(value).removesuffix(".0")[:60]
