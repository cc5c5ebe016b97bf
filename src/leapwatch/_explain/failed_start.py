"""Adds the likely cause to an error that NumPyro raises while it looks for a starting point."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leapwatch._measure.launch import Recipe
from leapwatch._measure.numpyro_private import kernel_settings
from leapwatch._measure.numpyro_start import Request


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
            if advice := _non_array_advice(request):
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
        return str(check(kernel.model, arguments.args, arguments.kwargs, **options).findings[0])
    return None


def _non_array_advice(request: Request) -> str | None:
    arguments = {**dict(enumerate(request.arguments.args)), **request.arguments.kwargs}
    suspects = [
        f"argument {name!r} is a {type(value).__name__}"
        for name, value in arguments.items()
        if isinstance(value, list)
        or (
            hasattr(value, "__array__")
            and not isinstance(value, np.ndarray | np.generic | jax.Array)
        )
    ]
    if not suspects:
        return None
    return f"The model's {', '.join(suspects)}. JAX computes with arrays: pass np.asarray(...)."
