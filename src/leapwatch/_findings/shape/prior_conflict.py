"""`prior-conflict`: a prior that holds the posterior far from where the data would put it.

Raising a prior to a power shows how much the posterior rests on it: Kallioinen et al. (2023),
arXiv:2107.14054. The draws give that effect for a power near 1. A prior that matters is not yet in
conflict, so a small model is sampled again with the power near 0, to see if the data fit better.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Lacking, Outcome
from leapwatch._inspection.posterior import ModelAtDraws
from leapwatch._inspection.sites import term
from leapwatch._inspection.target import Target
from leapwatch._model.layout import spaced
from leapwatch._model.program import compile_quickly
from leapwatch._report.phrases import (
    rounded,
)
from leapwatch._report.report import Finding, Kind

# The shift of a posterior mean for each unit of the power's logarithm, in posterior sds. Under a
# normal prior, it is less than the number of prior sds by which that mean lies out.
_SURE_PULL = 4.0
# The sd of a log-prior over the draws. It is 0.7 where the data say nothing, and near 0 where they
# decide.
_SENSITIVE = 0.5
# What the trial's draws must gain in log-likelihood, and lose in log-prior: four standard errors.
_LEAST_CHANGE = 8.0
_POWER = 1e-4
# Among many elements some lie far out by chance, and with a parameter for each row or two, the
# likelihood can always be raised.
_MOST_COLUMNS, _ROWS_PER_COLUMN = 20, 2
_AGREEING_RHAT = 1.1
_SUSPECTS, _WALKERS, _SWEEPS = 3, 48, 200


class _Terms(NamedTuple):
    """By position. ``priors`` has each column's own log-prior, or 0 if it is not judged."""

    density: np.ndarray
    likelihood: np.ndarray
    priors: np.ndarray


Evaluate = Callable[[np.ndarray], _Terms]


def detect(evidence: Evidence) -> Outcome:
    posterior, target = evidence.posterior, evidence.model.target
    if not (sites := _with_own_priors(posterior)) or not target.structure.observed:
        return PASSED
    x, priors = posterior.x.astype(float), _log_priors(target, sites, posterior.x)
    agrees = evidence.mixing.rhat[posterior.columns] <= _AGREEING_RHAT
    priors -= priors.mean(0)
    pulls = np.nan_to_num(np.mean(priors * (x - x.mean(0)), axis=0) / x.std(0))
    pulls[~agrees] = 0
    if abs(pulls[column := int(np.argmax(np.abs(pulls)))]) >= _SURE_PULL:
        fact = f"The draws show that the prior shifts it by {rounded(abs(pulls[column]))} sds."
        return Failed(_word(target, column, -pulls[column], fact))
    if target.size > min(_MOST_COLUMNS, posterior.observations / _ROWS_PER_COLUMN):
        return PASSED
    sensitivity = np.nan_to_num(priors.std(0))
    if sensitivity.max() < _SENSITIVE:
        return PASSED
    evaluate = _compiled(target, sites)
    at_draws = evaluate(x)
    for column in np.argsort(-sensitivity)[:_SUSPECTS].tolist():
        if sensitivity[column] < _SENSITIVE:
            break
        try:
            moved = _sample_without_prior(evaluate, np.array(spaced(list(x), _WALKERS)), column)
        except jax.errors.JaxRuntimeError:
            return Lacking("a conflict of prior and data (the model fails outside its prior)")
        freed = evaluate(moved)
        gain = np.median(freed.likelihood) - np.median(at_draws.likelihood)
        loss = np.median(at_draws.priors[:, column]) - np.median(freed.priors[:, column])
        if min(gain, loss) >= _LEAST_CHANGE:
            fact = f"In a trial with it made flat, the log-likelihood was {rounded(gain)} higher."
            shift = np.median(moved[:, column]) - x[:, column].mean()
            return Failed(_word(target, column, shift, fact))
    return PASSED


def _with_own_priors(posterior: ModelAtDraws) -> list[str]:
    """The prior of a hierarchy's effects is no belief about any one of them."""
    target = posterior.target
    return [
        site
        for site in target.structure.latent
        if not (target.structure.inputs[site].every or target.sites[site].is_flat)
        and site not in posterior.effects
        and posterior.size(site) <= _MOST_COLUMNS
    ]


def _log_priors(target: Target, sites: list[str], x: np.ndarray) -> np.ndarray:
    """As in `_Terms`, but by a program that other detectors have already compiled."""
    priors = np.zeros(x.shape)
    for row, position in zip(priors, x.astype(target.dtype), strict=True):
        for site, own in target.terms_at(position, sites).items():
            if own.shape == target.layout.shapes[site]:
                row[target.layout.spans[site]] = own.ravel()
    return priors


def _compiled(target: Target, sites: list[str]) -> Evaluate:
    def terms(position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        trace, priors = target.sites_at(position), jnp.zeros_like(position)
        for site in sites:
            # A simplex, say, has one term for all its elements.
            if (own := term(trace[site])).shape == target.layout.shapes[site]:
                priors = priors.at[target.layout.spans[site]].set(own.ravel())
        observed = [jnp.sum(term(trace[name])) for name in target.structure.observed]
        return target.log_density(position)[0], jnp.sum(jnp.stack(observed)), priors

    compiled = compile_quickly(lambda batch: jax.lax.map(terms, batch))

    def evaluate(x: np.ndarray) -> _Terms:
        # Every batch has the size of half the walkers, so there is one program to compile.
        size = _WALKERS // 2
        padded = np.resize(x, (math.ceil(len(x) / size), size, target.size)).astype(target.dtype)
        parts = zip(*map(compiled, padded), strict=True)
        return _Terms(*(np.concatenate(each, dtype=float)[: len(x)] for each in parts))

    return evaluate


def _sample_without_prior(evaluate: Evaluate, walkers: np.ndarray, column: int) -> np.ndarray:
    """By the stretch move of Goodman and Weare (2010), which needs no step size and no warmup."""

    def log_density(x: np.ndarray) -> np.ndarray:
        terms = evaluate(x)
        freed = terms.density - (1 - _POWER) * terms.priors[:, column]
        return np.where(np.isfinite(freed), freed, -np.inf)

    rng, values = np.random.default_rng(0), log_density(walkers)
    halves = np.array_split(np.arange(len(walkers)), 2)
    for _ in range(_SWEEPS):
        for movers, others in (halves, halves[::-1]):
            partners = walkers[rng.choice(others, len(movers))]
            stretch = (1 + rng.uniform(size=len(movers))) ** 2 / 2
            proposed = partners + stretch[:, None] * (walkers[movers] - partners)
            new = log_density(proposed)
            log_ratio = (walkers.shape[1] - 1) * np.log(stretch) + new - values[movers]
            accepted = np.log(rng.uniform(size=len(movers))) < log_ratio
            walkers[movers[accepted]], values[movers[accepted]] = proposed[accepted], new[accepted]
    return walkers


def _word(target: Target, column: int, shift: float, fact: str) -> Finding:
    site, index = target.layout.locate(column)
    message = (
        f"The prior of {target.layout.label(column)}, {target.location(site)}, holds it "
        f"{'below' if shift > 0 else 'above'} where the data would put it. {fact} Check that prior "
        "against the units of the data and the order of its arguments, and widen or move it."
    )
    return Finding(Kind.PRIOR_CONFLICT, message, (site,), index)
