"""Adds the likely cause to an error that NumPyro raises while it looks for a starting point."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable

from leapwatch._backends.numpyro.start import Request
from leapwatch._compat.numpyro import kernel_settings
from leapwatch._driver.launch import Setup
from leapwatch._model.arguments import non_array_advice
from leapwatch._report.report import Kind
from leapwatch._types import ChainState

_STOPS_A_START = {Kind.BAD_DATA, Kind.BAD_INIT, Kind.NONFINITE_VALUE, Kind.NONFINITE_GRADIENT}


def explained(setup: Setup, request: Request) -> Setup:
    """The same setup, whose failures to start say why. Their types stay as they are."""

    def attempt(start: Callable[[], ChainState]) -> ChainState:
        try:
            return start()
        except Exception as error:
            cause = isinstance(error, RuntimeError | ValueError) and _top_finding(request)
            model, arguments = getattr(request.kernel, "model", None), request.arguments
            if cause and len(error.args) == 1:
                error.args = (f"{error.args[0]}\n\nleapwatch.check found: {cause}",)
            elif advice := non_array_advice(model, arguments.args, arguments.kwargs):
                error.add_note(advice)
            raise

    return dataclasses.replace(
        setup, starts=[functools.partial(attempt, start) for start in setup.starts]
    )


def _top_finding(request: Request) -> str | None:
    from leapwatch._check.api import check

    kernel, arguments = request.kernel, request.arguments
    settings = kernel_settings(getattr(kernel, "inner_kernel", kernel))
    options = {name: settings[name] for name in ("init_strategy",) if name in settings}
    # A model that is broken in some other way breaks the check too, and its own error says more.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        report = check(kernel.model, arguments.args, arguments.kwargs, **options)
        return next((str(f) for f in report.findings if f.kind in _STOPS_A_START), None)
    return None
