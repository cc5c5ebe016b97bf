"""Runs the detectors, and turns their outcomes into ordered findings and a verdict.

It knows no particular detector: all that it needs is in the rows of the table.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from leapwatch._findings.detector import Detector, Effect
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import Failed, Lacking, NotRun, Outcome
from leapwatch._findings.table import TABLE
from leapwatch._findings.verdict import Verdict
from leapwatch._report.phrasebook import Draft, Phrasebook
from leapwatch._report.report import Finding

Outcomes = dict[Detector, Outcome]


class Shown(NamedTuple):
    row: Detector
    finding: Finding


@dataclass(frozen=True)
class Diagnosis:
    """What the detectors found.

    Attributes:
        shown: In order, and without those that another explains.
        lacking: What the source does not hold, and so was not looked at.
    """

    shown: tuple[Shown, ...]
    verdict: Verdict
    lacking: tuple[str, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(each.finding for each in self.shown)


def examine(evidence: Evidence) -> Diagnosis:
    return resolve(detect(evidence), evidence.words)


def detect(evidence: Evidence) -> Outcomes:
    """The outcome of each detector of this stage, but for those whose answer could not matter."""
    outcomes: Outcomes = {}
    for row in TABLE:
        if evidence.stage in row.stages and _could_matter(row, _failures(outcomes)):
            outcome = evidence.lacks(row.needs) or row.detect(evidence)
            if isinstance(outcome, Failed):
                outcome.findings = tuple(map(evidence.qualify, outcome.findings))
            outcomes[row] = outcome
    return outcomes


def with_latest(outcomes: Outcomes, latest: Evidence) -> Outcomes:
    """A young run's few draws say less than its latest iterations do."""
    return outcomes | _failures(detect(latest))


def resolve(outcomes: Outcomes, words: Phrasebook) -> Diagnosis:
    failures = _failures(outcomes)
    visible: dict[Detector, Failed] = {}
    for row, failure in failures.items():
        if not _is_explained(row, failure, visible):
            visible[row] = failure
    shown = [
        Shown(row, words.word(_deferring(finding, _cause_of(row, visible))))
        for row in _in_order(visible)
        for finding in visible[row].findings
    ]
    lacking = _distinct(each.why for each in outcomes.values() if isinstance(each, Lacking))
    return Diagnosis(tuple(shown), _verdict(outcomes), lacking)


def _failures(outcomes: Outcomes) -> dict[Detector, Failed]:
    """In the table's order."""
    ordered = sorted(outcomes.items(), key=lambda item: TABLE.index(item[0]))
    return {row: outcome for row, outcome in ordered if isinstance(outcome, Failed)}


def _could_matter(row: Detector, failures: Mapping[Detector, Failed]) -> bool:
    """A detector that is explained still runs while it could change the verdict."""
    if not any(row.name in other.explains for other in failures):
        return True
    return row.decides and not any(other.effect is Effect.BIASED for other in failures)


def _is_explained(row: Detector, failure: Failed, earlier: Mapping[Detector, Failed]) -> bool:
    leading = {site for finding in failure.findings for site in finding.sites[:1]}
    return any(
        row.name in other.explains
        or (row.name in other.explains_locally and bool(leading & theirs.sites))
        for other, theirs in earlier.items()
    )


def _cause_of(row: Detector, visible: Mapping[Detector, Failed]) -> Finding | None:
    for other, failure in visible.items():
        if row.name in other.causes and failure.is_cause and failure.findings:
            return failure.findings[0]
    return None


def _deferring(finding: Finding, cause: Finding | None) -> Finding:
    """A symptom's own cure would be wasted while its cause stands."""
    if cause is None or not isinstance(finding, Draft):
        return finding
    advice = f"Cure the {cause.kind} finding first."
    return replace(finding, fix={}, advice=advice, otherwise="", edit="")


def _in_order(visible: Mapping[Detector, Failed]) -> list[Detector]:
    """As in the table, but with promised gains largest first, and a cause before its symptom."""
    gaining = [row for row, failure in visible.items() if _gain(failure.findings)]
    by_gain = iter(sorted(gaining, key=lambda row: -_gain(visible[row].findings)))
    rows = [next(by_gain) if row in gaining else row for row in visible]
    ordered: list[Detector] = []
    for row in rows:
        ordered += [cause for cause in rows if row.name in cause.causes and visible[cause].is_cause]
        ordered.append(row)
    return list(dict.fromkeys(ordered))


def _gain(findings: Sequence[Finding]) -> float:
    return max((each.gain or 0 for each in findings if isinstance(each, Draft)), default=0)


def _verdict(outcomes: Outcomes) -> Verdict:
    def reasons(effect: Effect) -> tuple[str, ...]:
        failures = _failures(outcomes).items()
        return _distinct(own.reason or row.reason for row, own in failures if row.effect is effect)

    unknown = _distinct(
        outcome.why
        for row, outcome in outcomes.items()
        if row.decides and isinstance(outcome, NotRun) and not isinstance(outcome, Lacking)
    )
    return Verdict(reasons(Effect.BIASED), reasons(Effect.TOO_FEW_DRAWS), unknown)


def _distinct(clauses: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(clauses))
