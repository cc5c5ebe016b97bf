"""How often `lw.diagnose` is right: `python -m benchmarks.diagnosis [part or model ...]`.

The parts are `faults`, `held-out` and `healthy`; by default all of them run. A model's name, as in
tests/models/diagnose.py, runs that model alone.
"""

import sys

from benchmarks.harness import Table
from tests.models.diagnose import FAULTY, HEALTHY, HELD_OUT

SEEDS = range(10)
HEALTHY_SEEDS = range(9)


def count(name, case, seeds, is_right):
    right = 0
    for seed, mcmc in zip(seeds, case.runs(seeds), strict=True):
        report = case.diagnose(mcmc)
        if is_right(report):
            right += 1
        else:
            print(f"{name}, seed {seed}:\n{report}", file=sys.stderr)
    return right


def main(wanted):
    def chosen(part, cases):
        return {n: case for n, case in cases.items() if not wanted or {part, n} & set(wanted)}

    table = Table()
    for name, case in (chosen("faults", FAULTY) | chosen("held-out", HELD_OUT)).items():
        right = count(name, case, SEEDS, case.is_answered_by)
        table.row(f"{name}: `{case.kind}` on top, with its site, of {len(SEEDS)}", right, low=9)
    healthy, alarms = chosen("healthy", HEALTHY), 0
    for name, case in healthy.items():
        found = len(HEALTHY_SEEDS) - count(name, case, HEALTHY_SEEDS, lambda r: not r.findings)
        table.row(f"{name}: runs with a finding, of {len(HEALTHY_SEEDS)}", found)
        alarms += found
    if healthy == HEALTHY:
        runs = len(healthy) * len(HEALTHY_SEEDS)
        table.row(f"Share of {runs} healthy runs with a finding", alarms / runs, high=0.05)
    return table.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
