import os

import jax
import pytensor
import pytest


@pytest.fixture(autouse=True, scope="module")
def _settings_restored():
    """`from_pymc` turns float64 on and PyMC asks for 100 devices: keep both from other tests."""
    environment, was_double = dict(os.environ), jax.config.jax_enable_x64
    jax.devices()
    # PyMC's JAX back end does this as it is imported, which is only once in a process.
    jax.config.update("jax_enable_x64", True)
    # PyMC's own functions run as Python, since compiling them would take most of the time.
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield
    jax.config.update("jax_enable_x64", was_double)
    os.environ.clear()
    os.environ.update(environment)
