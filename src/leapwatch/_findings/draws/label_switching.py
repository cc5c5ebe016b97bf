"""`label-switching`: chains that agree once each draw's components are put in one order."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._findings.evidence import Evidence, Need
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.mixing import (
    ROUGH_RHAT,
    effective_size,
    rank_statistics,
    some_draws,
    worst_rhat,
)
from leapwatch._geometry.run import Run
from leapwatch._model.layout import spaced
from leapwatch._model.program import compile_quickly
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    code,
    quoted,
)
from leapwatch._report.report import Kind

_MOST_COMPONENTS, _MOST_KEYS = 10, 4
# Sorting can hide a mild disagreement, so without the model's word it must be a gross one.
_GROSS_RHAT = 1.5
# In ESS, from sorting.
_LEAST_GAIN = 3

Draws = dict[str, np.ndarray]


class _Relabelling(NamedTuple):
    """How one site follows the order of the components.

    Attributes:
        axes: Those that run over the components, counted from the end.
        is_share: Whether it is the first of two weights, and so turns into the other.
    """

    axes: tuple[int, ...] = ()
    is_share: bool = False

    def apply(self, draws: np.ndarray, order: np.ndarray) -> np.ndarray:
        if self.is_share:
            return np.where(order[..., 0] == 0, draws, 1 - draws)
        for axis in self.axes:
            draws = np.take_along_axis(draws, order[..., *_spread(draws.ndim - 2, axis)], axis)
        return draws

    def source(self, site: str, rank: int) -> Iterator[str]:
        own = f"draws[{site!r}]"
        if self.is_share:
            yield f"{own} = np.where(order[..., 0] == 0, {own}, 1 - {own})"
        for axis in self.axes:
            index = ", ".join("None" if each is None else ":" for each in _spread(rank, axis))
            order = "order" if rank == 1 else f"order[..., {index}]"
            yield f"{own} = np.take_along_axis({own}, {order}, {axis})"


def _spread(rank: int, axis: int) -> list[slice | None]:
    """The index that lines the order up with one axis of a site."""
    return [slice(None) if each == axis else None for each in range(-rank, 0)]


def detect(evidence: Evidence) -> Outcome:
    run = evidence.settled
    sites = list(dict.fromkeys(run.layout.owners[evidence.convergence.failing]))
    sites = [site for site in sites if site in run.draws]
    if not (keys := _keys(evidence, sites)):
        return PASSED
    draws = {site: own for site, own in some_draws(run).items() if site in run.layout.shapes}
    for key in keys:
        order = np.argsort(_first_of_each(draws[key]), axis=-1)
        if not _mixes_better_sorted(_first_of_each(draws[key])):
            continue
        ways = _agreeing(draws, order, key)
        if ways and _is_real(evidence, draws, order, ways, key):
            return Failed(_word(run, key, ways))
    return PASSED


def _keys(evidence: Evidence, sites: list[str]) -> list[str]:
    """The sites whose first axis could run over components, the worst mixed first."""
    run = evidence.settled
    shapes = {site: run.draws[site].shape[2:] for site in sites}
    keys = [s for s in sites if 0 < len(shapes[s]) <= 2 and 2 <= shapes[s][0] <= _MOST_COMPONENTS]
    keys.sort(key=lambda site: -evidence.mixing.rhat[run.layout.spans[site]].max())
    return keys[:_MOST_KEYS]


def _first_of_each(draws: np.ndarray) -> np.ndarray:
    return draws if draws.ndim == 3 else draws[..., 0]


def _mixes_better_sorted(draws: np.ndarray) -> bool:
    """Components that are merely alike also agree once they are sorted, but gain nothing by it."""
    before, after = (
        effective_size(rank_statistics(each)[0]).min() for each in (draws, np.sort(draws))
    )
    return bool(after > _LEAST_GAIN * before)


def _agreeing(draws: Draws, order: np.ndarray, key: str) -> dict[str, _Relabelling] | None:
    """For each site, the relabelling under which the chains agree, if all have one."""
    ways = {}
    for site in (key, *(other for other in draws if other != key)):
        own = draws[site]
        options = [_Relabelling((2 - own.ndim,))] if site == key else _options(own, order.shape[-1])
        rhats = [worst_rhat(option.apply(own, order)) for option in options]
        if not min(rhats) <= ROUGH_RHAT:
            return None
        ways[site] = options[int(np.argmin(rhats))]
    return ways


def _options(draws: np.ndarray, count: int) -> list[_Relabelling]:
    axes = tuple(axis for axis in range(2 - draws.ndim, 0) if draws.shape[axis] == count)
    options = [_Relabelling(), *(_Relabelling((axis,)) for axis in axes)]
    if len(axes) > 1:
        options.append(_Relabelling(axes))
    if count == 2 and draws.ndim == 2 and ((draws > 0) & (draws < 1)).all():
        options.append(_Relabelling(is_share=True))
    return options


def _is_real(
    evidence: Evidence, draws: Draws, order: np.ndarray, ways: dict[str, _Relabelling], key: str
) -> bool:
    """Whether the chains were far apart, or else the model's density ignores the labels."""
    if worst_rhat(draws[key]) >= _GROSS_RHAT:
        return True
    if evidence.lacks(Need.POSITIONS):
        return False
    target = evidence.model.target

    @compile_quickly
    def log_joint(values: Draws) -> jax.Array:
        trace = target.run(lambda site: values.get(site["name"]))
        samples = (site for site in trace.values() if site["type"] == "sample")
        return jnp.sum(jnp.stack([jnp.sum(site["fn"].log_prob(site["value"])) for site in samples]))

    relabelled = {site: ways[site].apply(own, order) for site, own in draws.items()}
    changed = np.argwhere((order != np.arange(order.shape[-1])).any(-1)).tolist()
    before, after = (
        np.array([log_joint({s: x[*at] for s, x in each.items()}) for at in spaced(changed, 8)])
        for each in (draws, relabelled)
    )
    return bool(np.allclose(before, after, rtol=1e-4, atol=1e-2))


def _word(run: Run, key: str, ways: dict[str, _Relabelling]) -> Draft:
    moved = [site for site, way in ways.items() if way != _Relabelling()]
    ranks = {site: len(run.draws[site].shape) - 2 for site in moved}
    by = f"draws[{key!r}]" if ranks[key] == 1 else f"draws[{key!r}][..., 0]"
    sorting = code(
        "import numpy as np",
        f"draws = {run.words.draws}",
        f"order = np.argsort({by}, axis=-1)",
        *(line for site in moved for line in ways[site].source(site, ranks[site])),
    )
    message = (
        f"The chains label the components of {quoted(moved)} differently, and agree once each draw "
        f'is sorted by "{key}". What does not depend on the labels is unharmed.'
    )
    advice = "Sort the draws: {sorting}"
    if run.words.is_editable and ranks[key] == 1:
        advice = 'To order "{site}" in the model, {ordering}. Or sort the draws: {sorting}'
    return Draft(
        Kind.LABEL_SWITCHING, message, tuple(moved), advice=advice, facts={"sorting": sorting}
    )
