"""Finds where the size of one site's gradient depends on the value of another."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from leapwatch._geometry.blocks import batches, by_batch
from leapwatch._geometry.mixing import effective_size
from leapwatch._geometry.run import Run

_LEAST_RATIO = 4
_LEAST_WIDENING = 2
_END_SHARE = 0.1
_FALSE_ALARMS = 0.001
# Only this many sites and single columns are tried against every column, so time stays linear.
_MOST_TARGETS = 48
# A gradient of exactly zero has no logarithm.
_SMALLEST = 1e-6


@dataclass(frozen=True)
class Funnel:
    """Columns whose gradient is e^change times larger where the driver is high than where low.

    Attributes:
        narrowing: The log of how much narrower their draws are where the gradient is large.
        affected: Every site whose gradient follows the same driver.
    """

    columns: np.ndarray
    driver: int
    change: float
    narrowing: float
    affected: tuple[str, ...] = ()

    @property
    def is_curved_ridge(self) -> bool:
        """A funnel narrows where its gradient grows. What widens there is a ridge that bends."""
        return bool(self.narrowing < -np.log(_LEAST_WIDENING))


def find_funnel(run: Run) -> Funnel | None:
    if not len(run.usable) or run.layout.size < 2:
        return None
    targets = _targets(run)
    sizes = np.stack([_log_size(run, columns) for columns in targets], axis=2)
    correlations = _correlations(run, sizes)
    needed = -ndtri(_FALSE_ALARMS / (2 * correlations.size))
    links = []
    for i, columns in enumerate(targets):
        correlations[i, columns] = 0
        driver = int(np.argmax(np.abs(correlations[i])))
        if correlations[i, driver] and (link := _link(run, columns, sizes[..., i], driver, needed)):
            links.append(link)
    if not links:
        return None

    # A group mean has as steep a gradient as its members, but they are more, and they narrow.
    strongest = max(links, key=lambda link: abs(link.change))
    owners, spans = run.layout.owners, run.layout.spans
    links = [link for link in links if owners[link.driver] == owners[strongest.driver]]

    def rank(link: Funnel) -> tuple[bool, int, int, float]:
        span = spans[owners[link.columns[0]]]
        alike = link.change / strongest.change > 0.5
        return alike, span.stop - span.start, len(link.columns), link.narrowing

    links.sort(key=rank, reverse=True)
    return replace(links[0], affected=tuple(dict.fromkeys(owners[[k.columns[0] for k in links]])))


def _targets(run: Run) -> list[np.ndarray]:
    """Whole sites, and single columns in case each has a scale of its own."""

    def tail_weight(g: np.ndarray) -> np.ndarray:
        return np.sqrt(np.mean(g**2, axis=(0, 1))) / np.mean(np.abs(g), axis=(0, 1))

    # A gradient whose scale varies is a scale mixture, and so has heavy tails.
    weights = by_batch(tail_weight, run.g)
    singles = run.usable[np.argsort(-weights[run.usable])[:_MOST_TARGETS]]
    by_site = np.split(run.usable, np.flatnonzero(np.diff(_site_numbers(run))) + 1)
    sites = sorted((c for c in by_site if len(c) > 1), key=lambda c: -weights[c].mean())
    return [*sites[:_MOST_TARGETS], *singles[:, None]]


def _site_numbers(run: Run) -> np.ndarray:
    starts = [span.start for span in run.layout.spans.values()]
    return np.searchsorted(starts, run.usable, side="right")


def _log_size(run: Run, columns: np.ndarray) -> np.ndarray:
    """The log of the root mean square gradient, at each draw, less its chain's mean."""
    squares = np.zeros(run.x.shape[:2])
    for part in batches(np.broadcast_to(0.0, (run.total, len(columns)))):
        chosen = columns[part]
        squares += run.g[..., chosen].astype(float) ** 2 @ (1 / run.of_g.variance[chosen])
    size = np.log(squares + _SMALLEST**2 * squares.mean()) / 2
    # Chains in separate modes may differ in scale with no funnel between them.
    return size - size.mean(1, keepdims=True)


def _correlations(run: Run, sizes: np.ndarray) -> np.ndarray:
    flat = sizes.reshape(run.total, -1)
    unit = flat / np.linalg.norm(flat, axis=0)

    def with_sizes(x: np.ndarray) -> np.ndarray:
        centred = (x - x.mean(1, keepdims=True)).reshape(run.total, -1)
        return unit.T @ centred / np.linalg.norm(centred, axis=0)

    found = by_batch(with_sizes, run.x)
    return np.where(np.isfinite(found) & run.watched & ~run.discrete, found, 0)


def _link(
    run: Run, columns: np.ndarray, size: np.ndarray, driver: int, needed: float
) -> Funnel | None:
    value = run.x[..., driver] - run.of_x.means[:, driver, None]
    order, count = np.argsort(value, axis=None), int(_END_SHARE * run.total)
    low, high = order[:count], order[-count:]
    change = float(size.flat[high].mean() - size.flat[low].mean())
    if not abs(change) >= np.log(_LEAST_RATIO):
        return None
    slope = np.sum(value * size) / np.sum(value**2)
    residual = size - slope * value
    count = min(effective_size(residual[..., None])[0], run.total)
    if not abs(slope) * value.std() / residual.std() * np.sqrt(count) >= needed:
        return None
    x = run.x[..., columns[0]].ravel().astype(float)
    narrowing = np.sign(change) * np.log(x[low].std() / x[high].std())
    return Funnel(columns, driver, change, float(np.nan_to_num(narrowing)))


def is_cut_off(run: Run, funnel: Funnel) -> bool:
    """Whether the draws stop short of the funnel's steep end, though the density goes on there.

    Over the whole posterior a gradient averages zero. Where the draws are cut off, its average is
    the density at the cut, and points across it.
    """
    if funnel.driver >= run.g.shape[2]:
        return False
    towards_neck = np.sign(funnel.change) * run.g[..., funnel.driver].astype(float)
    error = towards_neck.std() / np.sqrt(effective_size(towards_neck[..., None])[0])
    return bool(towards_neck.mean() > -ndtri(_FALSE_ALARMS) * error)
