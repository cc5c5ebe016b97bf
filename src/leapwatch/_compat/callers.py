"""What the call stack shows of the samplers that are calling us: their functions and locals."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax._src.core import get_axis_env, set_current_trace

_LOOPS = {"while_loop", "scan", "fori_loop"}
_KERNELS = ("numpyro.infer.hmc", "blackjax.mcmc.")
_COMPOSITE_KERNELS = ("numpyro.infer.hmc_gibbs", "numpyro.infer.gibbs", "numpyro.infer.mixed_hmc")
# Each function that makes one iteration, and a value that it computes before its first gradient.
_ITERATIONS = {
    ("numpyro.infer.hmc", "sample_kernel"): "rng_key_transition",
    ("blackjax.mcmc.hmc", "kernel"): "key_integrator",
    ("blackjax.mcmc.nuts", "kernel"): "key_integrator",
}
_PROGRESS = {
    ("numpyro.infer.hmc_util", "_body_fn"): ("current_tree", "num_proposals"),
    ("numpyro.infer.hmc_util", "_iterative_build_subtree"): ("prototype_tree", "num_proposals"),
    ("numpyro.infer.hmc", "sample_kernel"): ("hmc_state", "num_steps"),
}


class Surroundings(NamedTuple):
    """Where a function is being traced.

    Attributes:
        in_loop: In a compiled loop, such as that over one iteration's leapfrog steps.
        stepped: In a kernel with no such loop round it, so that Python starts each iteration.
        initialising: In the search for a starting point.
        iteration: A tracer of the HMC iteration that the function is part of.
        progress: Under NumPyro's NUTS, tracers of the leapfrog steps that are done: in the subtree
            under way, in this iteration before that subtree, and in the last iteration.
        run: An object that is the same throughout one call of NumPyro's ``MCMC.run``.
    """

    in_loop: bool = False
    stepped: bool = False
    initialising: bool = False
    iteration: jax.core.Tracer | None = None
    progress: tuple[Any, ...] = ()
    run: object = None


def surroundings() -> Surroundings:
    found, progress = Surroundings(), []
    for module, function, frame in _callers():
        if (module, function) in _PROGRESS:
            name, field = _PROGRESS[module, function]
            progress.append(getattr(frame.f_locals.get(name), field, None))
        if function in _LOOPS and module.startswith("jax."):
            found = found._replace(in_loop=True, stepped=False)
        elif module.startswith(_KERNELS):
            found = found._replace(stepped=True)
        if module.startswith("numpyro.infer.") and function == "init":
            found = found._replace(initialising=True)
        elif (module, function) == ("numpyro.infer.mcmc", "run"):
            found = found._replace(run=frame.f_locals.get("partial_map_fn"))
        elif module in _COMPOSITE_KERNELS:
            # Their iterations hold more than HMC's.
            found = found._replace(iteration=None)
        elif (module, function) in _ITERATIONS:
            value = frame.f_locals.get(_ITERATIONS[module, function])
            found = found._replace(iteration=value if isinstance(value, jax.core.Tracer) else None)
    # The loop that doubles the tree has a body of the same name, with no such local.
    counts = tuple(count for count in progress if count is not None)
    in_nuts = found.iteration is not None and len(counts) == len(_PROGRESS)
    return found._replace(progress=counts) if in_nuts else found


def beside(tracer: Any) -> AbstractContextManager[object]:
    """Add operations to the program that made ``tracer``, from within a loop that it traces."""
    return set_current_trace(tracer._trace)


def device_axes() -> tuple[Any, ...]:
    """The names of the axes along which the program that is being traced is spread over devices."""
    if any(function == "stage_parallel_callable" for _, function, _ in _callers()):
        # Before JAX 0.8, pmap has no mesh.
        return tuple(get_axis_env().axis_sizes)[:1]
    return jax.sharding.get_abstract_mesh().manual_axes


def _callers() -> Iterator[tuple[str, str, FrameType]]:
    for frame, _ in traceback.walk_stack(None):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame
