"""The settings of JAX's that a PyMC model needs, and those that PyMC's imports would change."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import jax

from leapwatch._display.stream import say

_SWITCHED = (
    "leapwatch: JAX now works in float64, as this PyMC model needs. That holds for every model in "
    "the process, so a NumPyro model gets other draws than in float32. To have float64 from the "
    "start, call numpyro.enable_x64() first."
)


def prepare_jax(needs_double: bool) -> None:
    """Import PyMC's JAX forms, and turn float64 on if it is needed. It is never turned off.

    Float64 cannot be confined to our own calls. NumPyro's samplers make a model's position in the
    process's precision. And PyTensor turns float64 on only in this import, so to undo that would
    leave a later ``pm.sample`` in float32.
    """
    was_double = _is_process_double()
    flags = os.environ.get("XLA_FLAGS")
    importlib.import_module("pymc.sampling.jax")
    # It asks for 100 CPU devices, each of which would compile the loop.
    os.environ.pop("XLA_FLAGS", None)
    if flags is not None:
        os.environ["XLA_FLAGS"] = flags
    jax.config.update("jax_enable_x64", was_double or needs_double)
    if needs_double and not was_double:
        say(_SWITCHED)


def _is_process_double() -> bool:
    # A new thread sees the process's setting, and not that of a `with jax.enable_x64()` round us.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.config.jax_enable_x64).result()
