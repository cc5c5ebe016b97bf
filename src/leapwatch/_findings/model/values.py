"""`bad-data`, `bad-init` and `nonfinite-value`: points at which the model has no density."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import Outcome, outcome_of
from leapwatch._inspection.values import undefined_at
from leapwatch._report.report import Kind


def detect_bad_data(evidence: Evidence) -> Outcome:
    findings = evidence.exploration.failed_starts.findings
    return outcome_of(*(finding for finding in findings if finding.kind == Kind.BAD_DATA))


def detect_failed_start(evidence: Evidence) -> Outcome:
    findings = evidence.exploration.failed_starts.findings
    return outcome_of(*(finding for finding in findings if finding.kind != Kind.BAD_DATA))


def detect_at_given_points(evidence: Evidence) -> Outcome:
    return outcome_of(undefined_at(evidence.model.target, evidence.model.given))
