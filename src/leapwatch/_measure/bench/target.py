"""Turn what the user gives, a model or a plain log-density, into a density and a position."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.util import initialize_model

from leapwatch._measure.bench.loop import Density
from leapwatch._measure.wrapper import unwrap

_TWO_FORMS = (
    "benchmark takes a NumPyro model without position (choose its point with "
    "init_strategy=init_to_value(values=...)), or a log-density with position, which it calls as "
    "f(position, *model_args, **model_kwargs)."
)


@dataclass(frozen=True)
class Target:
    """A log-density with its data kept apart, so that the data can be cast or moved."""

    bind: Callable[..., Density]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    position: Any

    @property
    def density(self) -> Density:
        # Closed over the data, as a sampler's is by default.
        return self.bind(*self.args, **self.kwargs)

    def with_arrays(self, change: Callable[[Any], Any]) -> "Target":
        """The same target, with ``change`` applied to every array of its data and position."""

        def apply(leaf: Any) -> Any:
            return change(leaf) if isinstance(leaf, np.ndarray | jax.Array) else leaf

        args, kwargs, position = jax.tree.map(apply, (self.args, self.kwargs, self.position))
        return replace(self, args=args, kwargs=kwargs, position=position)


def from_model(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    init_strategy: Callable[..., Any],
    forward: bool,
) -> Target:
    """The density that NUTS would differentiate, at a point where NUTS would start."""
    with _hints(args, kwargs):
        info = initialize_model(
            jax.random.key(0),
            unwrap(model),
            init_strategy=init_strategy,
            dynamic_args=True,
            model_args=args,
            model_kwargs=dict(kwargs),
            forward_mode_differentiation=forward,
        )
    if not info.param_info.z:
        raise ValueError(f"The model has no continuous latent site to differentiate. {_TWO_FORMS}")

    def bind(*args: Any, **kwargs: Any) -> Density:
        potential = info.potential_fn(*args, **kwargs)
        return lambda position: -potential(position)

    return Target(bind, args, kwargs, _as_floats(info.param_info.z))


def from_density(
    log_density: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], position: Any
) -> Target:
    """A plain log-density, checked to return one number at ``position``."""
    bare = unwrap(log_density)

    def bind(*args: Any, **kwargs: Any) -> Density:
        return lambda position: bare(position, *args, **kwargs)

    target = Target(bind, args, kwargs, _as_floats(position))
    with _hints(args, kwargs):
        result = jax.eval_shape(target.density, target.position)
    if getattr(result, "shape", None) != ():
        raise TypeError(f"The log-density must return one number, not {result}. {_TWO_FORMS}")
    return target


def _as_floats(position: Any) -> Any:
    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(x, Real) for x in jax.tree.leaves(node))

    def convert(leaf: Any) -> np.ndarray:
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
def _hints(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Let the model's own error through, with the likely causes added."""
    try:
        yield
    except Exception as error:
        places = {f"model_args[{i}]": value for i, value in enumerate(args)}
        places |= {f"model_kwargs[{name!r}]": value for name, value in kwargs.items()}
        for place, value in places.items():
            # The data goes in as it is, since a conversion would time a model that NUTS refuses.
            if isinstance(value, list) or hasattr(value, "to_numpy"):
                error.add_note(
                    f"{place} is a {type(value).__name__}. If the model uses it as an array, "
                    "pass numpy.asarray of it."
                )
        if "Cannot find valid initial parameters" in str(error):
            error.add_note("leapwatch.check(model, model_args=...) names the cause.")
        elif "Reverse-mode differentiation" in str(error):
            error.add_note("Pass forward_mode_differentiation=True, here and to the kernel.")
        else:
            error.add_note(_TWO_FORMS)
        raise
