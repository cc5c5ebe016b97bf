"""`check` and `diagnose` on models that they were not tuned on: `python -m benchmarks.reported`.

The parts are `faulty` and `sound`. Each model is run once, and each ready cure is tried.
"""

import sys

import leapwatch as lw
from benchmarks.diagnosis_advice import is_harmful, outcomes
from benchmarks.harness import Table
from tests.models.reported import FAULTY, SOUND


def faulty(table):
    right = harmful = 0
    for name, case in FAULTY.items():
        try:
            report = case.diagnose(case.run())
        except (RuntimeError, ValueError):
            report = lw.check(case.model)  # It cannot start.
        tried = [outcome[1:4] for outcome in outcomes(case, report)]
        right += case.is_answered_by(report)
        harmful += any(is_harmful(*each) for each in tried)
        found = [(str(f.kind), *f.sites[:1]) for f in report.findings]
        print(name, case.is_answered_by(report), found, tried, file=sys.stderr)
    table.row(f"Right top finding and site, of {len(FAULTY)}", right, low=16)
    table.row("Models with harmful advice", harmful, high=1)


def sound(table):
    alarms = 0
    for name, case in SOUND.items():
        found = [*lw.check(case.model).findings, *case.diagnose(case.run()).findings]
        alarms += bool(found)
        print(name, *found, file=sys.stderr)
    table.row(f"Sound models with a finding, of {len(SOUND)}", alarms, high=1)


if __name__ == "__main__":
    table = Table()
    for part in (faulty, sound):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(table)
    sys.exit(table.missed)
