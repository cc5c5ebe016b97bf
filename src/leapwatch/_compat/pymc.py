"""Every use of PyMC's and Bambi's private names. Importing this imports neither."""

import sys
import traceback
from typing import Any

from leapwatch._types import Options

SAMPLING = "pymc.sampling.mcmc"
# ``pm.sample`` looks these up at each call, so a patch reaches it under whatever name it is called.
# Each is given with the step of a fit that it takes.
STEPS = {
    "_sample_external_nuts": "run_external",
    "init_nuts": "initialise",
    "_sample_many": "run_chains",
    "_mp_sample": "run_chains",
    "_sample_population": "run_population",
    "_sample_return": "make_result",
}
_OLDEST, _FIRST_UNTESTED = (5, 28), (7, 0)


def is_supported() -> bool:
    major, minor = sys.modules["pymc"].__version__.split(".")[:2]
    if not (major.isdigit() and minor.isdigit()):
        return False
    return _OLDEST <= (int(major), int(minor)) < _FIRST_UNTESTED


def sample_arguments() -> Options | None:
    """The variables of the ``pm.sample`` that is calling us, with its defaults filled in."""
    return _locals_of(SAMPLING, "sample")


def jax_sampler_model() -> Any:
    """The PyMC model, if PyMC's JAX sampler is calling us."""
    found = _locals_of("pymc.sampling.jax", "sample_jax_nuts")
    return found and found["model"]


def users_model(model: Any) -> Any:
    """The Bambi model whose ``fit`` is sampling this PyMC model, or else the PyMC model."""
    found = _locals_of("bambi.backend.pymc", "_run_mcmc")
    return found["self"].spec if found and found["self"].model is model else model


def compiled_density(step: Any) -> tuple[Any, list[Any]] | None:
    """A step's function from a flat position to the log-density and its gradient, and its inputs.

    There is none unless the step moves every variable by that gradient.
    """
    density = getattr(step, "_logp_dlogp_func", None)
    if density is None or density._extra_vars or not density._raveled_inputs:
        return None
    return density._pytensor_function, list(density._grad_vars)


def _locals_of(module: str, function: str) -> Options | None:
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return dict(frame.f_locals)
    return None
