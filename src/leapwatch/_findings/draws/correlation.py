"""`correlation`: a ridge, which a dense mass matrix would straighten."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leapwatch._findings.evidence import Evidence, Need, Stage
from leapwatch._findings.outcome import PASSED, Failed, Lacking, Outcome
from leapwatch._geometry import mass_matrix
from leapwatch._geometry.condition import (
    BEST_COST,
    Axes,
    Covariances,
    cost,
    expected_saving,
    inflation,
    most_columns,
)
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import listed, quoted, rounded
from leapwatch._report.report import Kind
from leapwatch._types import Options

_LEAST_SAVING = 4
# A smaller or simpler matrix is preferred while it costs at most this much more.
_NEARLY_AS_GOOD = 1.3
_MOST_PRUNED = 12
_WINDOW_PER_COLUMN = 25
_MOST_BEND = 4


class _Ridge:
    """The columns that are most likely to lie in a ridge, under any choice of dense sites."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # Correlation inflates sd(x) × sd(g), so this picks columns without a matrix of them all.
        inflated = inflation(run)
        ranked = run.usable[np.argsort(-inflated[run.usable])]
        self.columns, rest = np.split(ranked, [most_columns(run)])
        self.owners = run.layout.owners[self.columns]
        self.sites = list(dict.fromkeys(self.owners))
        self.covariances = Covariances.of(run, self.columns)
        self._rest_owners, self._rest = run.layout.owners[rest], inflated[rest]

    def blocks(self, sites: Sequence[str]) -> list[tuple[str, ...]]:
        """The run's dense blocks, with those that touch these sites joined to them."""
        touched = [block for block in self.run.dense if set(block) & set(sites)]
        joined = tuple(sorted(set(sites).union(*touched)))
        return [block for block in (joined, *self.run.dense) if block and block not in touched]

    def cost(self, sites: Sequence[str], regulariser: float = 0.0) -> float:
        """If adaptation found the draws' covariance within each block."""
        within = np.eye(len(self.columns), dtype=bool)
        rest = self._rest
        for block in self.blocks(sites):
            inside = np.isin(self.owners, block)
            within |= np.outer(inside, inside)
            rest = np.where(np.isin(self._rest_owners, block), 1.0, rest)
        adapted = self.covariances.x * within + regulariser * np.eye(len(within))
        return cost([self.covariances.axes(adapted), Axes(0, np.sum(rest**4))])

    def bend(self, inside: np.ndarray) -> float:
        """The gradient that is left once its linear part is taken off, over the ridge's length.

        It is 0 for a normal posterior, however little of that the chains have seen.
        """
        x, g = (
            values[..., self.columns].reshape(self.run.total, -1).astype(float)
            for values in (self.run.x, self.run.g)
        )
        x, g = (x - x.mean(0)) / x.std(0), (g - g.mean(0)) * x.std(0)
        left = (g - x @ np.linalg.lstsq(x, g, rcond=None)[0])[:, inside]
        product = (left.T @ left) @ (x[:, inside].T @ x[:, inside]) / self.run.total**2
        return float(np.sqrt(np.abs(np.linalg.eigvals(product)).max()))

    def fewest_sites(self) -> list[str]:
        enough = _NEARLY_AS_GOOD * self.cost(self.sites)
        counts = range(len(self.sites))
        count = bisect.bisect(counts, False, key=lambda n: self.cost(self.sites[:n]) <= enough)
        sites = self.sites[: max(count, 1)]
        for site in sites[::-1][:_MOST_PRUNED]:
            if (fewer := [s for s in sites if s != site]) and self.cost(fewer) <= enough:
                sites = fewer
        return sites


def detect(evidence: Evidence) -> Outcome:
    run, cost_per_draw = evidence.settled, evidence.cost_per_draw
    if run.is_tuned:
        # Its draws have the model's ridges, which the sampler never met.
        return PASSED
    if mass_matrix.is_opaque(run):
        adaptation = run.settings["adaptation"]
        return Lacking(f"ridges and the mass matrix ({adaptation} is not recorded)")
    most = np.inf if cost_per_draw is None else cost_per_draw / BEST_COST
    if min(len(run.usable), most_columns(run)) < 2 or most < _LEAST_SAVING:
        return PASSED
    if evidence.stage is Stage.LIVE and not evidence.is_costly:
        return PASSED
    ridge = _Ridge(run)
    if not ridge.cost([]) / ridge.cost(ridge.sites) >= _LEAST_SAVING:
        return PASSED
    found = _with_the_model(_word(ridge, cost_per_draw), evidence)
    return Failed(found, is_cause=bool(evidence.slow_columns.any()))


