"""Finds the numbers in a model's arguments, however they are nested, under the user's names."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from leapwatch._types import Args, Kwargs, ModelFn

_MOST_NAMED = 4


@dataclasses.dataclass(frozen=True)
class Argument:
    """One array among the arguments.

    Attributes:
        label: As the model would write it, such as ``data['x']``.
        replaced: Gives the model's args and kwargs with other values here, and changes nothing.
    """

    label: str
    values: np.ndarray
    replaced: Callable[[np.ndarray], Any]


def numeric_arguments(model: ModelFn | None, args: Args, kwargs: Kwargs) -> list[Argument]:
    found: list[Argument] = []
    for i, (label, value) in enumerate(_named(model, args).items()):
        found += _search(label, value, lambda new, i=i: (_with(args, i, new), kwargs))
    for key, value in kwargs.items():
        found += _search(key, value, lambda new, key=key: (args, _with(kwargs, key, new)))
    return found


def non_array_advice(model: ModelFn | None, args: Args, kwargs: Kwargs) -> str | None:
    """Point out arguments that look like arrays, and that JAX cannot compute with."""
    named = {**_named(model, args), **kwargs}
    suspects = [suspect for label, value in named.items() for suspect in _non_arrays(label, value)]
    if not suspects:
        return None
    return (
        f"The model's argument {', '.join(suspects[:_MOST_NAMED])}. JAX computes with plain "
        "numeric arrays: pass np.asarray(..., dtype=float), or dtype=int for indices."
    )


def _named(model: ModelFn | None, args: Args) -> dict[str, Any]:
    parameters = inspect.signature(model).parameters.values() if callable(model) else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"model_args[{i}]": x for i, x in enumerate(args)}


def _non_arrays(label: str, value: Any) -> Iterator[str]:
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            yield f"{label} has dtype {value.dtype}"
    elif isinstance(value, list) or hasattr(value, "__array__"):
        if not isinstance(value, np.generic | jax.Array):
            yield f"{label} is a {type(value).__name__}"
    else:
        for suffix, _, part in _parts(value):
            yield from _non_arrays(label + suffix, part)


def _search(label: str, value: Any, put: Callable[..., Any]) -> Iterator[Argument]:
    if (values := _numbers(value)) is not None:
        yield Argument(label, values, lambda new: put(_like(value, new)))
        return
    for suffix, key, part in _parts(value):
        yield from _search(label + suffix, part, lambda new, key=key: put(_with(value, key, new)))


def _numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, list):
        is_array = all(isinstance(item, Real) for item in value)
    elif isinstance(value, jax.Array):
        is_array = not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    else:
        is_array = isinstance(value, Real) or (hasattr(value, "dtype") and hasattr(value, "shape"))
    if not is_array:
        return None
    values = np.asarray(value)
    return values if values.dtype.kind in "fiu" else None


def _parts(value: Any) -> list[tuple[str, Any, Any]]:
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        keys = value if isinstance(value, Mapping) else value.columns
        return [(f"[{key!r}]", key, value[key]) for key in keys]
    if isinstance(value, list | tuple):
        return [(f"[{i}]", i, item) for i, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return [(f".{name}", name, getattr(value, name)) for name in names]
    return []


def _with(whole: Any, key: Any, part: Any) -> Any:
    if isinstance(whole, Mapping):
        return {**whole, key: part}
    if isinstance(whole, list | tuple):
        items = [*whole[:key], part, *whole[key + 1 :]]
        return getattr(whole, "_make", type(whole))(items)
    if hasattr(whole, "columns"):
        whole = whole.copy()
        whole[key] = part
        return whole
    return dataclasses.replace(whole, **{key: part})


def _like(original: Any, values: np.ndarray) -> Any:
    if isinstance(original, jax.Array):
        return jax.device_put(values)
    if isinstance(original, list | Real):
        return values.tolist()
    if isinstance(original, np.ndarray):
        return values
    labelled = original.copy()
    labelled[:] = values
    return labelled
