"""A run as plain arrays: one column for each scalar parameter."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from leapwatch._backends.dialects import Dialect, Language, dialect_of, language_of
from leapwatch._driver.recording import FEWEST_FOR_GEOMETRY
from leapwatch._model.layout import Layout
from leapwatch._timing.timing import Timing
from leapwatch._types import Options

# Columns are widened to float64 this many numbers at a time, which bounds the scratch memory.
_BATCH_NUMBERS = 250_000


@dataclass(frozen=True)
class Moments:
    """Each chain's means and variances, of shape (chain, column)."""

    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        def both(part: np.ndarray) -> np.ndarray:
            # Without the shift, rounding gives a frozen chain a variance above zero.
            return np.stack([part.mean(1), (part - part[:, :1]).var(1)])

        return cls(*by_batch(both, values))

    @property
    def mean(self) -> np.ndarray:
        return self.means.mean(0)

    @property
    def variance(self) -> np.ndarray:
        """Over all chains together."""
        return self.variances.mean(0) + self.means.var(0)


@dataclass(frozen=True)
class Run:
    """All that a diagnosis reads.

    Attributes:
        x: Shape (chain, draw, column). Sites with gradients come first and are unconstrained;
            the rest are as the posterior has them.
        g: The log-density's gradient, for the first columns of ``x``.
        watched: Which columns should move. A Cholesky factor's zeros should not.
        discrete: Which columns hold only whole numbers.
        epsilon: The relative spacing of each column's floats.
        chains: The chains' numbers.
        stats: The sample statistics, of shape (chain, draw).
        inverse_mass: For each site that HMC moves, the diagonal, of shape (chain, element).
        dense: The dense blocks of the inverse mass matrix, by their sites.
        settings: The trace's attributes.
        draws: The posterior, by site.
        flat_order: The sites in the order of the position's leaves, where NumPyro cannot address
            them by name.
    """

    layout: Layout
    x: np.ndarray
    g: np.ndarray
    watched: np.ndarray
    discrete: np.ndarray
    epsilon: np.ndarray
    chains: tuple[int, ...]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    inverse_mass: dict[str, np.ndarray] = field(default_factory=dict)
    dense: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    settings: Options = field(default_factory=dict)
    timing: Timing = field(default_factory=Timing)
    draws: dict[str, np.ndarray] = field(default_factory=dict)
    flat_order: tuple[str, ...] | None = None

    @property
    def length(self) -> int:
        return self.x.shape[1]

    @property
    def total(self) -> int:
        return self.x.shape[0] * self.x.shape[1]

    @property
    def is_young(self) -> bool:
        """Whether it is unfinished, with too few draws to be judged by them."""
        return "stop_reason" in self.settings and self.length < FEWEST_FOR_GEOMETRY

    @property
    def thinning(self) -> int:
        return int(self.settings.get("thinning", 1))

    @property
    def dialect(self) -> Dialect:
        return dialect_of(str(self.settings.get("sampler", "")))

    @property
    def language(self) -> Language:
        return language_of(str(self.settings.get("model_library", "")), self.dialect)

    @property
    def may_be_hamiltonian(self) -> bool:
        """Whether the sampler was NUTS or HMC, or is not known."""
        kind = str(self.settings.get("sampler", "")).rpartition(".")[2].lower()
        return kind in ("", "nuts", "hmc", "numpyro", "blackjax", "nutpie")

    @property
    def may_be_nuts(self) -> bool:
        is_hmc = str(self.settings.get("sampler", "")).lower().endswith("hmc")
        return self.may_be_hamiltonian and not is_hmc

    @property
    def lacks_gradients(self) -> bool:
        """Whether the sampler may have had gradients, and the run has not."""
        return self.may_be_hamiltonian and not self.gradient_sites

    @cached_property
    def gradient_sites(self) -> list[str]:
        return list(dict.fromkeys(self.layout.owners[: self.g.shape[2]]))

    @cached_property
    def of_x(self) -> Moments:
        return Moments.of(self.x)

    @cached_property
    def of_g(self) -> Moments:
        return Moments.of(self.g)

    @cached_property
    def usable(self) -> np.ndarray:
        """The columns whose draws and gradients are finite and vary in every chain."""
        product = self.of_x.variances[:, : self.g.shape[2]] * self.of_g.variances
        return np.flatnonzero((np.isfinite(product) & (product > 0)).all(0))

    @property
    def divergences(self) -> np.ndarray | None:
        """How many since the previous draw, where the trace tells."""
        return self.stats.get("n_divergences", self.stats.get("diverging"))

    @property
    def gradient_count(self) -> float | None:
        """Gradients spent after warmup."""
        if "n_gradients" in self.stats:
            return float(self.stats["n_gradients"].sum(dtype=float))
        if "n_steps" in self.stats:
            return float(self.stats["n_steps"].sum(dtype=float)) * self.thinning
        return None

    def means(self, column: int) -> tuple[np.ndarray, str]:
        """Each chain's mean in the user's own units, or else with a word that says it is not."""
        site = self.layout.owners[column]
        draws = self.draws.get(site)
        if draws is None or draws.shape[2:] != self.layout.shapes[site]:
            return self.of_x.means[:, column], " (unconstrained)"
        flat = draws.reshape(*draws.shape[:2], -1)
        return flat[..., column - self.layout.spans[site].start].mean(1, dtype=float), ""

    def numbers(self, flags: np.ndarray) -> tuple[int, ...]:
        """The numbers of the flagged chains."""
        return tuple(self.chains[i] for i in np.flatnonzero(flags))

    def only(self, kept: np.ndarray) -> "Run":
        """The flagged chains alone."""

        def select(arrays: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
            return {name: array[kept] for name, array in arrays.items()}

        return replace(
            self,
            x=self.x[kept],
            g=self.g[kept],
            chains=self.numbers(kept),
            stats=select(self.stats),
            inverse_mass=select(self.inverse_mass),
            dense=select(self.dense),
            draws=select(self.draws),
        )


def batches(values: np.ndarray) -> Iterator[slice]:
    """Slices of the last axis. There is always one, so that results have a shape."""
    width = max(_BATCH_NUMBERS // max(math.prod(values.shape[:-1]), 1), 1)
    size = values.shape[-1]
    return (slice(start, min(start + width, size)) for start in range(0, max(size, 1), width))


def by_batch(statistic: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """A statistic of each column, computed in float64."""
    parts = [statistic(values[..., part].astype(float)) for part in batches(values)]
    return np.concatenate(parts, axis=-1)
