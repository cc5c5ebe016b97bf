"""The points at which a model is examined, each set found once and only when it is asked for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpyro.infer import init_to_sample

from leapwatch._inspection.climb import Climb, climb
from leapwatch._inspection.indexing import Subscript, clamped
from leapwatch._inspection.points import draw_points
from leapwatch._inspection.starts import FailedStarts, failed_starts
from leapwatch._inspection.target import Point, Target
from leapwatch._model.layout import spaced
from leapwatch._model.translated import own_start, translation_of
from leapwatch._types import InitStrategy

# Past this many operations, the checks would take minutes to compile.
HUGE = 10_000
_POINTS_FOR_INDICES = 8


class Inspection:
    """A model at some positions, such as a run's draws.

    Attributes:
        given: The model at those positions.
        starts: Where its chains start, over many seeds. Empty if that is not known.
    """

    def __init__(
        self,
        target: Target,
        positions: Sequence[np.ndarray],
        init_strategy: InitStrategy | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.target, self._positions, self._init_strategy = target, positions, init_strategy
        self.rng = rng or np.random.default_rng(0)

    @property
    def is_too_large(self) -> bool:
        # A run has shown that its model compiles.
        return False

    @cached_property
    def given(self) -> list[Point]:
        # A position that is itself NaN says only that something failed a step earlier.
        return [self.target.at(x) for x in self._positions if np.isfinite(x).all()]

    @cached_property
    def smooth(self) -> list[Point]:
        """The points that have a density and a gradient, from the lowest to the highest."""
        return sorted((p for p in self.given if p.smooth), key=lambda point: point.value)

    @cached_property
    def starts(self) -> list[Point]:
        if self._init_strategy is None:
            return []
        return draw_points(self.target, own_start(self.target.fn, self._init_strategy), self.rng)

    @cached_property
    def usable_starts(self) -> list[Point]:
        return [point for point in self.starts if point.defined]

    @cached_property
    def clamped(self) -> list[Subscript]:
        """The subscripts that are out of range."""
        return list(clamped(self.target, [point.position for point in self.given]))


class Exploration(Inspection):
    """A model that has not been sampled, at its starts, its prior and on the way to its mode."""

    @property
    def is_too_large(self) -> bool:
        return self.target.operations > HUGE

    @cached_property
    def given(self) -> list[Point]:
        return list(map(self.target.at, self._positions))

    @cached_property
    def prior(self) -> list[Point]:
        # A translated model has a density alone.
        if translation_of(self.target.fn):
            return []
        drawn = draw_points(self.target, init_to_sample, self.rng)
        return [point for point in drawn if np.isfinite(point.position).all()]

    @cached_property
    def failed_starts(self) -> FailedStarts:
        return failed_starts(self.target, self.starts, self.prior, self.rng)

    @cached_property
    def usable_starts(self) -> list[Point]:
        """The starts that have a density, by a strategy that works if the user's does not."""
        return [point for point in self.failed_starts.better or self.starts if point.defined]

    @cached_property
    def plausible(self) -> float:
        """A sampler climbs from its start, so it will not meet a log-density far below this."""
        values = [point.value for point in self.usable_starts]
        return float(np.median(values)) if values else -np.inf

    @cached_property
    def tried(self) -> list[Point]:
        further = [p for p in self.prior if p.defined and p.value >= self.plausible]
        return [*self.usable_starts, *further]

    @cached_property
    def smooth(self) -> list[Point]:
        return [p for p in (*self.tried, *self.given) if p.smooth and p.value >= self.plausible]

    @cached_property
    def climb(self) -> Climb:
        if not self.smooth:
            return Climb([], [])
        return climb(self.target, max(self.smooth, key=lambda point: point.value))

    @cached_property
    def clamped(self) -> list[Subscript]:
        """An index that follows a parameter may be out of range only at a far start."""
        starts = spaced([point.position for point in self.starts], _POINTS_FOR_INDICES)
        always = [read for read, share in clamped(self.target, starts).items() if share == 1]
        return always or list(clamped(self.target, self._positions))
