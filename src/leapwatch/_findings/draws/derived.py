"""Quantities that are computed from the parameters. They never decide the verdict."""

from collections.abc import Iterator

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.blocks import draw_blocks
from leapwatch._geometry.run import Run
from leapwatch._model.layout import Layout
from leapwatch._report.phrases import percent, quoted
from leapwatch._report.report import Finding, Kind


def detect(evidence: Evidence) -> Outcome:
    run = evidence.run
    if not (found := dict(_nonfinite_counts(run))):
        return PASSED
    first, *others = found
    counts = found[first]
    layout: Layout = type(run.layout)({first: counts.shape[1:]})
    by_element = counts.sum(0).ravel()
    column = int(np.argmax(by_element))
    lead = "If it is derived from the parameters, the" if first in run.unexplained else "The"
    message = (
        f"{layout.label(column)} is NaN or infinite in {percent(by_element[column] / run.total)} "
        f"of the draws{f', and {quoted(others)} in some too' if others else ''}. {lead} sampler "
        "does not use it, so the other sites are unharmed. Look in the line that computes it for "
        "an overflow, a division by zero, or a log or root of a negative number."
    )
    chains = run.numbers(counts.reshape(len(counts), -1).any(1))
    index = layout.locate(column)[1]
    return Failed(Finding(Kind.NONFINITE_VALUE, message, tuple(found), index, chains))


def _nonfinite_counts(run: Run) -> Iterator[tuple[str, np.ndarray]]:
    """For each site that has any, how many by chain and element."""
    for site, draws in run.draws.items():
        if site not in run.layout.shapes and run.length:
            counts = np.sum([(~np.isfinite(part)).sum(1) for part in draw_blocks(draws)], axis=0)
            if counts.any():
                yield site, counts
