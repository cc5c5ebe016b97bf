"""Lays a `Record` out as the columns of a `Run`."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leapwatch._geometry.blocks import as_columns, draw_blocks
from leapwatch._geometry.run import Run
from leapwatch._model.layout import Layout
from leapwatch._record.record import Record
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._report.phrases import subscript
from leapwatch._types import Index, Options

Sites = dict[str, np.ndarray]

_ROUNDING = 1e-5


class _FromOne(Layout):
    """Elements as a Stan program counts them."""

    def label(self, column: int) -> str:
        site, index = self.locate(column)
        return f'"{site}"{subscript(tuple(i + 1 for i in index or ()))}'


def run_of(record: Record) -> Run:
    """All chains that have draws, cut to the shortest."""
    rows, attrs, begun = record.block(), record.attrs, record.begun
    masses = {site: array[begun] for site, array in record.masses.items()}
    draws, positions, gradients = (rows.get(g, {}) for g in ("draws", "positions", "gradients"))
    paired = {
        s: positions[s]
        for s, g in gradients.items()
        if s in positions and positions[s].shape == g.shape
    }
    # Under NumPyro's CircularReparam, chains that agree may be whole turns apart.
    paired |= {
        site: _one_turn(np.asarray(x)) for site, x in paired.items() if site.endswith("_unwrapped")
    }
    stats = {name: array for name, array in rows.get("stats", {}).items() if array.ndim == 2}
    lead = len(begun), min(record.lengths[chain] for chain in begun)
    parameters = _parameters(attrs, masses, gradients)
    if parameters and parameters <= draws.keys() | paired.keys():
        rest = {s: a for s, a in draws.items() if s in parameters - paired.keys()}
        set_aside: list[str] = []
    else:
        rest, set_aside = _possible_parameters(draws, paired)
    shapes = {site: a.shape[2:] for site, a in paired.items()}
    shapes |= {site: a.shape[1:] for site, a in masses.items()}
    roles = _Roles(parameters | shapes.keys(), shapes, attrs)

    run = replace(
        _laid_out(paired, rest, lead, roles, tuple(record.chains[chain] for chain in begun)),
        g=as_columns([gradients[site] for site in paired], lead),
        stats=stats,
        inverse_mass={site: a.reshape(len(a), -1).astype(float) for site, a in masses.items()},
        dense={sites: block[begun] for sites, block in record.dense.items()},
        timing=record.timing,
        draws=draws,
        lengths=record.all_lengths,
        flat_order=_leaf_order(list(masses or paired), str(attrs.get("sampler", ""))),
    )
    own = (s for s in paired if s in draws and not s.endswith("_unwrapped"))
    changed = {s: draws[s] for s in own if not _same(draws[s], paired[s])}
    constrained = _laid_out({}, changed, lead, roles, run.chains) if changed else None
    return replace(run, unexplained=(*set_aside, *run.unexplained), constrained=constrained)


def latest_run(record: Record) -> tuple[Run, int] | None:
    """The latest iterations of a run that ended in warmup or just after, and how far they reach."""
    if recent := record.recent:
        assert recent.draw_numbers is not None
        return run_of(recent), int(recent.draw_numbers[-1]) + 1
    warmup = record.warmup
    if not warmup or not warmup.arrays.get("draws") or not any(warmup.lengths):
        return None
    reached = min(warmup.lengths[chain] for chain in warmup.begun)
    later = {
        g: {k: x[:, reached // 2 :] for k, x in own.items()} for g, own in warmup.block().items()
    }
    chains = [warmup.chains[chain] for chain in warmup.begun]
    lengths = [reached - reached // 2] * len(chains)
    return run_of(Record(later, lengths, record.attrs, chains)), reached


class _Roles(NamedTuple):
    """What is known of the sites: which are parameters, and their unconstrained shapes."""

    parameters: set[str]
    shapes: dict[str, Index]
    attrs: Options


def _parameters(attrs: Options, masses: Iterable[str], gradients: Iterable[str]) -> set[str]:
    """The sites that the sampler moves, or none if the source does not say."""
    if "parameters" in attrs:
        return set(json.loads(attrs["parameters"]))
    sampler = str(attrs.get("sampler", ""))
    if Phrasebook(sampler).is_foreign:
        return set(gradients)
    # A Gibbs kernel also has a mass matrix, but not for all its sites.
    return set(masses) if sampler in ("NUTS", "HMC", "BarkerMH") else set()


def _possible_parameters(draws: Sites, paired: Sites) -> tuple[Sites, list[str]]:
    """All that may be parameters. A site that is not finite is set aside, as it may be derived."""
    rest = {site: array for site, array in draws.items() if site not in paired}
    finite = {
        site: array
        for site, array in rest.items()
        if all(np.isfinite(part).all() for part in draw_blocks(array))
    }
    return (
        (finite, [site for site in rest if site not in finite]) if finite or paired else (rest, [])
    )


def _laid_out(free: Sites, rest: Sites, lead: Index, roles: _Roles, chains: Index) -> Run:
    """``free`` are unconstrained, so that every element of them must move."""
    sites = free | rest
    shapes = {site: array.shape[2:] for site, array in sites.items()}
    layout = _FromOne(shapes) if roles.attrs.get("index_origin") == 1 else Layout(shapes)
    x = as_columns(list(sites.values()), lead)
    watched, discrete = np.ones(layout.size, bool), np.zeros(layout.size, bool)
    epsilon, unexplained = np.zeros(layout.size), []
    for site, array in sites.items():
        span = layout.spans[site]
        if array.dtype.kind == "f":
            epsilon[span] = np.finfo(array.dtype).eps
        if site in rest and math.prod(array.shape):
            low, high, is_count = _ranges(array)
            discrete[span] = is_count = is_count and site not in roles.shapes
            excused, is_explained = _constants(site, low, high, is_count, roles, len(chains))
            watched[span] = ~excused.ravel()
            if not is_explained:
                unexplained.append(site)
    none = x[..., :0]
    return Run(
        layout,
        x,
        none,
        watched,
        discrete,
        epsilon,
        chains,
        settings=roles.attrs,
        unexplained=tuple(unexplained),
    )


def _ranges(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each element's least and greatest draw, and whether all are whole numbers."""
    found = [
        (part.min((0, 1)), part.max((0, 1)), part.dtype.kind != "f" or (part % 1 == 0).all())
        for part in draw_blocks(array)
    ]
    lows, highs, whole = (np.array(each, float) for each in zip(*found, strict=True))
    # A large float is whole because it has no digits left, and a frozen one may be by chance.
    is_count = (
        whole.all() and np.abs([lows, highs]).max() < 1e6 and (highs.max(0) > lows.min(0)).any()
    )
    return lows.min(0), highs.max(0), array.dtype.kind != "f" or bool(is_count)


