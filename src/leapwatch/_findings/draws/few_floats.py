"""`precision`: draws that have only a few floats to move on."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    counted,
)
from leapwatch._report.report import Kind

_FLOATS_PER_SCALE = 4
# The change in log-density from one float to the next at which the grid hinders the sampler.
_COARSE_STEP = 0.1


def detect(evidence: Evidence) -> Outcome:
    run, stuck = evidence.run, evidence.stuck
    spacing = run.epsilon * 2.0 ** np.floor(np.log2(np.abs(run.of_x.means)))
    if figures := run.settings.get("sig_figs"):
        written = 10.0 ** (np.floor(np.log10(np.abs(run.of_x.means))) + 1 - figures)
        spacing = np.maximum(spacing, written)
    floats = np.sqrt(run.of_x.variances) / spacing
    few = (floats < _FLOATS_PER_SCALE) & run.watched & ~run.discrete
    # Only a gradient tells that a site which never moves was being pushed.
    blamed = few & ~stuck[:, None] & (floats > 0)
    size = run.g.shape[2]
    steps = np.sqrt(run.of_g.variances + run.of_g.means**2) * spacing[:, :size]
    # A stuck chain visits few floats in any case. They are to blame if they are coarse for all.
    coarse = stuck.all() & (steps > _COARSE_STEP).all(0)
    blamed[:, :size] = few[:, :size] & (~stuck[:, None] | coarse)
    if not blamed.any():
        return PASSED
    return Failed(_word(run, blamed, spacing))


def _word(run: Run, blamed: np.ndarray, spacing: np.ndarray) -> Draft:
    column = int(np.argmax(np.where(blamed, spacing, 0).max(0)))
    chain = int(np.argmax(blamed[:, column]))
    site, index = run.layout.locate(column)
    distinct = len(np.unique(run.x[..., column][chain]))
    is_double = run.epsilon[column] <= np.finfo(float).eps
    message = (
        f"{run.layout.label(column)} takes {counted(distinct, 'distinct value')} in "
        f"{run.length} draws of chain {run.chains[chain]}: near "
        f"{run.of_x.means[chain, column]:.6g}"
    )
    advice = (
        f"floats are {spacing[chain, column]:.3g} apart, too coarse for the sampler's steps. "
        "Sample an offset from a fixed reference" + ("." if is_double else ", or {float64} first.")
    )
    if run.is_rounded:
        advice = "the files keep only {figures} figures. The sampler had more: use sig_figs=18."
    sites = tuple(dict.fromkeys([site, *run.layout.owners[blamed.any(0)]]))
    chains, facts = run.numbers(blamed.any(1)), {"figures": run.settings.get("sig_figs")}
    return Draft(Kind.PRECISION, message, sites, index, chains, advice=advice, facts=facts)
