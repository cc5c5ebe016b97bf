"""`divergences`: where they are, and whether a smaller step would cure them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from leapwatch._findings.evidence import Evidence, Need
from leapwatch._findings.outcome import PASSED, Failed, NotRun, Outcome
from leapwatch._geometry.blocks import by_batch
from leapwatch._geometry.health import Failure, hits_a_wall
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import counted, percent, quoted, which_chains
from leapwatch._report.report import Kind

_FALSE_ALARMS = 0.05
_HEAVY_TAILS = ("HalfCauchy", "Cauchy", "InverseGamma", "FoldedDistribution")


def detect_wall(evidence: Evidence) -> Outcome:
    """Divergences that no step size avoids."""
    if not hits_a_wall(evidence.failures) or not (found := _count(evidence)):
        return PASSED
    if any(failure.nonfinite for failure in evidence.failures):
        return Failed(_at_a_nan(found, evidence.failures))
    advice = (
        "Most that were replayed met a jump in the density, which no step size avoids: declare "
        "that limit as a constraint in the prior, or smooth it."
    )
    return Failed(replace(found, advice=advice))


def detect(evidence: Evidence) -> Outcome:
    run = evidence.run
    if run.divergences is None:
        is_needed = run.length and run.can_diverge and run.is_markov
        return NotRun("divergences were not recorded, or cannot be read") if is_needed else PASSED
    if not (found := _count(evidence)):
        return PASSED
    if any(failure.nonfinite for failure in evidence.failures):
        return Failed(_at_a_nan(found, evidence.failures))
    return Failed(_with_shorter_steps(found, evidence))


def _count(evidence: Evidence) -> Draft | None:
    """How many there are and where, if they matter."""
    run, failures = evidence.run, evidence.failures
    counts = run.divergences
    if counts is None or not (run.diverges_often or any(each.nonfinite for each in failures)):
        return None
    total, chains = int(counts.sum()), run.numbers(counts.sum(1) > 0)
    message = f"{counted(total, 'transition')} diverged ({percent(total / run.transitions)})"
    if len(chains) < len(run.chains):
        message += f", all in {which_chains(chains)}"
    column, place = _steepest(run, failures) or _shifted(run) or (None, "")
    site, index = (None, None) if column is None else run.layout.locate(column)
    return Draft(Kind.DIVERGENCES, f"{message}{place}.", (site,) if site else (), index, chains)


def _at_a_nan(found: Draft, failures: Sequence[Failure]) -> Draft:
    message = (
        f"{found.message} Of {len(failures)} replayed, {sum(f.nonfinite for f in failures)} met a "
        "NaN or infinite value, which no step size avoids."
    )
    return replace(found, message=message, advice="Find the operation that gives it.")


def _with_shorter_steps(found: Draft, evidence: Evidence) -> Draft:
    target = float(evidence.run.settings.get("target_accept_prob", 0.8))
    if target >= 0.999:
        return replace(found, advice="Steps are already short: soften that slope.{or_tune}")
    heavy = _heavy_tailed_scales(evidence)
    higher = 0.99 if target < 0.99 else 0.999
    if heavy and target < 0.94:
        # Heavy tails diverge at any step size, so the smallest steps would only cost time.
        higher = 0.95
    if not evidence.failures:
        return replace(found, advice="{no_replay}", trial={"target_accept_prob": higher})
    advice = (
        f"Each of the {len(evidence.failures)} replayed is an energy error, so steps are too long "
        "for the curvature there: use {setting}."
    )
    if heavy:
        advice += " The heavy tails of {heavy} reach steep ground: a slab helps too."
    fix = {"target_accept_prob": higher, "adapt_step_size": True}
    return replace(found, fix=fix, advice=advice, facts={"heavy": quoted(heavy)})


def _heavy_tailed_scales(evidence: Evidence) -> list[str]:
    if evidence.lacks(Need.POSITIONS | Need.MANY_DRAWS):
        return []
    sites, scales = evidence.model.target.sites, (each.by for each in evidence.posterior.scaled)
    return [scale for scale in dict.fromkeys(scales) if sites[scale].family in _HEAVY_TAILS]


def _steepest(run: Run, failures: Sequence[Failure]) -> tuple[int, str] | None:
    """The slope that most replayed paths blew up on."""
    if not failures or not len(run.usable) or any(failure.nonfinite for failure in failures):
        return None
    slopes = np.array(
        [np.concatenate([f.gradient[s].ravel() for s in run.gradient_sites]) for f in failures]
    )
    steepness = np.abs(slopes[:, run.usable]) / np.sqrt(run.of_g.variance[run.usable])
    column = int(run.usable[np.bincount(steepness.argmax(1)).argmax()])
    return column, f", on a steep slope in {run.layout.label(column)}"


def _shifted(run: Run) -> tuple[int, str] | None:
    """The column in which the divergent transitions' draws differ most from the rest."""
    flags = run.stats.get("diverging")
    if flags is None or not flags.any() or not run.layout.size:
        return None
    flags = flags.astype(bool)
    means = by_batch(lambda x: x[flags].mean(0), run.x)
    shifts = (means - run.of_x.mean) / np.sqrt(run.of_x.variance)
    shifts = np.where(np.isfinite(shifts) & run.watched, shifts, 0)
    column = int(np.argmax(np.abs(shifts)))
    # A chain that stays put diverges again and again from one point, which counts once.
    points = len(np.unique(run.x[..., column][flags]))
    if abs(shifts[column]) * np.sqrt(points) <= -ndtri(_FALSE_ALARMS / 2 / len(shifts)):
        return None
    side = "high" if shifts[column] > 0 else "low"
    return column, f", more often at draws where {run.layout.label(column)} is {side}"
