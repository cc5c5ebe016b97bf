"""`poor-mixing`: a mode that no chain has reached, and that has more mass than theirs."""

from collections.abc import Iterator

import numpy as np

from leapwatch._findings.advice import with_start
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.modes import entropies
from leapwatch._geometry.run import Run
from leapwatch._inspection.climb import climb
from leapwatch._inspection.peaks import fit_peak, peaks_along, trial_log_mass
from leapwatch._inspection.target import Point, Target
from leapwatch._model.layout import spaced
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    rounded,
)
from leapwatch._report.report import Kind

# In log mass, beyond the bounds' own errors.
_MARGIN = 3.0
# A peak is fitted with a dense matrix, so only small models are searched.
_MOST_COLUMNS, _MOST_SCATTERED = 40, 20
_SCANNED, _SCATTERED, _FITTED, _DRAWS_PER_CHAIN = 3, 8, 3, 50


def detect(evidence: Evidence) -> Outcome:
    target, run, posterior = evidence.model.target, evidence.settled, evidence.posterior
    # The peak of a hierarchy is in the neck of its funnel, where there is no mass.
    if target.size > _MOST_COLUMNS or any(map(target.structure.scales.get, target.layout.shapes)):
        return PASSED
    x = run.x[:, spaced(range(run.length), _DRAWS_PER_CHAIN)][..., posterior.columns]
    region = _Region(posterior.x)
    peaks = [*_along_suspects(evidence, x), *_round_the_chains(target, x[0, -1], region)]
    # If the chains are apart, a mode may lie in the gap between them, and so among their draws.
    new = [peak for peak in peaks if evidence.modes or not region.holds(peak.position)]
    if not new:
        return PASSED
    reached = _most_log_mass(target, run, x)
    for point in sorted(new, key=lambda p: -p.value)[:_FITTED]:
        peak = fit_peak(target, point.position)
        if peak and (gain := trial_log_mass(target, peak) - reached) > _MARGIN:
            return Failed(_word(evidence, x, peak.point, gain))
    return PASSED


class _Region:
    """The ellipsoid that holds some draws."""

    def __init__(self, x: np.ndarray) -> None:
        self._centre = x.mean(0)
        self._precision = np.linalg.pinv(np.atleast_2d(np.cov(x, rowvar=False)), hermitian=True)

    def holds(self, position: np.ndarray) -> bool:
        offset = position - self._centre
        return bool(offset @ self._precision @ offset < 4 * len(offset))


def _along_suspects(evidence: Evidence, x: np.ndarray) -> Iterator[Point]:
    """Scan the column on which the chains disagree, and any frequency."""
    target, columns = evidence.model.target, evidence.posterior.columns.tolist()
    layout, suspects = target.layout, []
    if evidence.modes and evidence.modes.column in columns:
        suspects.append(columns.index(evidence.modes.column))
    # A frequency has many modes, even if every chain has found the same one.
    for site, own in layout.ranges.items():
        if site in target.structure.periodic and len(own) <= _SCANNED:
            suspects += own
    for column in list(dict.fromkeys(suspects))[:_SCANNED]:
        means = x[..., column].mean(1)
        room = max(np.ptp(means), 2)
        if not target.sites[layout.owners[column]].is_bounded:
            room = max(room, abs(means).max())
        starts = spaced(list(x[:, -1]), 2)
        yield from peaks_along(target, starts, column, means.min() - room, means.max() + room)


def _round_the_chains(target: Target, draw: np.ndarray, region: _Region) -> Iterator[Point]:
    """All the chains may share a minor mode."""
    if target.size > _MOST_SCATTERED:
        return
    for move in np.random.default_rng(0).normal(size=(_SCATTERED, target.size)):
        if (start := target.at(draw + move)).smooth:
            yield climb(target, start, until=region.holds).best


def _most_log_mass(target: Target, run: Run, x: np.ndarray) -> float:
    """An upper bound for the best chain. Another library's log-density may differ by a constant."""
    values = np.array([[target.at(draw).value for draw in chain] for chain in x])
    errors = values.std(1) / np.sqrt(values.shape[1])
    return float(np.max(values.mean(1) + 3 * errors + entropies(run).most))


def _word(evidence: Evidence, x: np.ndarray, top: Point, gain: float) -> Draft:
    layout = evidence.model.target.layout
    column = int(np.argmax(np.abs(top.position - x.mean((0, 1))) / x.std(1).mean(0)))
    site, index = layout.locate(column)
    fix = evidence.posterior.start_at(top.position)
    value = fix["init_strategy"].keywords["values"][site]
    place = value[index or ()] if value.shape == layout.shapes[site] else top.position[column]
    message = (
        f"No chain has reached a mode with {layout.label(column)} near {place:.3g}. Trial draws "
        f"there show that the log of its mass is at least {rounded(gain)} above the best chain's."
    )
    found = Draft(Kind.POOR_MIXING, message, (site,), index, evidence.settled.chains)
    return with_start(found, "Start the chains there", fix)
