"""`timed` and `timed_density`: a wrapper joined to its live line."""

import functools
from collections.abc import Callable
from typing import overload

from leapwatch._display.wrapper_line import WrapperLine
from leapwatch._types import ModelFn
from leapwatch._wrapper.wrapper import TimedDensity, TimedModel


@overload
def timed(model: ModelFn, *, progress_bar: bool = True) -> TimedModel: ...
@overload
def timed(*, progress_bar: bool = True) -> Callable[[ModelFn], TimedModel]: ...
def timed(model: ModelFn | None = None, *, progress_bar: bool = True) -> ModelFn:
    """Wrap a NumPyro model so that its gradients are timed under any inference.

    It also works as a decorator. The result is an ordinary model with a ``timing`` attribute.
    Under `MCMC` it costs nothing. In other loops it calls the host, which slows a very
    cheap model; the figure is then marked as an upper bound.

    Args:
        model: The model.
        progress_bar: Whether to show a live line in loops other than leapwatch's own.
    """
    if model is None:
        return functools.partial(timed, progress_bar=progress_bar)
    return TimedModel(model, _line(model, progress_bar))


@overload
def timed_density(fn: ModelFn, *, progress_bar: bool = True) -> TimedDensity: ...
@overload
def timed_density(*, progress_bar: bool = True) -> Callable[[ModelFn], TimedDensity]: ...
def timed_density(fn: ModelFn | None = None, *, progress_bar: bool = True) -> ModelFn:
    """Wrap any JAX log-density or potential, as `timed` wraps a model.

    Its ``timing.value`` times plain evaluations, and its ``timing.gradient`` those that JAX
    differentiates.

    Args:
        fn: The function.
        progress_bar: Whether to show a live line in loops other than leapwatch's own.
    """
    if fn is None:
        return functools.partial(timed_density, progress_bar=progress_bar)
    return TimedDensity(fn, _line(fn, progress_bar))


def _line(fn: ModelFn, wanted: bool) -> WrapperLine | None:
    return WrapperLine(getattr(fn, "__name__", "model")) if wanted else None
