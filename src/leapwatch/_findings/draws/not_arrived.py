"""`scale`: chains that are still on their way. At rest a gradient averages zero."""

from dataclasses import replace

import numpy as np

from leapwatch._findings.evidence import Evidence, Need, Stage
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._findings.provisional import Provisional
from leapwatch._geometry.blocks import by_batch
from leapwatch._geometry.run import Run
from leapwatch._inspection.peaks import fit_peak
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    listed,
    percent,
    rounded,
)
from leapwatch._report.report import Kind

# The share of draws in which a gradient that is still pushing keeps its sign.
_ONE_SIGN = 0.95
# In sds of the log-density at rest.
_FAR = 10.0
_STEEPER, _MOST_NAMED = 30.0, 3
# Until its first mass matrix, after 100 iterations, a sound chain may well be on its way.
_FEWEST_ITERATIONS = 120
_MOST_FOR_NEWTON = 40


def detect(evidence: Evidence) -> Outcome:
    run = evidence.moving
    is_early = isinstance(evidence, Provisional) and evidence.iteration < _FEWEST_ITERATIONS
    lp = run.stats.get("lp")
    if is_early or evidence.stuck.all() or lp is None or not np.isfinite(lp).all():
        return PASSED
    if evidence.stage is not Stage.LIVE and evidence.lacks(Need.MANY_DRAWS):
        return PASSED
    shares = by_batch(lambda g: np.abs(np.sign(g).mean(1)) / 2 + 0.5, run.g)
    pushed = (shares > _ONE_SIGN).any(1)
    # One chain that is on its way in beside others that are at rest needs only time.
    if pushed.mean() < 0.5:
        return PASSED
    far = _FAR * (1 + np.sqrt(run.g.shape[2] / 2))
    first, _, last = (part.mean(1, dtype=float) for part in np.array_split(lp, 3, axis=1))
    if (gap := last.max() - last[pushed].min()) > far:
        level = f"log-densities lie {rounded(gap)} apart"
    elif (rise := np.max((last - first)[pushed])) > far:
        level = f"log-density is still climbing, by {rounded(rise)}"
    else:
        return PASSED
    column = int(np.argmax(shares[pushed].mean(0)))
    message = (
        f"The chains have not reached the posterior: the gradient in {run.layout.label(column)} "
        f"keeps one sign in {percent(shares[pushed, column].mean())} of the draws, and the {level}."
    )
    found = _with_steep_sites(run, message)
    return Failed(found if evidence.lacks(Need.POSITIONS) else _with_a_way_in(found, evidence))


def _with_steep_sites(run: Run, message: str) -> Draft:
    steepness = np.sqrt(np.median(run.of_g.variances + run.of_g.means**2, axis=0))
    ranked, ratios = np.argsort(-steepness), steepness / steepness.min()
    steep = [int(column) for column in ranked[:_MOST_NAMED] if ratios[column] > _STEEPER]
    advice = "Cause unknown: start the chains nearer, with {start}.{or_tune}"
    if steep:
        message += (
            f" Steps in {listed(list(map(run.layout.label, steep)))} must be up to "
            f"{rounded(ratios.max())}× shorter than in {run.layout.label(int(ranked[-1]))}."
        )
        advice = "Bring them to like scales.{or_tune}"
    sites = tuple(dict.fromkeys(run.layout.owners[steep or ranked[:1]]))
    return Draft(Kind.SCALE, message, sites, run.layout.locate(int(ranked[0]))[1], advice=advice)


def _with_a_way_in(found: Draft, evidence: Evidence) -> Draft:
    run, target = evidence.moving, evidence.model.target
    predictors = target.structure.predictors
    if lines := list(dict.fromkeys(str(predictors[s]) for s in found.sites if s in predictors)):
        advice = "Standardise their predictors, in {lines}.{or_tune}"
        found = replace(found, advice=advice, facts={"lines": listed(lines)})
    posterior = evidence.posterior
    # The mode of a hierarchy is in the neck of its funnel.
    if target.size > _MOST_FOR_NEWTON or posterior.effects:
        return found
    best = int(np.argmax(run.stats["lp"][:, -1]))
    if (peak := fit_peak(target, run.x[best, run.length - 1][posterior.columns])) is None:
        return found
    sites = tuple(sorted(target.layout.shapes))
    axes = peak.axes[:, target.layout.columns(sites)]
    fix = posterior.start_at(peak.point.position) | {
        "dense_mass": [sites],
        "inverse_mass_matrix": {sites: axes.T @ axes},
        "adapt_mass_matrix": False,
    }
    advice = found.advice + " Or start at the mode, with a mass matrix that fits it: {call}."
    return replace(found, fix=fix, advice=advice, otherwise=found.advice)
