"""The positions at which a model is examined."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import init_to_uniform, init_to_value

from leapwatch._inspection.target import Point, Target
from leapwatch._model.program import compile_quickly
from leapwatch._types import InitStrategy

Values = Mapping[str, Any]

_MOST_DRAWS, _FEWEST_DRAWS = 64, 8
_MOST_NUMBERS = 4_000_000


def draw_points(target: Target, strategy: InitStrategy, rng: np.random.Generator) -> list[Point]:
    """Where NUTS would start with this init strategy, over many seeds."""
    count = min(max(_MOST_NUMBERS // target.size, _FEWEST_DRAWS), _MOST_DRAWS)
    settings = strategy if isinstance(strategy, partial) else strategy()
    if settings.func is init_to_uniform:
        # NumPyro draws these without running the model too.
        radius = settings.keywords.get("radius", 2)
        return [target.at(rng.uniform(-radius, radius, target.size)) for _ in range(count)]
    draw = compile_quickly(lambda seed: target.draw(settings, _key(seed)))
    return [target.at(np.asarray(draw(seed))) for seed in _seeds(rng, count)]


def given_positions(
    target: Target, points: Values | Sequence[Values], rng: np.random.Generator
) -> list[np.ndarray]:
    """Unconstrain the user's points. A site that they leave out starts as it does by default."""
    draw = compile_quickly(lambda seed, row: target.draw(init_to_value(values=row), _key(seed)))
    batches = [points] if isinstance(points, Mapping) else points
    rows = [row for batch in batches for row in _rows(target, batch)]
    seeds = _seeds(rng, len(rows))
    return [np.asarray(draw(seed, row)) for seed, row in zip(seeds, rows, strict=True)]


def _rows(target: Target, batch: Values) -> list[dict[str, np.ndarray]]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"points holds a {type(batch).__name__}. Pass a dict of values by site name, a list "
            "of such dicts, or mcmc.get_samples()."
        )
    # Deterministic sites come along with get_samples(), so they are passed over in silence.
    values = {
        name: np.asarray(batch[name], target.dtype)
        for name in target.layout.shapes
        if name in batch
    }
    unknown = [name for name in batch if name not in target.sites]
    if unknown or not values:
        raise ValueError(
            f"points names {unknown or list(batch)}, but the model's latent sites are "
            f"{list(target.layout.shapes)}."
        )
    leading = {}
    for name, value in values.items():
        shape = target.sites[name].shape
        extra = value.ndim - len(shape)
        if extra < 0 or value.shape[extra:] != shape:
            raise ValueError(
                f'points gives site "{name}" the shape {value.shape}, but its shape is {shape}. '
                "Stack draws on leading axes."
            )
        leading[name] = value.shape[:extra]
    if len(set(leading.values())) > 1:
        raise ValueError(f"points must stack as many draws for every site, but has {leading}.")
    draws = np.ndindex(next(iter(leading.values())))
    return [{name: value[draw] for name, value in values.items()} for draw in draws]


def _seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**31, size=count, dtype=np.int32)


def _key(seed: jax.Array) -> jax.Array:
    # Threefry compiles a loop for every site; this generator is one instruction.
    return jax.random.key(seed, impl="unsafe_rbg")