def _word(ridge: _Ridge, cost_per_draw: float | None) -> Draft:
    run = ridge.run
    sites = ridge.fewest_sites()
    inside = np.flatnonzero(np.isin(ridge.owners, ridge.blocks(sites)[0]))
    covariance = ridge.covariances.x[np.ix_(inside, inside)]
    correlations = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    values = np.linalg.eigvalsh(correlations)
    pair = np.unravel_index(np.argmax(np.abs(np.triu(correlations, 1))), correlations.shape)
    first, second = (run.layout.label(ridge.columns[inside[i]]) for i in pair)
    message = (
        f"The posterior of {quoted(sites)} is a ridge, {rounded(np.sqrt(values[-1] / values[0]))}× "
        f"longer than wide: {first} and {second} have correlation {correlations[pair]:.3f}."
    )
    found = Draft(Kind.CORRELATION, message, tuple(sites))
    if ridge.bend(inside) > _MOST_BEND:
        advice = "It is curved, so a dense mass matrix would not help."
        if len(inside) > 2:
            return replace(found, advice=advice + "{or_tune}")
        edit = "Sample the combination that the data pin down in place of one of them."
        return replace(found, advice=advice, edit=edit)
    # A low-rank matrix keeps only the directions that stand out, so it has no limit of size.
    advice, fix = "Use {setting}, for {fewer}.", {"low_rank": True, **_dense_fix(ridge, sites)}
    if _is_hard_to_learn(ridge, sites):
        advice += "{hard_matrix}"
    gain = expected_saving(ridge.cost([]), ridge.cost(sites), cost_per_draw)
    otherwise = "Without the ridge, a draw would take {fewer}.{or_tune}"
    return replace(found, fix=fix, advice=advice, otherwise=otherwise, gain=gain)


def _with_the_model(found: Draft, evidence: Evidence) -> Draft:
    """Say so if the ridge is a shift that the data cannot see, or lies among coefficients."""
    if evidence.lacks(Need.POSITIONS):
        return found
    posterior, target = evidence.posterior, evidence.model.target
    shifts = posterior.likelihood.sees_only_sum(found.sites)
    if not shifts:
        predictors = target.structure.predictors
        lines = {str(predictors[site]) for site in found.sites if site in predictors}
        has_intercept = any(site not in predictors for site in found.sites)
        if found.gain and lines and has_intercept:
            edit = "Centring the predictors in {lines} may cure it too."
            return replace(found, edit=edit, facts={"lines": listed(sorted(lines))})
        return found
    first, *rest = names = sorted(shifts, key=posterior.size)
    # Sites that shift the same way cancel, so it is their difference that the data see.
    signs = {site: "−" if shifts[site] * shifts[first] > 0 else "+" for site in rest}
    combination = " ".join([f'"{first}"', *(f'{sign} "{site}"' for site, sign in signs.items())])
    if not rest:
        seen = f"differences within {combination}"
    else:
        seen = f"the {'difference' if '−' in signs.values() else 'sum'} {combination}"
    effects = [s for s in names if posterior.size(s) > 1 and target.sites[s].family == "Normal"]
    edit = 'Or drop "{first}"' if posterior.size(first) == 1 else 'Or fix one of "{first}" at 0'
    if effects:
        edit += ", or make {effects} sum to zero with {zero_sum}"
    edit += ". That keeps the likelihood, and changes the prior."
    message = f"{found.message} The likelihood sees only {seen}."
    facts = {"first": first, "effects": quoted(effects)}
    return replace(found, message=message, edit=edit, facts=facts)


def _dense_fix(ridge: _Ridge, sites: list[str]) -> Options:
    run, blocks = ridge.run, ridge.blocks(sites)
    if not mass_matrix.can_estimate(run, run.flat_order or blocks[0]):
        return {}
    if _is_hard_to_learn(ridge, sites) or not run.words.has_blocks:
        return mass_matrix.ready_matrix(run, blocks)
    return mass_matrix.dense_setting(run, blocks)


def _is_hard_to_learn(ridge: _Ridge, sites: list[str]) -> bool:
    """Whether warmup is too short to find the dense matrix, or would regularise it away."""
    run = ridge.run
    size = len(run.layout.columns(run.flat_order or ridge.blocks(sites)[0]))
    blunted = ridge.cost(sites, mass_matrix.regulariser(run)) / ridge.cost(sites)
    return mass_matrix.last_window(run) < _WINDOW_PER_COLUMN * size or blunted > _NEARLY_AS_GOOD
