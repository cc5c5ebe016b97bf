"""A run as plain arrays: one column for each scalar parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from leapwatch._geometry.blocks import as_columns, batches, by_batch
from leapwatch._model.layout import Layout
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._timing.timing import Timing
from leapwatch._types import Options

FEWEST_DRAWS = 10
# Sound models diverge now and then. Fewer than this are only counted, in the report's summary.
_FEWEST_DIVERGENCES, _LEAST_DIVERGENT_SHARE = 3, 0.0025
_DOUBLE_FIGURES = 16
_HAMILTONIAN_STATS = {"diverging", "energy", "n_steps", "tree_depth"}
_MARKOV_STATS = {*_HAMILTONIAN_STATS, "acceptance_rate", "accepted", "step_size", "nstep_in"}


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
        draws: The posterior, by site. Those that are not in the layout are derived quantities.
        lengths: How many draws each chain has in the source, those left out of ``chains`` too.
        unexplained: Sites with constant or non-finite elements that are not watched, though they
            may be parameters.
        constrained: The parameters in the user's own units, where those differ from ``x``.
        flat_order: The sites in the order of the position's leaves, where NumPyro cannot address
            them by name.
        measured: Costly statistics, kept by the functions that find them.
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
    lengths: dict[int, int] = field(default_factory=dict)
    unexplained: tuple[str, ...] = ()
    constrained: "Run | None" = None
    flat_order: tuple[str, ...] | None = None
    measured: Options = field(default_factory=dict, init=False, repr=False)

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
    def is_tuned(self) -> bool:
        return bool(self.settings.get("tuned"))

    @property
    def is_rounded(self) -> bool:
        """Whether the draws were written as text, with fewer figures than a double has."""
        return self.settings.get("sig_figs", _DOUBLE_FIGURES) < _DOUBLE_FIGURES

    @property
    def thinning(self) -> int:
        return int(self.settings.get("thinning", 1))

    @cached_property
    def words(self) -> Phrasebook:
        return Phrasebook.of(self.settings)

    @property
    def is_markov(self) -> bool:
        """Whether the source names an MCMC sampler, or has statistics that only one gives."""
        return bool(self.settings.get("sampler") or self.stats.keys() & _MARKOV_STATS)

    @property
    def can_diverge(self) -> bool:
        """Hamiltonian steps may also lie inside a Gibbs kernel, or in a kernel of another name."""
        signs = self.stats.keys() & _HAMILTONIAN_STATS or "target_accept_prob" in self.settings
        return self.may_be_hamiltonian or bool(signs)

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

    @cached_property
    def moves(self) -> np.ndarray:
        """By chain, whether each draw differs from the last. A Gibbs step alone is no move."""
        smooth = ~self.discrete if not self.discrete.all() else self.discrete
        moved = np.zeros((len(self.chains), max(self.length - 1, 0)), bool)
        for part in batches(self.x):
            x = self.x[..., part]
            moved |= ((x[:, 1:] != x[:, :-1]) & smooth[part]).any(2)
        return moved

    @cached_property
    def divergences(self) -> np.ndarray | None:
        """How many since the previous draw, where the trace tells."""
        found = [self.stats[name] for name in ("n_divergences", "diverging") if name in self.stats]
        return np.max(found, axis=0) if found else None

    @property
    def transitions(self) -> int:
        """How many were watched for a divergence."""
        return self.total * (self.thinning if "n_divergences" in self.stats else 1)

    @property
    def diverges_often(self) -> bool:
        least = max(_FEWEST_DIVERGENCES, _LEAST_DIVERGENT_SHARE * self.transitions)
        return self.divergences is not None and bool(self.divergences.sum() >= least)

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
        if (draws := self.as_given(column)) is None:
            return self.of_x.means[:, column], " (unconstrained)"
        return draws.mean(1, dtype=float), ""

    def as_given(self, column: int) -> np.ndarray | None:
        """A column's draws in the user's own units, if its site has that element."""
        site = self.layout.owners[column]
        draws = self.draws.get(site)
        if draws is None or draws.shape[2:] != self.layout.shapes[site]:
            return None
        return as_columns([draws], self.x.shape[:2])[..., column - self.layout.spans[site].start]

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
            constrained=self.constrained and self.constrained.only(kept),
        )
