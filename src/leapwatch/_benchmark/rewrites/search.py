"""Looks for each kind of slow code."""

from leapwatch._benchmark.rewrites.data_work import data_work
from leapwatch._benchmark.rewrites.explicit_inverse import explicit_inverse
from leapwatch._benchmark.rewrites.repeated_rows import repeated_rows
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._report.report import Finding


def slow_code(trial: Trial) -> list[Finding]:
    found = (search(trial) for search in (repeated_rows, data_work, explicit_inverse))
    return [trial.target.wording.word(draft) for draft in found if draft]
