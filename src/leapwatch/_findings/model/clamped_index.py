"""`bad-data`: an index that is out of range, so that JAX reads another element."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._report.report import Finding, Kind


def detect(evidence: Evidence) -> Outcome:
    if not evidence.model.clamped:
        return PASSED
    place, shape = evidence.model.clamped[0]
    message = (
        f"An index at {place} is out of bounds for shape {shape}. JAX reads the nearest element "
        "instead, so the posterior is wrong. Indices count from 0. If you mean the nearest, write "
        '.at[index].get(mode="clip").'
    )
    return Failed(Finding(Kind.BAD_DATA, message))
