"""`bias`: draws that do not fit their gradients, as they must if they are from the posterior."""

import numpy as np
from scipy.special import ndtri, stdtr

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.identities import identities
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Kind

_FALSE_ALARMS = 0.001
# Both terms are skewed, so their errors are not quite normal; a miss must also be large enough.
_LEAST_MISS = 0.1
_CHECKED = (
    "The gradient passed its check, so either the chains miss part of the posterior, or the "
    "density has a jump or an edge: smooth it, or declare it as a constraint."
)
_UNCHECKED = (
    "Either the chains miss part of the posterior, the density has a jump, or the gradient is "
    "wrong. Rule out the last with {check}."
)


def detect(evidence: Evidence) -> Outcome:
    run = evidence.settled
    size = run.g.shape[2]
    found = identities(run, _LEAST_MISS, -ndtri(_FALSE_ALARMS / (4 * size)) / 2)
    scores = np.abs(found.miss / found.error)
    # Draws that chance to be narrow also understate their own error, by the same factor.
    scores[1] *= np.clip(1 - found.miss[1], 0.5, 1)
    # The error is itself an estimate, from fewer draws than the ESS where tails are heavy.
    chance = 2 * stdtr(np.maximum(found.ess / 10, 1), -scores)
    failed = chance < _FALSE_ALARMS / (2 * size)
    if evidence.has_model:
        # The identities hold only where the density is continuous.
        failed &= ~np.isin(run.layout.owners[:size], evidence.model.target.structure.stepped)
    if not failed.any():
        return PASSED
    row, column = map(int, np.unravel_index(np.argmax(np.where(failed, scores, 0)), failed.shape))
    name, expected = [("mean gradient", 0), ("mean of (x − mean) × gradient", -1)][row]
    site, index = run.layout.locate(column)
    others = int(failed.any(0).sum()) - 1
    message = (
        f"The {name} of {run.layout.label(column)} is {found.miss[row, column] + expected:.3g} ± "
        f"{found.error[row, column]:.2g}, and over the whole posterior it would be {expected}"
    )
    message += f" ({others} more fail too)." if others else "."
    sites = tuple(dict.fromkeys([site, *run.layout.owners[:size][failed.any(0)]]))
    advice = _CHECKED if evidence.has_model else _UNCHECKED
    return Failed(Draft(Kind.BIAS, message, sites, index, advice=advice))
