"""A set of cures, what a pilot measured of it, and which of two measured better."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leapwatch._backends.numpyro.centring import Recentring
from leapwatch._geometry.progress import least_ess
from leapwatch._tune.draws import Draws
from leapwatch._tune.mass import Blocks, Mass

# Shares that are added to the time: for diverging at all, and for once in a thousand draws.
_FOR_ANY_DIVERGENCE, _PER_DIVERGENCE = 1.0, 0.4
# Seconds per gradient that differ by less are taken as equal, so that noise decides nothing.
_SAME_COST = 1.4


@dataclass(frozen=True, eq=False)
class Candidate:
    """What a trial runs with.

    Attributes:
        centring: "by element", "in full", or "" if the centrings are switched off.
        keeps_adaptation: Whether ``mass`` merely stands in for what the kernel's warmup would find.
    """

    centring: str
    centrings: tuple[Recentring, ...]
    mass: Mass
    target_accept_prob: float
    trajectory_length: float | None
    keeps_adaptation: bool = False

    @property
    def blocks(self) -> Blocks:
        return tuple(sites for sites, block in self.mass.items() if block.ndim == 2)


@dataclass(frozen=True, eq=False)
class Trial:
    """A pilot's outcome. The first pilot has no candidate, and an abandoned one no draws.

    Attributes:
        draws: In the model's own variables, chain after chain.
        gradients: Those spent on these draws.
        cost: Seconds per gradient, where that is known.
    """

    candidate: Candidate | None
    draws: Draws | None = None
    chains: int = 0
    gradients: int = 0
    divergences: int = 0
    cost: float | None = None
    step_size: float = 1.0

    @cached_property
    def ess(self) -> float:
        """The least over all parameters. Draws that merely swing from side to side do not count."""
        if self.draws is None:
            return 0.0
        levels = [x.reshape(self.chains, -1, x[0].size) for x in self.draws.x.values()]
        spreads = [np.abs(x - np.median(x, axis=(0, 1))) for x in levels]
        of_means, of_spreads = (
            (least_ess({str(i): x for i, x in enumerate(each)}) or (0,))[0]
            for each in (levels, spreads)
        )
        # At its best NUTS makes half as many effective draws of a spread as of a mean.
        return float(np.fmax(np.fmin(of_means, 2 * of_spreads), 1.0))

    @property
    def steps(self) -> float:
        """Gradients an iteration."""
        return self.gradients / self.draws.length if self.draws else 0.0

    @property
    def worth(self) -> float:
        """Effective draws per gradient, less a penalty for divergences."""
        if self.draws is None or not self.gradients:
            return 0.0
        penalty = 1 + _PER_DIVERGENCE * 1000 * self.divergences / self.draws.length
        return self.ess / self.gradients / (penalty + _FOR_ANY_DIVERGENCE * bool(self.divergences))

    def gain_over(self, other: "Trial") -> float:
        """How many times the other's worth this one has, per second."""
        quicker = other.cost / self.cost if self.cost and other.cost else 1.0
        quicker = 1.0 if 1 / _SAME_COST < quicker < _SAME_COST else quicker
        # No cure makes a gradient cheaper than it is in the kernel as given.
        quicker = quicker if other.candidate else min(quicker, 1.0)
        return quicker * self.worth / other.worth if other.worth else np.inf
