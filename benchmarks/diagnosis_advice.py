"""Whether the advice of `lw.diagnose` works: `python -m benchmarks.diagnosis_advice [model ...]`.

Each model is sampled, and every `fix` and `reparam` that it is offered is tried, with other seeds.
Where the top finding asks for a rewrite, the model's own cure is tried.
"""

import re
import statistics
import sys

import arviz as az
import numpy as np

import leapwatch as lw
from benchmarks import posteriors
from benchmarks.harness import Table
from tests.models.diagnose import FAULTY, HELD_OUT, Case

SEEDS = (1, 2, 3)
# Medians of three short runs of one sampler differ by about this factor.
CHANCE = 1.5


def from_posteriordb(name, kind, **sizes):
    posterior = posteriors.load(name)
    return Case(posterior.model, kind, args=posterior.args, **sizes)


def measure(case):
    """Over some seeds: the median least bulk ESS per gradient and divergences, and the last run."""
    rows = []
    for mcmc in case.runs(SEEDS):
        trace = lw.to_arviz(mcmc)
        draws = {k: v for k, v in mcmc.get_samples(True).items() if np.ptp(np.asarray(v)) > 0}
        with np.errstate(all="ignore"):
            ess = (
                min(float(x.min()) for x in az.ess(trace, var_names=list(draws)).values())
                if draws
                else 1
            )
        stats = trace.sample_stats
        rows.append((ess / float(stats["n_gradients"].sum()), int(stats["n_divergences"].sum())))
    return *map(statistics.median, zip(*rows, strict=True)), mcmc


def outcomes(case, report):
    """For each finding that can be followed: its gain, and the divergences before and after."""
    wanted = [
        f for i, f in enumerate(report.findings) if f.fix or f.reparam or (case.cure and not i)
    ]
    before, diverged, _ = measure(case) if wanted else (None,) * 3
    for finding in wanted:
        after, diverging, mcmc = measure(case.following(finding))
        yield finding, after / before, diverged, diverging, mcmc


def is_harmful(gain, diverged, diverging):
    """Slower draws are a fair price for fewer divergences, and for nothing else."""
    more = diverging > CHANCE * diverged + 3
    return more or (gain < 1 / CHANCE and not diverging < diverged / CHANCE)


def follow(table, name, case):
    for finding, gain, diverged, diverging, mcmc in outcomes(case, case.diagnose(case.run())):
        ready = finding.fix or finding.reparam
        label = f"{name}, `{finding.kind}`, {'as offered' if ready else 'rewritten'}"
        low = round(1 / CHANCE, 2) if ready else None
        table.row(f"{label}: gain in effective draws per gradient", gain, low=low)
        if diverged or diverging:
            most = CHANCE * diverged + 3 if ready else None
            table.row(f"{label}: divergences, from {diverged}", diverging, high=most)
        if promise := re.search(r"about ([\d,.]+)× fewer", finding.message):
            promised = float(promise[1].replace(",", ""))
            table.row(f"{label}: gain ÷ the promise", gain / promised, 0.33, 3)
        if name in posteriors.NAMES:
            error = posteriors.load(name).worst_error(mcmc.get_samples())
            table.row(f"{name}: worst error of a mean, in reference sd", error, high=0.25)


if __name__ == "__main__":
    cases = {**FAULTY, **HELD_OUT}
    if posteriors.DATABASE.exists():
        cases["kidiq"] = from_posteriordb("kidiq", "correlation", warmup=1000, draws=1000)
    table = Table()
    for name in sys.argv[1:] or cases:
        follow(table, name, cases[name])
    sys.exit(table.missed)
