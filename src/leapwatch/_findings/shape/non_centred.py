"""`funnel`: standard noise times a scale, where the data pin that product down."""

from dataclasses import replace

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._model.structure import Product
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Kind

# In units of its prior, the variance of a site's gradient is 1 plus the data's share of precision.
_STRONG = 4.0
_MOST_VARIANCE = 0.5
# How many times wider the scale must be than it would be with the rest fixed.
_TIED = 3.0


def detect(evidence: Evidence) -> Outcome:
    # Tuning has chosen each site's centring already.
    if evidence.run.is_tuned or not (evidence.is_strained or evidence.is_costly):
        return PASSED
    run, posterior = evidence.settled, evidence.posterior
    for product in posterior.scaled:
        span = run.layout.spans[product.site]
        is_strong = np.quantile(run.of_g.variance[span], 0.2) >= _STRONG
        is_narrow = np.median(run.of_x.variance[span]) < _MOST_VARIANCE
        if is_strong and is_narrow and posterior.inflation(product.by) >= _TIED:
            return Failed(_word(evidence, product))
    return PASSED


def _word(evidence: Evidence, product: Product) -> Draft:
    site, scale = product.site, product.by
    where = f" at {product.place}" if product.place else ""
    message = (
        f'"{site}" is non-centred: "{scale}" multiplies it{where}. But the data pin that product '
        f'down, so whenever the scale moves, all of "{site}" must move against it.'
    )
    found = Draft(Kind.FUNNEL, message, (site, scale), advice="{or_tune}")
    # Undoing a reparam leads back to its funnel. Any product but a plain one is no plain normal.
    if site.endswith("_decentered") or not evidence.posterior.is_only_scaled(site):
        return found
    if not evidence.words.is_editable:
        # Bambi gives this name to the noise of a group-specific term.
        if site.endswith("_offset"):
            return replace(found, advice="Centre it: use bmb.Model(..., noncentered=False).")
        return found
    if evidence.model.target.sites[site].family != "Normal":
        return found
    if site in evidence.model.target.structure.summed:
        return replace(found, advice="Centre it: {centring_walk}.")
    return replace(found, advice="Centre it: {centring}.")
