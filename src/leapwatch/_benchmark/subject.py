"""Turn what the user gives, a model or a plain log-density, into a density and a position."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._model.arguments import non_array_advice
from leapwatch._model.model import Model
from leapwatch._types import Args, Array, Density, InitStrategy, Kwargs, ModelFn, PyTree
from leapwatch._wrapper.wrapper import unwrap

_TWO_FORMS = (
    "benchmark takes a NumPyro model without position (choose its point with "
    "init_strategy=init_to_value(values=...)), or a log-density with position, which it calls as "
    "f(position, *model_args, **model_kwargs)."
)


@dataclass(frozen=True)
class Subject:
    """A log-density with its data kept apart, so that the data can be cast or moved."""

    bind: Callable[..., Density]
    args: Args
    kwargs: Kwargs
    position: PyTree

    @cached_property
    def density(self) -> Density:
        # Closed over the data, as a sampler's is by default.
        return self.bind(*self.args, **self.kwargs)

    def with_arrays(self, change: Callable[[Any], Any]) -> "Subject":
        """The same subject, with ``change`` applied to every array of its data and position."""

        def apply(leaf: Array) -> Any:
            return change(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf

        args, kwargs, position = jax.tree.map(apply, (self.args, self.kwargs, self.position))
        return replace(self, args=args, kwargs=kwargs, position=position)


def from_model(
    model: ModelFn,
    args: Args,
    kwargs: Kwargs,
    init_strategy: InitStrategy,
    forward: bool,
) -> Subject:
    """The density that NUTS would differentiate, at a point where NUTS would start."""
    options = {"forward_mode_differentiation": forward}
    with _hints(model, args, kwargs):
        start = Model(model, args, kwargs).start(jax.random.key(0), init_strategy, **options)
    if not start:
        raise ValueError(f"The model has no continuous latent site to differentiate. {_TWO_FORMS}")
    return Subject(lambda *a, **k: Model(model, a, k).density, args, kwargs, _as_floats(start))


def from_density(
    log_density: Callable[..., Any], args: Args, kwargs: Kwargs, position: PyTree
) -> Subject:
    """A plain log-density, checked to return one number at ``position``."""
    bare = unwrap(log_density)

    def bind(*args: object, **kwargs: object) -> Density:
        return lambda position: bare(position, *args, **kwargs)

    subject = Subject(bind, args, kwargs, _as_floats(position))
    with _hints(None, args, kwargs):
        result = jax.eval_shape(subject.density, subject.position)
    if getattr(result, "shape", None) != ():
        raise TypeError(f"The log-density must return one number, not {result}. {_TWO_FORMS}")
    return subject


def _as_floats(position: PyTree) -> Any:
    def is_numbers(node: object) -> bool:
        return isinstance(node, list) and all(isinstance(x, Real) for x in jax.tree.leaves(node))

    def convert(leaf: Array) -> np.ndarray:
        array = np.asarray(leaf)
        if jnp.issubdtype(array.dtype, jnp.floating):
            return array
        if array.dtype.kind not in "iu":
            raise TypeError(f"position must hold real numbers, but has dtype {array.dtype}.")
        return array.astype(float)

    floats = jax.tree.map(convert, position, is_leaf=is_numbers)
    if not any(leaf.size for leaf in jax.tree.leaves(floats)):
        raise ValueError("position is empty: give an array, or a dict of arrays.")
    return floats


@contextmanager
def _hints(model: ModelFn | None, args: Args, kwargs: Kwargs) -> Iterator[None]:
    """Let the model's own error through, with the likely causes added."""
    try:
        yield
    except Exception as error:
        # The data go in as they are, since a conversion would time a model that NUTS refuses.
        if advice := non_array_advice(model, args, kwargs):
            error.add_note(advice)
        if "Cannot find valid initial parameters" in str(error):
            error.add_note("leapwatch.check(model, model_args=...) names the cause.")
        elif "Reverse-mode differentiation" in str(error):
            error.add_note("Pass forward_mode_differentiation=True, here and to the kernel.")
        else:
            error.add_note(_TWO_FORMS)
        raise
