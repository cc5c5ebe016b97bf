"""Fits the transform of each `Level` to the latest draws."""

import numpy as np

from leapwatch._warmup.centring import fit_centring
from leapwatch._warmup.judge import Seen, misfit
from leapwatch._warmup.metric import best_diagonal, fit_linear
from leapwatch._warmup.plan import FIRST_LONG
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.state import Centring, Learning, Level, Rows, Transform
from leapwatch._warmup.transform import to_standard

# A potential that falls by this many sds in a window is too far out for its curvature to mean much.
_FAR = 30
# Centring is dropped if the model's own variables fit a normal this many times as well.
_WORSE = 3
# After a setback, a slope may carry a chain this many times as far as it has lately moved.
_MOST_LEAP = 10
# The width of a column that has not moved.
_UNKNOWN_WIDTH = 0.1
# Directions are fitted from this window on, or sooner given this many draws for each column.
_FIRST_DIRECTED, _DRAWS_PER_COLUMN = 3, 2
# One chain's few draws fit better than the others' map only if its scales are off by this factor.
_OTHER_SCALES = 3
# NumPyro's variances are shrunk towards this one, as if by this many draws.
_PRIOR_VARIANCE, _PRIOR_DRAWS = 1e-3, 5


def first_transform(probe: Probe, slope: np.ndarray) -> Transform:
    """From one gradient of each chain: short steps where the density is steep."""
    identity = probe.space.identity()
    steepness = np.clip(np.sqrt(np.mean(slope**2, axis=0)), 1, 1e20)
    return identity._replace(linear=identity.linear._replace(scale=steepness**-0.5))


def refit(
    probe: Probe,
    old: list[Transform],
    rows: Rows,
    learning: Learning,
    seen: Seen,
    apart: np.ndarray,
) -> list[Transform]:
    """Each chain's transform. Those that are ``apart``, in another mode, may get their own."""
    if learning.level == Level.DIAGONAL:
        return [_own_variances(probe, x) for x in rows.x]
    shared = _shared(probe, old[seen.behind.argmin()], rows.of(~seen.behind), learning, seen)
    if shared is None:
        return old
    return [
        _own_scales(probe, shared, x, slope) if is_apart else shared
        for x, slope, is_apart in zip(rows.x, rows.slope, apart, strict=True)
    ]


def _shared(
    probe: Probe, old: Transform, rows: Rows, learning: Learning, seen: Seen
) -> Transform | None:
    centring = _centring(probe, old.centring, rows, learning, seen)
    y, slope = probe.each_from_model(centring, rows.x, rows.slope)
    # These same draws say whether the model's own variables would have served far better.
    is_judged = seen.has_arrived and learning.level == Level.CENTRED
    if is_judged and misfit(y, slope) > _WORSE * misfit(rows.x, rows.slope):
        centring = probe.space.identity().centring
        y, slope = probe.each_from_model(centring, rows.x, rows.slope)
    if not (np.isfinite(y).all() and np.isfinite(slope).all()):
        return None
    size, count = y.shape[2], y.shape[0] * y.shape[1]
    start = old.linear._replace(shift=y.mean((0, 1)))
    longest = np.sqrt(_MOST_LEAP * y.std((0, 1)) / np.abs(slope.mean((0, 1))))
    # Between separate modes, the distance says nothing of the curvature.
    axes = 1 if learning.stage > FIRST_LONG or not seen.has_arrived else (0, 1)
    y, slope = ((a - a.mean(axes, keepdims=True)).reshape(count, size) for a in (y, slope))
    has_enough = learning.number >= 1 and count > _DRAWS_PER_COLUMN * size
    linear = fit_linear(y, slope, start, has_enough or learning.number >= _FIRST_DIRECTED)
    if learning.setbacks and not seen.has_arrived:
        # On an even slope the gradient hardly varies, which passes for an enormous scale.
        linear = linear._replace(
            scale=np.where(longest > 0, np.minimum(linear.scale, longest), linear.scale)
        )
    return Transform(linear, centring)


def _own_scales(probe: Probe, shared: Transform, x: np.ndarray, slope: np.ndarray) -> Transform:
    """From one chain's rows. It keeps the others' centring, as all share one compiled loop."""
    y, slope = probe.each_from_model(shared.centring, x, slope)
    v, pull = to_standard(shared.linear, y, slope)
    off = np.sqrt(np.mean(np.log(v.std(0) / pull.std(0)) ** 2)) / 2
    if not np.log(_OTHER_SCALES) < off < np.inf:
        return shared
    start = shared.linear._replace(shift=y.mean(0))
    has_enough = len(y) > _DRAWS_PER_COLUMN * y.shape[1]
    linear = fit_linear(y - y.mean(0), slope - slope.mean(0), start, has_enough)
    return shared._replace(linear=linear)


def _centring(probe: Probe, old: Centring, rows: Rows, learning: Learning, seen: Seen) -> Centring:
    none = probe.space.identity().centring
    if learning.level == Level.CONDITIONAL:
        return probe.space.with_conditional(old, np.median(rows.x, axis=(0, 1)))
    if learning.level == Level.LINEAR or seen.fall > _FAR:
        return none
    if not learning.number or not (old.effects or old.blocks):
        return old
    recent = rows.x if seen.has_arrived else rows.x[:, rows.x.shape[1] // 2 :]
    widths = np.sqrt(best_diagonal(recent.var((0, 1)), rows.slope.var((0, 1))))
    widths = np.where(np.isfinite(widths) & (widths > 0), widths, _UNKNOWN_WIDTH)
    return fit_centring(probe, recent.mean((0, 1)), widths, np.random.default_rng(learning.number))


def _own_variances(probe: Probe, x: np.ndarray) -> Transform:
    identity, count = probe.space.identity(), len(x)
    variances = (count * x.var(0) + _PRIOR_DRAWS * _PRIOR_VARIANCE) / (count + _PRIOR_DRAWS)
    linear = identity.linear._replace(shift=x.mean(0), scale=np.sqrt(variances))
    return identity._replace(linear=linear)
