"""`repeated-rows`: a likelihood that scores the same row many times."""

from collections.abc import Sequence

import numpy as np

from leapwatch._inspection.target import Target
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Finding, Kind

# With fewer rows the sampler's own work outweighs them, and a smaller saving is not worth an edit.
_FEWEST_ROWS, _LEAST_SAVING = 1000, 10


def repeated_rows(target: Target, positions: Sequence[np.ndarray]) -> Finding | None:
    """Rows are alike if they have the same observation, and the same term at each position."""
    states = [target.states(position.astype(target.dtype)) for position in positions]
    for name in target.structure.observed:
        terms = [np.asarray(each[name].log_prob) for each in states]
        if terms[0].size < _FEWEST_ROWS or np.shape(states[0][name].value) != terms[0].shape:
            continue
        rows = np.stack([np.ravel(each) for each in (states[0][name].value, *terms)], axis=1)
        distinct = len(np.unique(rows, axis=0))
        if distinct * _LEAST_SAVING <= len(rows):
            message = (
                f'Of the {len(rows):,} rows of "{name}", {target.location(name)}, only '
                f"{distinct:,} are distinct, and each gradient scores them all."
            )
            edit = (
                "Keep each distinct row once, as np.unique(rows, axis=0, return_counts=True) does, "
                "and weigh it by its count with {weights}. The posterior is the same."
            )
            return target.wording.word(Draft(Kind.REPEATED_ROWS, message, (name,), edit=edit))
    return None
