"""The settings of JAX's that a PyMC model needs, and those that PyMC's imports would change."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from leapwatch._display.stream import say

_SWITCHED = (
    "leapwatch: JAX now works in float64, as this PyMC model needs. That holds for every model in "
    "the process, so a NumPyro model gets other draws than in float32. To have float64 from the "
    "start, call numpyro.enable_x64() first."
)
_FORMS = ("pymc.sampling.jax", "pytensor.link.jax.dispatch")
_lock = threading.RLock()


def prepare_jax(needs_double: bool) -> None:
    """Import PyMC's JAX forms, and turn float64 on if it is needed. It is never turned off.

    The user runs this model with samplers of their choice, and those make its position in the
    process's precision.
    """
    with _lock:
        _import_forms()
        if needs_double and not _is_process_double():
            jax.config.update("jax_enable_x64", True)
            say(_SWITCHED)


@contextlib.contextmanager
def borrowed_jax_forms() -> Iterator[None]:
    """PyMC's JAX forms for one block, after which they count as never imported.

    PyTensor turns float64 on only when they are first imported. The program's own import has to
    be that first one, or its ``pm.sample(nuts_sampler="numpyro")`` would run in float32.
    """
    with _lock:
        borrowed = tuple(name for name in _FORMS if name not in sys.modules)
        _import_forms()
        try:
            yield
        finally:
            for name in [name for name in sys.modules.copy() if name.startswith(borrowed)]:
                del sys.modules[name]
            for name in borrowed:
                parent, _, child = name.rpartition(".")
                delattr(sys.modules[parent], child)


def _import_forms() -> None:
    was_double = _is_process_double()
    flags = os.environ.get("XLA_FLAGS")
    importlib.import_module("pymc.sampling.jax")
    # It asks for 100 CPU devices, each of which would compile the loop.
    os.environ.pop("XLA_FLAGS", None)
    if flags is not None:
        os.environ["XLA_FLAGS"] = flags
    jax.config.update("jax_enable_x64", was_double)


def _is_process_double() -> bool:
    # A new thread sees the process's setting, and not that of a `with jax.enable_x64()` round us.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.config.jax_enable_x64).result()
