"""What a detector answers."""

from dataclasses import dataclass

from leapwatch._report.report import Finding


@dataclass(frozen=True)
class Passed:
    """It looked, and found nothing."""


@dataclass(frozen=True)
class NotRun:
    """It could not look. ``why`` is a clause for the report."""

    why: str


@dataclass(frozen=True)
class Lacking(NotRun):
    """The source does not hold what it needs, such as gradients or the model.

    The report says so. The verdict then rests on what the source does hold.
    """


class Failed:
    """It found something.

    Attributes:
        findings: What the report shows, if the verdict's reason does not say it all.
        reason: For the verdict, where the table's own reason is too general.
        is_cause: Whether it is grave enough to account for the symptoms that its row lists.
    """

    def __init__(self, *findings: Finding, reason: str = "", is_cause: bool = True) -> None:
        self.findings, self.reason, self.is_cause = findings, reason, is_cause

    @property
    def sites(self) -> set[str]:
        return {site for finding in self.findings for site in finding.sites}


Outcome = Passed | NotRun | Failed
PASSED = Passed()


def outcome_of(*findings: Finding | None) -> Outcome:
    """Failed if there is any finding."""
    found = [finding for finding in findings if finding]
    return Failed(*found) if found else PASSED
