"""Whether the advice of `lw.diagnose` works: `python -m benchmarks.diagnosis_advice [model ...]`.

Each model is sampled, the top finding's advice is taken, and it is sampled again with another seed.
"""

import sys

import arviz as az

import leapwatch as lw
from benchmarks import posteriors
from benchmarks.harness import Table
from tests.models.diagnose import FAULTY, HELD_OUT, Case


def from_posteriordb(name, kind, **sizes):
    posterior = posteriors.load(name)
    return Case(posterior.model, kind, args=posterior.args, **sizes)


def draws_per_gradient(mcmc, sites):
    """The least bulk ESS among the original model's sites, over the gradients after warmup."""
    trace = lw.to_arviz(mcmc)
    ess = az.ess(trace, var_names=sites)
    return min(float(ess[site].min()) for site in sites) / float(
        trace.sample_stats["n_gradients"].sum()
    )


def follow(table, name, case):
    # How often the finding is right is measured by diagnosis.py. Here we need a run that has it.
    for before in map(case.run, [0, 2]):
        if case.is_answered_by(report := case.diagnose(before)):
            break
        print(f"{name}, another finding on top:\n{report}", file=sys.stderr)
    else:
        return table.row(f"{name}: `{case.kind}` on top", 0, low=1)
    finding = report.findings[0]
    cured = case.following(finding)
    after = cured.run(1)
    left = cured.diagnose(after)
    print(f"{name}:\n{report}\nafter:\n{left}\n", file=sys.stderr)
    if case.kind in ("correlation", "funnel", "scale"):
        sites = list(before.get_samples())
        gain = draws_per_gradient(after, sites) / draws_per_gradient(before, sites)
        low = None if case.kind == "scale" else 5
        table.row(f"{name}: gain in effective draws per gradient", gain, low=low)
    same = sum(other.kind == finding.kind for other in left.findings)
    table.row(f"{name}: `{case.kind}` findings left, of {len(left.findings)} in all", same, 0, 0)
    if name in posteriors.NAMES:
        error = posteriors.load(name).worst_error(after.get_samples())
        table.row(f"{name}: worst error of a mean, in reference sd", error, high=0.25)


if __name__ == "__main__":
    cases = {
        **FAULTY,
        **HELD_OUT,
        "kidiq": from_posteriordb("kidiq", "correlation", warmup=1000, draws=1000),
        "diamonds": from_posteriordb("diamonds", "correlation", chains=2),
    }
    table = Table()
    for name in sys.argv[1:] or cases:
        follow(table, name, cases[name])
    sys.exit(table.missed)
