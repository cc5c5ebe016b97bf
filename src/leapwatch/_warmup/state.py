"""What a tuned chain carries from one iteration to the next, in its ``adapt_state.mm_state``."""

import enum
from typing import NamedTuple

import jax
import numpy as np

from leapwatch._types import Array, PyTree

# A number, which is an array of no axes while it is on a device.
Scalar = PyTree


class LinearMap(NamedTuple):
    """``shift + scale × v``, once ``v`` has been stretched along some orthonormal directions.

    The directions in use come first. The rest are zero, and have a stretch of one.
    """

    shift: Array
    scale: Array
    directions: Array
    stretch: Array


class EffectFit(NamedTuple):
    """The log-likelihood is about ``(pull − cross × rivals) × x − curvature × x² ÷ 2``.

    If there is a ``basis``, x is in that. Unless the fit is ``on``, the site is left as it is.
    """

    on: Scalar
    pull: Array
    curvature: Array
    cross: Array
    basis: Array | None = None


class BlockFit(NamedTuple):
    """The precision is ``fixed + moving × e²``, where ``log e = powers × (scales − origin)``."""

    fixed: Array
    moving: Array
    pull: Array
    moving_pull: Array
    powers: Array
    origin: Array
    basis: Array | None = None
    inverse: Array | None = None


class ConditionalFit(NamedTuple):
    """``origin`` is a typical position, from which the latent block's mode is sought."""

    on: Scalar
    origin: Array


class Centring(NamedTuple):
    """The part of a transform that is not linear. Its parts apply in this order: blocks,
    effects, and last the ``conditional`` map.
    """

    effects: dict[str, EffectFit]
    blocks: list[BlockFit]
    conditional: ConditionalFit | None

    def in_use(self) -> "Centring":
        """Without a conditional map that is off, and costly to compile. Not for traced values."""
        if self.conditional and np.all(self.conditional.on):
            return self
        return self._replace(conditional=None)


class Transform(NamedTuple):
    """From the sampler's variables, through the recentred ones, to the model's."""

    linear: LinearMap
    centring: Centring

    def in_use(self) -> "Transform":
        return self._replace(centring=self.centring.in_use())


class TunedPoint(NamedTuple):
    """A position in the sampler's variables, with the potential and its gradient there."""

    v: Array
    potential: Scalar
    slope: Array


class ShownTransition(NamedTuple):
    """Of an iteration's transitions, the one that its statistics and its replay are of.

    That is the first to diverge, or else the last. ``earlier`` is how many came before it.
    """

    earlier: Scalar
    steps: Scalar
    start: TunedPoint
    end: TunedPoint


class WarmupWindow(NamedTuple):
    """The iterations between two meetings of the chains.

    Attributes:
        began: Its first iteration.
        pause: The iteration at which the chains next meet.
        start: When the step size's adaptation counts as begun, which sets its pace.
        end: The length of warmup, as it is now planned.
        depth: Its deepest tree.
        is_trial: Whether the step size is frozen, so that the kernel is one that could sample.
    """

    began: Scalar
    pause: Scalar
    start: Scalar
    end: Scalar
    depth: Scalar
    is_trial: Scalar


class Level(enum.IntEnum):
    """The kinds of transform, in the order in which they are tried."""

    CENTRED = 0
    CONDITIONAL = 1
    LINEAR = 2
    # Each chain's own variances, as in NumPyro's adaptation.
    DIAGONAL = 3
    # The best of those that were tried, once more.
    BEST = 4


class Learning(NamedTuple):
    """How far warmup has come.

    Attributes:
        number: How many windows are over.
        stage: The place in the schedule of window lengths.
        level: The `Level` that is being tried.
        failures: The trials that have failed at this level.
        setbacks: The windows in which no chain could move.
        moved: The chains that were restarted.
        probes: The gradients that were computed between windows.
        repeats: How many transitions an iteration makes after warmup, besides its first.
    """

    number: Scalar = 0
    stage: Scalar = 0
    level: Scalar = 0
    failures: Scalar = 0
    setbacks: Scalar = 0
    moved: Scalar = 0
    probes: Scalar = 0
    repeats: Scalar = 0


class Candidate(NamedTuple):
    """A kernel that has had a trial. A lower ``score`` is better."""

    transform: Transform
    step: Scalar
    score: Scalar


class Rows(NamedTuple):
    """Iterations by chain. The potential is in the sampler's variables, the rest in the model's."""

    x: np.ndarray
    slope: np.ndarray
    potential: np.ndarray
    steps: np.ndarray
    rate: np.ndarray
    diverging: np.ndarray
    step: np.ndarray

    @classmethod
    def width(cls, size: int) -> int:
        return 2 * size + len(cls._fields) - 2

    @classmethod
    def latest(cls, rings: np.ndarray, done: np.ndarray | int, count: int) -> "Rows":
        """The last ``count`` iterations, or as many as are kept, from each chain's ``rows``."""
        chains, length, width = rings.shape
        ends = np.broadcast_to(done, chains)[:, None]
        places = (ends + np.arange(-min(count, length, ends.min()), 0)) % length
        kept = rings[np.arange(chains)[:, None], places].astype(float)
        size = (width - cls.width(0)) // 2
        x, slope, stats = np.split(kept, [size, 2 * size], axis=2)
        return cls(x, slope, *np.moveaxis(stats, 2, 0))

    def of(self, chains: np.ndarray) -> "Rows":
        return Rows(*(values[chains] for values in self))


class Tuning(NamedTuple):
    """All of warmup's memory is here, so a run that resumes goes on bit for bit.

    Attributes:
        rows: The latest iterations, in a ring, as `Rows` reads them.
        log: For each window, its draws, gradients, divergences and gradients per effective draw.
    """

    transform: Transform
    point: TunedPoint
    window: WarmupWindow
    rows: Array
    learning: Learning
    best: Candidate
    log: Array
    shown: ShownTransition


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """With NumPy arrays for leaves: floats of this type, and all else as 32-bit integers."""

    def one(leaf: Array) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype if leaf.dtype.kind == "f" else np.int32, copy=False)

    return jax.tree.map(one, tree)