def _constants(
    site: str, low: np.ndarray, high: np.ndarray, is_count: bool, roles: _Roles, chains: int
) -> tuple[np.ndarray, bool]:
    """Which elements are not to be called stuck, and whether they are known to be sound."""
    constant = low == high
    # The support fixes a correlation matrix's diagonal, up to rounding, and a factor's corner.
    fixed = ((low > 1 - _ROUNDING) & (high < 1 + _ROUNDING)) | (constant & (low == 0))
    if is_count:
        # A discrete element may be certain, if chains that started apart agree and others move.
        return constant, not constant.any() or (chains > 1 and not constant.all())
    if site in roles.shapes:
        return fixed & (math.prod(roles.shapes[site]) < low.size), True
    if site in roles.parameters:
        return fixed & (low.ndim > 1 and not fixed.all()), True
    if constant.all():
        # A sampler that moves all parameters at once cannot leave one of them behind.
        return constant, bool(roles.attrs.get("moves_jointly"))
    return constant | fixed, not (constant & ~fixed).any()


def _one_turn(angles: np.ndarray) -> np.ndarray:
    middle = np.angle(np.exp(1j * angles).sum((0, 1)))
    return ((angles - middle + np.pi) % (2 * np.pi) + middle - np.pi).astype(angles.dtype)


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    blocks = zip(draw_blocks(one), draw_blocks(other), strict=True)
    return one.shape == other.shape and all(np.array_equal(a, b) for a, b in blocks)


def _leaf_order(sites: list[str], sampler: str) -> tuple[str, ...] | None:
    """ArviZ calls the leaves of a position that has no names Param:0, Param:1 and so on."""
    if not Phrasebook(sampler).has_blocks:
        return tuple(sites)
    unnamed = tuple(f"Param:{i}" for i in range(len(sites)))
    return unnamed if sites and set(sites) == set(unnamed) else None
