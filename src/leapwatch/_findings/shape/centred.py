"""`funnel`: a site whose prior has a latent scale, and about which the data say little."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._findings.advice import funnel_fact
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._findings.shape.pymc_advice import non_centring
from leapwatch._geometry import health
from leapwatch._inspection.posterior import ModelAtDraws
from leapwatch._inspection.reparam import NonCentring, as_code
from leapwatch._model.program import compile_quickly
from leapwatch._model.translated import translation_of
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    quoted,
)
from leapwatch._report.report import Kind
from leapwatch._types import Position

_MOST_SITES = 6
# In units of its prior, the variance of a site's gradient is 1 plus the data's share of precision.
_WEAK, _WEAK_IN_A_FUNNEL = 3.0, 10.0
# The sd of a log scale below which no funnel opens.
_LEAST_SPREAD = 0.2
# An element stays partly centred only if that is this many times better for it.
_CLEARLY_BETTER = 2.0
_DEGREES = np.array([0, 0.25, 0.5, 0.75, 1])


class _Cure(NamedTuple):
    change: NonCentring
    centred: float | np.ndarray


def detect(evidence: Evidence) -> Outcome:
    # Tuning has chosen each site's centring already.
    if evidence.run.is_tuned or not evidence.is_strained:
        return PASSED
    return outcome_of(_with_a_cure(evidence) or _correlated(evidence))


def _driver(evidence: Evidence) -> str | None:
    return evidence.settled.layout.owners[evidence.funnel.driver] if evidence.funnel else None


def _troubled(evidence: Evidence) -> set[str]:
    """Low ESS shows where the trouble is. Divergences and deep trees may come from any site."""
    run = evidence.settled
    is_general = run.diverges_often or health.is_capped(run) or health.low_on_energy(run).any()
    if is_general or evidence.funnel:
        return set(run.layout.shapes)
    return set(run.layout.owners[evidence.slow_columns])


def _with_a_cure(evidence: Evidence) -> Draft | None:
    posterior, target, funnel = evidence.posterior, evidence.model.target, evidence.funnel
    driver, troubled, scales = _driver(evidence), _troubled(evidence), target.structure.scales
    sites = [s for s in target.layout.shapes if scales[s] & troubled]
    sites = [site for site in sites if not site.endswith("_decentered")]
    affected = funnel.affected if funnel else ()
    sites.sort(key=lambda s: (driver not in scales[s], s not in affected, -posterior.size(s)))
    tried = {site: _cure(posterior, site, driver in scales[site]) for site in sites[:_MOST_SITES]}
    if not (cures := {site: cure for site, cure in tried.items() if cure}):
        return None

    site = next(iter(cures))
    scale = min(scales[site], key=lambda s: (not posterior.could_be_a_scale(s), s != driver, s))
    fact = "The data say little about it, so it narrows with that scale into a funnel."
    if funnel and scale == driver:
        fact = funnel_fact(evidence.settled, funnel)
    how = as_code([cure.change.source(cure.centred) for cure in cures.values()])
    if translated := translation_of(target.fn):
        degrees = {name: cure.centred for name, cure in cures.items()}
        how = non_centring(translated.library, target.sites, degrees, how)
    message = (
        f'"{site}", {target.location(site)}, takes its scale from "{scale}". {fact} Non-centre '
        f"{quoted(list(cures))}: {how}"
    )
    config = {k: v for cure in cures.values() for k, v in cure.change.config(cure.centred).items()}
    return Draft(Kind.FUNNEL, message, tuple(dict.fromkeys([site, scale, *cures])), reparam=config)


def _cure(posterior: ModelAtDraws, site: str, in_funnel: bool) -> _Cure | None:
    """How far to non-centre a site, judged by what that would make of its stored gradients."""
    change = NonCentring.of(posterior.target, site, posterior.draws[0])
    if change is None:
        return None
    map_from = change.map_from

    @compile_quickly
    def carry_over(position: Position, gradient: jax.Array) -> tuple[jax.Array, ...]:
        to_old = map_from(position)
        loc, pull_back = jax.vjp(to_old, jnp.zeros_like(gradient))
        return loc, to_old(jnp.ones_like(gradient)) - loc, *pull_back(gradient)

    layout = posterior.target.layout
    span, shape = layout.spans[site], layout.shapes[site]
    x, g = (values[:, span].reshape(-1, *shape) for values in (posterior.x, posterior.g))
    found = list(map(carry_over, posterior.draws, g))
    loc, scale, standardised = (np.array(each, float) for each in zip(*found, strict=True))
    strength, spread = np.median(standardised.var(0)), np.median(np.log(np.abs(scale)).std(0))
    if not in_funnel and (strength > _WEAK or spread < _LEAST_SPREAD):
        return None
    if change.base is None:
        return _Cure(change, 0) if strength <= _WEAK_IN_A_FUNNEL else None

    def cost(degree: float) -> np.ndarray:
        """sd(x) × sd(g) at a degree of centring: Gorinova, Moore and Hoffman (2020), ICML."""
        shrunk = scale ** (degree - 1)
        return (degree * loc + (x - loc) * shrunk).std(0) * (g / shrunk).std(0)

    costs = np.array(list(map(cost, _DEGREES)))
    centred = np.where(costs[0] > _CLEARLY_BETTER * costs.min(0), _DEGREES[costs.argmin(0)], 0)
    return None if np.min(centred) == 1 else _Cure(change, centred if centred.any() else 0)


def _correlated(evidence: Evidence) -> Draft | None:
    """Effects that are multivariate normal, and that no one degree of centring suits."""
    target, run, driver = evidence.model.target, evidence.settled, _driver(evidence)
    for site in target.layout.shapes:
        scales = target.structure.scales[site]
        if target.sites[site].family != "MultivariateNormal" or not scales:
            continue
        if evidence.funnel and driver in scales:
            scale, fact = str(driver), funnel_fact(run, evidence.funnel)
        elif evidence.funnel is None and run.diverges_often:
            scale = min(scales, key=lambda s: (len(target.sites[s].shape), s))
            fact = "Transitions diverge, as they do in a funnel's neck."
        else:
            continue
        message = (
            f'"{site}", {target.location(site)}, takes its scale from "{scale}". {fact} The data '
            "pin some of its elements down and not others, so neither centring nor non-centring "
            "suits them all."
        )
        return Draft(Kind.FUNNEL, message, (site, scale), advice="{or_tune}")
    return None
