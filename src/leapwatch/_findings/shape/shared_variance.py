"""`unidentified` variances: normal effects that add to the residual as its own noise does."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.target import Target
from leapwatch._model.program import compile_quickly
from leapwatch._model.sites import unwrapped
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import listed, quoted
from leapwatch._report.report import Finding, Kind
from leapwatch._types import Position

_MOST_ROWS, _MOST_EFFECTS, _MOST_SCALES = 120, 5000, 16
_STEP, _EXACT, _TAKES_PART = 0.05, 3e-3, 0.03


def detect(evidence: Evidence) -> Outcome:
    # A model may leave the split to its priors on purpose, so only trouble makes it a finding.
    if not (evidence.is_strained or evidence.is_costly):
        return PASSED
    posterior = evidence.posterior
    return outcome_of(_shared(posterior.target, posterior.draws[0], sorted(posterior.effects)))


def _shared(target: Target, position: Position, effects: Sequence[str]) -> Finding | None:
    """With the effects integrated out, can the scales move and leave the covariance alone?"""
    structure, layout, sites = target.structure, target.layout, target.sites
    outcome = next(
        (s for s in structure.observed if sites[s].family == "Normal" and structure.scales[s]), None
    )
    effects = [s for s in effects if sites[s].family in ("Normal", "MultivariateNormal")]
    scales = layout.columns([s for s in layout.shapes if sites[s].is_bounded])
    size = len(layout.columns(effects))
    if not outcome or len(structure.observed) > 1 or not 1 < len(scales) <= _MOST_SCALES:
        return None
    if not np.prod(sites[outcome].shape) <= size <= _MOST_EFFECTS:
        return None

    def covariance(flat: jax.Array) -> jax.Array:
        at = layout.split(flat)

        def mean(own: Position) -> jax.Array:
            fn = unwrapped(target.sample_sites({**at, **own})[outcome]["fn"])
            return jnp.broadcast_to(fn.loc, sites[outcome].shape).ravel()[:_MOST_ROWS]

        trace, loadings = target.sample_sites(at), jax.jacrev(mean)({s: at[s] for s in effects})
        noise = jnp.broadcast_to(unwrapped(trace[outcome]["fn"]).scale, sites[outcome].shape)
        total = jnp.diag(noise.ravel()[:_MOST_ROWS] ** 2)
        for site, loading in loadings.items():
            prior = unwrapped(trace[site]["fn"])
            if isinstance(prior, dist.MultivariateNormal):
                loading = jnp.sum(loading[..., None] * prior.scale_tril, axis=-2)
            else:
                loading = loading * prior.scale
            total += (flat_loading := loading.reshape(len(total), -1)) @ flat_loading.T
        return total.ravel()

    compiled = compile_quickly(covariance)
    # A scale near zero has no effect of any kind, which would pass for a symmetry.
    flat = layout.join(position)
    flat[scales] = np.sin(1.0 + np.arange(len(scales))) / 3
    steps = (_STEP * (np.arange(layout.size) == column).astype(flat.dtype) for column in scales)
    slopes = np.array(
        [np.asarray(compiled(flat + step), float) - compiled(flat - step) for step in steps]
    )
    norms = np.linalg.norm(slopes, axis=1)
    used = norms > _EXACT * norms.max()
    if not np.isfinite(norms).all() or used.sum() < 2:
        return None
    vectors, values, _ = np.linalg.svd(slopes[used] / norms[used, None], full_matrices=False)
    weights = dict(zip(scales[used].tolist(), vectors[:, -1], strict=True))
    noise = [
        c
        for c in weights
        if layout.owners[c] in structure.scales[outcome] and abs(weights[c]) > _TAKES_PART
    ]
    if values[-1] > _EXACT or not noise:
        return None
    against = [
        c
        for c, w in weights.items()
        if w * np.sign(weights[noise[0]]) < -_TAKES_PART and len(sites[layout.owners[c]].shape) < 2
    ]
    message = (
        f'There are as many normal effects in {quoted(effects)} as observations of "{outcome}". '
        "So the data tell only the sum of the variances of "
        f"{listed([layout.label(c) for c in (noise[0], *against)])}: as the first rises the rest "
        "fall, with no change in the fit."
    )
    named = tuple(dict.fromkeys([*layout.owners[[*against, noise[0]]], *effects]))
    advice = "Drop the effect that has no replicates, or fix {noise} at a known value."
    facts = {"noise": layout.label(noise[0])}
    return Draft(Kind.UNIDENTIFIED, message, named, advice=advice, facts=facts)
