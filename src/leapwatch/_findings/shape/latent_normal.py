"""`latent-normal`: normal latent values under a normal likelihood, which can be integrated out."""

import math

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._inspection.posterior import ModelAtDraws
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    counted,
)
from leapwatch._report.report import Kind

_NORMAL = ("Normal", "MultivariateNormal", "MvNormal", "GaussianRandomWalk")
# With fewer latent values than this, or than one for two rows, the integral is seldom the cure.
_FEWEST = 10


def detect(evidence: Evidence) -> Outcome:
    # A tuned run has dealt with them, unless it is strained.
    is_slow = evidence.is_costly and not evidence.run.is_tuned
    if not (evidence.is_strained or is_slow):
        return PASSED
    posterior, target = evidence.posterior, evidence.model.target
    for site in target.structure.latent:
        children = target.structure.children(site)
        if len(children) == 1 and _can_be_integrated(posterior, site, children[0]):
            return Failed(_word(posterior, site, children[0]))
    return PASSED


def _can_be_integrated(posterior: ModelAtDraws, site: str, outcome: str) -> bool:
    sites, structure = posterior.target.sites, posterior.target.structure
    if sites[site].family not in _NORMAL or sites[outcome].family != "Normal":
        return False
    # A site in a scan may depend on its own past in any way.
    if outcome not in structure.observed or site in structure.inputs[site].every:
        return False
    if posterior.size(site) < max(_FEWEST, math.prod(sites[outcome].shape) / 2):
        return False
    # Noise that is only multiplied by its scale has a simpler cure, which is to centre it.
    if posterior.is_only_scaled(site) or site in structure.scales[outcome]:
        return False
    has_hyperparameter = structure.scales[site] or any(p.site == site for p in structure.products)
    return bool(has_hyperparameter) and posterior.likelihood.is_linear_in(site, outcome)


def _word(posterior: ModelAtDraws, site: str, outcome: str) -> Draft:
    target = posterior.target
    left = counted(target.size - posterior.size(site), "parameter")
    message = (
        f'The {posterior.size(site):,} normal values of "{site}", {target.location(site)}, reach '
        f'the data only through the mean of the normal "{outcome}". The data pin them down more or '
        "less as the other parameters move, so no one step size suits them."
    )
    edit = (
        'Integrate them out, which leaves {left} with the same posterior: give "{outcome}" '
        "{marginal}, where m and C are the mean and covariance that they give its mean, and noise "
        "is its scale. For a time series, a Kalman filter computes that density."
    )
    facts = {"left": left, "outcome": outcome}
    return Draft(Kind.LATENT_NORMAL, message, (site, outcome), edit=edit, facts=facts)
