"""`improper`, as a guess: draws that have wandered off over a plateau."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.blocks import by_batch
from leapwatch._report.report import Finding, Kind

_HUGE, _MOSTLY = 1e6, 0.8


def detect(evidence: Evidence) -> Outcome:
    # The model itself has been asked whether the plateau has an end.
    if evidence.has_model:
        return PASSED
    run = evidence.run
    # A chain that runs off may end in NaN, which is then a symptom.
    reach = by_batch(lambda x: np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max((0, 1)), run.x)
    huge = np.flatnonzero(reach[: run.g.shape[2]] > _HUGE)
    flat = [int(c) for c in huge if np.mean(np.nan_to_num(run.g[..., c]) == 0) > _MOSTLY]
    if not flat:
        return PASSED
    site, index = run.layout.locate(flat[0])
    message = (
        f"{run.layout.label(flat[0])} has wandered out to {reach[flat[0]]:.2g}, and its "
        "gradient there is exactly zero. A guess from the draws alone: the posterior is improper. "
        "If that site's prior is flat, use a proper one."
    )
    return Failed(Finding(Kind.IMPROPER, message, (site,), index))
