"""Adds the likely cause to an error that NumPyro raises while it looks for a starting point."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from leapwatch._explain.report import Kind
from leapwatch._measure.launch import Recipe
from leapwatch._measure.numpyro_private import kernel_settings
from leapwatch._measure.numpyro_start import Request

_STOPS_A_START = {Kind.BAD_DATA, Kind.BAD_INIT, Kind.NONFINITE_VALUE, Kind.NONFINITE_GRADIENT}


def explained(recipe: Recipe, request: Request) -> Recipe:
    """The same recipe, whose failures to start say why. Their types stay as they are."""

    def attempt(start: Callable[[], Any]) -> Any:
        try:
            return start()
        except (RuntimeError, ValueError) as error:
            if (cause := _top_finding(request)) and len(error.args) == 1:
                error.args = (f"{error.args[0]}\n\nleapwatch.check found: {cause}",)
            raise
        except (TypeError, AttributeError) as error:
            from leapwatch._explain.checks.arguments import non_array_advice

            model, arguments = getattr(request.kernel, "model", None), request.arguments
            if advice := non_array_advice(model, arguments.args, arguments.kwargs):
                error.add_note(advice)
            raise

    return dataclasses.replace(
        recipe, starts=[functools.partial(attempt, start) for start in recipe.starts]
    )


def _top_finding(request: Request) -> str | None:
    from leapwatch._explain.check import check

    kernel, arguments = request.kernel, request.arguments
    settings = kernel_settings(getattr(kernel, "inner_kernel", kernel))
    options = {name: settings[name] for name in ("init_strategy",) if name in settings}
    # A model that is broken in some other way breaks the check too, and its own error says more.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        report = check(kernel.model, arguments.args, arguments.kwargs, **options)
        return next((str(f) for f in report.findings if f.kind in _STOPS_A_START), None)
    return None
