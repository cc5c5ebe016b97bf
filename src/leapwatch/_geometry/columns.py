"""Lays arrays by site out as the columns of a `Run`."""

import math
from collections.abc import Iterable

import numpy as np

from leapwatch._backends.dialects import dialect_of
from leapwatch._geometry.run import Run
from leapwatch._model.layout import Layout
from leapwatch._report.phrases import subscript
from leapwatch._timing.timing import Timing
from leapwatch._types import Groups, Options

_ROUNDING = 1e-5


class _FromOne(Layout):
    """Elements as a Stan program counts them."""

    def label(self, column: int) -> str:
        site, index = self.locate(column)
        return f'"{site}"{subscript(tuple(i + 1 for i in index or ()))}'


def build_run(
    rows: Groups,
    masses: dict[str, np.ndarray],
    dense: dict[tuple[str, ...], np.ndarray],
    attrs: Options,
    chains: Iterable[int],
    timing: Timing,
) -> Run:
    """Every array has the chains along its first axis, and those in ``rows`` the draws next."""
    draws, positions, gradients, stats = (
        rows.get(group, {}) for group in ("draws", "positions", "gradients", "stats")
    )
    paired = {
        s: positions[s]
        for s, g in gradients.items()
        if s in positions and positions[s].shape == g.shape
    }
    # Where HMC moves every latent site, any other site is a deterministic one.
    is_foreign = dialect_of(str(attrs.get("sampler", ""))).is_foreign
    moves_all = is_foreign or attrs.get("sampler") in ("NUTS", "HMC", "BarkerMH")
    latent = masses or (gradients if is_foreign else {})
    if moves_all and latent and latent.keys() <= draws.keys() | paired.keys():
        rest = {site: draws[site] for site in latent if site not in paired}
    else:
        rest = {site: array for site, array in draws.items() if site not in paired}
    sites = paired | rest

    lead = next((a.shape[:2] for a in (*sites.values(), *stats.values())), (1, 0))
    shapes = {site: array.shape[2:] for site, array in sites.items()}
    layout = _FromOne(shapes) if attrs.get("index_origin") == 1 else Layout(shapes)
    x = _columns(list(sites.values()), lead)
    g = _columns([gradients[site] for site in paired], lead)
    watched, discrete = np.ones(layout.size, bool), np.zeros(layout.size, bool)
    epsilon = np.zeros(layout.size)
    for site, array in sites.items():
        span = layout.spans[site]
        if array.dtype.kind == "f":
            epsilon[span] = np.finfo(array.dtype).eps
        if site in rest and lead[1]:
            discrete[span] = array.dtype.kind != "f" or _is_count(array)
            watched[span] = ~_is_fixed(x[..., span], discrete[span])
    if is_foreign and not latent and lead[0] > 1 and lead[1]:
        # These samplers start each chain elsewhere, so what all agree on exactly is no parameter.
        varies = x.min((0, 1)) != x.max((0, 1))
        watched &= varies | ~varies.any()
    return Run(
        layout,
        x,
        g,
        watched,
        discrete,
        epsilon,
        chains=tuple(chains),
        stats={name: a for name, a in stats.items() if a.ndim == 2},
        inverse_mass={site: a.reshape(len(a), -1).astype(float) for site, a in masses.items()},
        dense=dense,
        settings=attrs,
        timing=timing,
        draws=draws,
        flat_order=_leaf_order(list(masses or paired), str(attrs.get("sampler", ""))),
    )


def _columns(arrays: list[np.ndarray], lead: tuple[int, ...]) -> np.ndarray:
    flat = [array.reshape(*lead, math.prod(array.shape[2:])) for array in arrays]
    if len(flat) == 1 and flat[0].dtype.kind == "f":
        return flat[0]
    return np.concatenate([np.empty((*lead, 0), np.float32), *flat], axis=2)


def _is_count(array: np.ndarray) -> bool:
    """A large float is whole because it has no digits left, and that is no count."""
    return bool((array == np.round(array)).all() and np.abs(array).max() < 1e6)


def _is_fixed(x: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Constants by design: a certain discrete value, or a constrained matrix's zeros and ones."""
    low, high = x.min((0, 1)), x.max((0, 1))
    ones = (low > 1 - _ROUNDING) & (high < 1 + _ROUNDING)
    return ones | ((low == high) & (discrete | (low == 0)))


def _leaf_order(sites: list[str], sampler: str) -> tuple[str, ...] | None:
    """ArviZ calls the leaves of a position that has no names Param:0, Param:1 and so on."""
    if not dialect_of(sampler).has_blocks:
        return tuple(sites)
    unnamed = tuple(f"Param:{i}" for i in range(len(sites)))
    return unnamed if sites and set(sites) == set(unnamed) else None
