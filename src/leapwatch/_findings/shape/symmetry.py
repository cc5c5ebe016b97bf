"""`unidentified`: a rotation or a rescaling that the likelihood cannot see."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.posterior import ModelAtDraws
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    quoted,
)
from leapwatch._report.report import Kind

# How many times wider the sites must be than they would be with the rest fixed.
_TIED = 3.0


def detect(evidence: Evidence) -> Outcome:
    # A model may leave such a move to its priors on purpose, so only trouble makes it a finding.
    if not (evidence.is_strained or evidence.is_costly):
        return PASSED
    target = evidence.model.target
    has_matrix = any(len(shape) > 1 for shape in target.layout.shapes.values())
    if not (target.structure.products or has_matrix):
        return PASSED
    return outcome_of(_rotation(evidence.posterior) or _rescaling(evidence))


def _rotation(posterior: ModelAtDraws) -> Draft | None:
    turning = posterior.likelihood.rotates()
    if not turning or max(map(posterior.inflation, turning)) < _TIED:
        return None
    sites = sorted(turning, key=posterior.size)
    fact = f"is blind to a rotation of the {max(turning.values())} factors of {quoted(sites)}"
    return _word(fact, sites, 'Make "{site}" lower triangular, with a positive diagonal.')


def _rescaling(evidence: Evidence) -> Draft | None:
    posterior = evidence.posterior
    powers = posterior.likelihood.sees_only_product(held=posterior.effects)
    if not powers or min(map(posterior.inflation, powers)) < _TIED:
        return None
    # In the logarithms of positive sites this ridge is straight, so tuning has removed it.
    if evidence.run.is_tuned and all(posterior.target.sites[site].is_bounded for site in powers):
        return None
    sites = sorted(powers, key=posterior.size)
    if len(sites) == 1:
        fact = f"is blind to the overall scale of {quoted(sites)}"
    elif all(power * powers[sites[0]] > 0 for power in powers.values()):
        fact = f"sees only the ratio of {quoted(sites)}"
    else:
        fact = f"sees only the product of {quoted(sites)}"
    return _word(
        fact, sites, 'Sample that combination, or fix "{site}" or one of its elements at 1.'
    )


def _word(fact: str, sites: list[str], edit: str) -> Draft:
    message = f"The likelihood {fact}, so only the priors hold them, along a ridge."
    edit += " That keeps the likelihood, and changes the prior."
    return Draft(Kind.UNIDENTIFIED, message, tuple(sites), edit=edit)
