"""How often `compare` finds a difference between like runs: `python -m benchmarks.compare`.

Each pair is two runs of one healthy model that differ only in their key.
"""

import sys
from collections import Counter

import leapwatch as lw
from benchmarks.harness import Table
from tests.models.diagnose import HEALTHY

MODELS = ("linear", "counts", "simplex", "covariance", "non-centred schools", "ordered mixture")
PAIRS = 25


def comparisons(case):
    traces = map(lw.to_arviz, case.runs(range(2 * PAIRS)))
    for first, second in zip(traces, traces, strict=True):
        yield lw.compare({"a": first, "b": second}, progress_bar=False)


if __name__ == "__main__":
    counts = Counter()
    for name in MODELS:
        for table in comparisons(HEALTHY[name]):
            second = table.loc["b"]
            counts["said to differ"] += second["agrees"] is False
            counts["with one called quicker"] += (
                second["speedup_low"] > 1 or second["speedup_high"] < 1
            )
            counts["with one said to need fewer gradients"] += (
                "fewer gradients per" in table.summary[0]
            )
        print(name, dict(counts), file=sys.stderr)
    rows = Table()
    for outcome, count in counts.items():
        rows.row(f"Pairs {outcome}, of {PAIRS * len(MODELS)}", int(count))
