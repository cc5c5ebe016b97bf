"""How often the verdict trusts exact draws: `python -m benchmarks.calibration [parameters ...]`.

Each run has four chains of 500 draws of a standard normal, with their gradients. An autocorrelation
of 0.5 leaves an ESS of 667, where 400 are needed.
"""

import sys

import numpy as np

from benchmarks.harness import heading, markdown
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.resolver import examine
from leapwatch._geometry.columns import run_of
from leapwatch._record.record import Record
from tests.models.pairs import chains

# By the number of parameters.
RUNS = {10: 500, 100: 200, 1000: 50, 10_000: 10}
AUTOCORRELATIONS = (0.0, 0.3, 0.5)


def is_trusted(seed, size, autocorrelation):
    x = chains(seed, size, autocorrelation).astype(np.float32)
    stats = {"diverging": np.zeros(x.shape[:2], bool), "n_steps": np.full(x.shape[:2], 7)}
    groups = {"draws": {"x": x}, "positions": {"x": x}, "gradients": {"x": -x}, "stats": stats}
    run = run_of(Record(groups, [x.shape[1]] * len(x), {"sampler": "NUTS"}))
    return examine(Evidence(run)).verdict.trustworthy is True


if __name__ == "__main__":
    heading("Runs that are trusted, by autocorrelation.", "Parameters", *map(str, AUTOCORRELATIONS))
    for size in list(map(int, sys.argv[1:])) or RUNS:
        runs = RUNS[size]
        counts = [sum(is_trusted(i, size, each) for i in range(runs)) for each in AUTOCORRELATIONS]
        markdown(f"{size:,}", *(f"{count} of {runs}" for count in counts))
