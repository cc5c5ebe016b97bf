"""The map between sites and the columns of a flat vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from leapwatch._report.phrases import subscript
from leapwatch._types import Array, Index

_T = TypeVar("_T")


class Layout:
    """Which columns belong to which site."""

    def __init__(self, shapes: Mapping[str, Index]) -> None:
        self.shapes = dict(shapes)
        sizes = [math.prod(shape) for shape in shapes.values()]
        ends = np.cumsum([0, *sizes]).tolist()
        self.spans = {site: slice(*ends[i : i + 2]) for i, site in enumerate(shapes)}
        self.ranges = {site: range(s.start, s.stop) for site, s in self.spans.items()}
        self.owners = np.repeat(np.array(list(shapes), object), sizes)
        self.size: int = ends[-1]

    def locate(self, column: int) -> tuple[str, Index | None]:
        site = self.owners[column]
        index = np.unravel_index(column - self.spans[site].start, self.shapes[site])
        return site, tuple(map(int, index)) or None

    def label(self, column: int) -> str:
        """``"theta"[3]``."""
        site, index = self.locate(column)
        return f'"{site}"{subscript(index)}'

    def columns(self, sites: Sequence[str]) -> np.ndarray:
        return np.array([i for site in sites for i in self.ranges[site]], int)

    def split(self, flat: Array) -> dict[str, Any]:
        parts: Sequence[Array]
        if isinstance(flat, jax.core.Tracer) and len(self.shapes) > 1:
            # The derivative of a slice is as long as the whole, for each site.
            parts = jax.lax.split(flat, list(map(len, self.ranges.values())))
        else:
            parts = [flat[span] for span in self.spans.values()]
        return {
            k: x.reshape(shape) for (k, shape), x in zip(self.shapes.items(), parts, strict=True)
        }

    def join(self, position: Mapping[str, Array]) -> np.ndarray:
        """The inverse of `split`."""
        return np.concatenate([np.ravel(position[site]) for site in self.shapes])


def spaced(items: Sequence[_T], count: int) -> list[_T]:
    """At most `count` items at even intervals, the first and last among them."""
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(count, len(items)))]
