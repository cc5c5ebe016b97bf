"""NaN or infinity among the stored numbers, which no other statistic can use."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    which_chains,
)
from leapwatch._report.report import Kind


def detect(evidence: Evidence) -> Outcome:
    run = evidence.run
    if not run.length:
        return PASSED
    stored = [
        (Kind.NONFINITE_VALUE, "draws", run, run.of_x),
        (Kind.NONFINITE_GRADIENT, "gradients", run, run.of_g),
    ]
    if run.constrained:
        stored.append((Kind.NONFINITE_VALUE, "draws", run.constrained, run.constrained.of_x))
    for kind, noun, own, moments in stored:
        if (bad := ~np.isfinite(moments.means)).any():
            return _failure(own, kind, noun, bad)
    return PASSED


def _failure(run: Run, kind: Kind, noun: str, bad: np.ndarray) -> Failed:
    column = int(np.argmax(bad.any(0)))
    site, index = run.layout.locate(column)
    label, chains = run.layout.label(column), which_chains(run.numbers(bad[:, column]))
    message = f"The {noun} of {label} hold NaN or infinity in {chains}."
    advice = "Find the operation that gives it with {find_nan}."
    found = Draft(kind, message, (site,), index, run.numbers(bad.any(1)), advice=advice)
    subject = label if noun == "draws" else f"the gradient of {label}"
    return Failed(found, reason=f"{subject} holds NaN or infinity")
