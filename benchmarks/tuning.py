"""``tune=True`` against NumPyro and nutpie, everything counted. It needs nutpie and statsmodels.

    python -m benchmarks.tuning [gradients] [seconds] [easy] [correct] [--models ...] [--keep FILE]

All is in float64, with four chains. Counts of gradients depend only on the seed, so ``--keep``
saves those of the other two samplers, which take most of the time, for the next run.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean, median

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.stats import norm

import leapwatch as lw
from benchmarks import naive, naive_later, posteriors, tuning_peers
from benchmarks.harness import Table, heading, markdown
from benchmarks.tuning_peers import CHAINS, DRAWS, ESS, WARMUP

SEEDS = (0, 1, 2)
# A peer begins no other chain after so many gradients, and no other seed after so many seconds.
MOST, PATIENCE = 20_000, 60
# A timed run is given up after so many seconds, and so many more for its imports.
LONGEST, IMPORTS = 300, 10
SIZES = {"num_warmup": WARMUP, "num_chains": CHAINS, "progress_bar": False}


def easy_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 10))
    y = (rng.logistic(size=2000) < x @ rng.normal(size=10) / 3).astype(int)
    logits = x @ numpyro.sample("slopes", dist.Normal().expand([10]))
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def load(name):
    if name == "easy":
        return easy_model, ()
    return (naive if name in naive.NAMES else naive_later).load(name)[:2]


def our_runs(model, args):
    mcmc = lw.MCMC(NUTS(model), num_samples=DRAWS, tune=True, **SIZES)
    for seed in SEEDS:
        mcmc.run(jax.random.key(seed), *args)
        record = mcmc._run.record()
        rows, warm = record.block(), record.warmup.block()["stats"]["n_gradients"].sum()
        x = np.concatenate([x.reshape(CHAINS, DRAWS, -1) for x in rows["positions"].values()], 2)
        totals = (rows["stats"][name].sum() for name in ("n_gradients", "n_divergences"))
        yield tuning_peers.figures(x, warm + record.attrs["tuning_gradients"], *totals)


def while_patient(runs):
    began = time.perf_counter()
    for run in runs:
        yield run
        if time.perf_counter() - began > PATIENCE:
            return


def peers(name, keep):
    kept = json.loads(keep.read_text()) if keep and keep.exists() else {}
    if name not in kept:
        runs = tuning_peers.numpyro_runs, tuning_peers.nutpie_runs
        kept[name] = [list(while_patient(each(*load(name), SEEDS, MOST))) for each in runs]
        if keep:
            keep.write_text(json.dumps(kept))
    return kept[name]


def middle(runs):
    return sorted(runs, key=lambda run: run["needed"])[(len(runs) - 1) // 2]


def cell(runs):
    """A star marks a figure from fewer seeds."""
    run, star = middle(runs), "*" * (len(runs) < len(SEEDS))
    if run.get("is_bound"):
        return f"> {run['needed'] / 1000:,.1f}{star}"
    return f"{run['needed'] / 1000:,.1f}{star} ({median(r.get('divergences', 0) for r in runs):g})"


def gradients(options):
    gains = {}
    for title, names in (("developed on", naive.NAMES), ("added later", naive_later.NAMES)):
        heading(
            f"Thousands of gradients to an ESS of {ESS} (divergences): {title}",
            "Model",
            "NumPyro",
            "nutpie",
            "Ours",
            "NumPyro ÷ ours",
            "nutpie ÷ ours",
        )
        for name in filter((options.models or names).__contains__, names):
            runs = [*peers(name, options.keep), list(our_runs(*load(name)))]
            *theirs, ours = (middle(each)["needed"] for each in runs)
            gains.setdefault(title, []).append([each / ours for each in theirs])
            markdown(name, *map(cell, runs), *(f"{gain:,.1f}" for gain in gains[title][-1]))
    for title, rows in gains.items():
        over_numpyro, over_nutpie = zip(*rows, strict=True)
        yield f"{title}: NumPyro ÷ ours, geometric mean", geometric_mean(over_numpyro), 25
        yield f"{title}: nutpie ÷ ours, geometric mean", geometric_mean(over_nutpie), 5
        yield f"{title}: nutpie ÷ ours, least", min(over_nutpie), 1


def sample_once(tool, name, draws, adaptation):
    """In a process of its own. Imports and reading the data are not timed."""
    numpyro.set_host_device_count(CHAINS if tool == "numpyro" else 1)
    if tool == "nutpie":
        import nutpie
    (model, args), began = load(name), time.perf_counter()
    if tool == "nutpie":
        options = {"draws": int(draws), "adaptation": adaptation, "progress_bar": False}
        nutpie.sample(tuning_peers.for_nutpie(model, args), chains=CHAINS, seed=0, **options)
    else:
        cls, extra = (MCMC, {}) if tool == "numpyro" else (lw.MCMC, {"tune": tool == "tuned"})
        mcmc = cls(NUTS(model), num_samples=int(draws), **SIZES, **extra)
        mcmc.run(jax.random.key(0), *args)
        jax.block_until_ready(mcmc.get_samples())
    print(time.perf_counter() - began)


def wall_time(tool, name, run):
    """With as many draws as that tool was seen to need."""
    draws = math.ceil(DRAWS * ESS / run["ess"] * run["chains"] / CHAINS) if run else 1000
    command, best = [sys.executable, "-m", "benchmarks.tuning", "--once", tool, name], None
    # The adaptation that takes fewer gradients can take longer, so nutpie is given both.
    for adaptation in ("diag", "low_rank") if tool == "nutpie" else ("",):
        with contextlib.suppress(subprocess.TimeoutExpired):
            words = [*command, str(draws), adaptation]
            taken = float(subprocess.check_output(words, timeout=(best or LONGEST) + IMPORTS))
            best = min(best or math.inf, taken)
    return best or LONGEST


def seconds(options):
    heading(f"Seconds to an ESS of {ESS}, in a fresh process", "Model", "NumPyro", "nutpie", "Ours")
    rows = []
    for name in options.models or ("glmm", "diamonds", "election88", "mcycle_splines"):
        runs = map(middle, [*peers(name, options.keep), list(our_runs(*load(name)))])
        times = [
            wall_time(tool, name, run)
            for tool, run in zip(("numpyro", "nutpie", "tuned"), runs, strict=True)
        ]
        markdown(name, *(f"{'> ' * (each == LONGEST)}{each:.1f}" for each in times))
        rows += [times] * (times[0] >= 60)
    for i, (tool, target) in enumerate((("NumPyro", 10), ("nutpie", 2)) if rows else ()):
        yield (
            f"wall time, {tool} ÷ ours, where NumPyro takes a minute",
            geometric_mean(row[i] / row[2] for row in rows),
            target,
        )


def easy(options):
    untuned, ours = tuning_peers.numpyro_runs(easy_model, (), SEEDS, MOST), our_runs(easy_model, ())
    yield (
        "an easy model: gradients, tuned ÷ untuned",
        middle(list(ours))["needed"] / middle(list(untuned))["needed"],
        None,
        1,
    )
    ratios = [wall_time("tuned", "easy", {}) / wall_time("untuned", "easy", {}) for _ in range(3)]
    yield "an easy model: wall time, tuned ÷ untuned", median(ratios), None, 1.3


def _error(found, expected, errors):
    return abs(found - expected) / math.hypot(*errors)


def correct(options):
    """The references hold no quantiles, so those are compared with a long untuned run's."""
    heading(
        "Worst errors of tuned runs, in Monte Carlo errors",
        "Posterior",
        "Mean",
        "Sd",
        "5% and 95% quantiles",
        "Trusted: tuned; untuned",
    )
    worst = []
    for name in posteriors.NAMES:
        posterior, runs = posteriors.load(name), []
        for tune in (True, False):
            # As written, diamonds takes minutes.
            kernel = NUTS(posterior.model, **posterior.kernel_kwargs, dense_mass=name == "diamonds")
            runs.append(lw.MCMC(kernel, num_samples=1000, tune=tune, **SIZES))
            runs[-1].run(jax.random.key(0), *posterior.args)
        errors = []
        for label, moments in posterior.reference.items():
            site, _, index = label.rstrip("]").partition("[")
            ours, plain = (
                np.asarray(m.get_samples(True)[site])[(..., int(index) - 1) if index else ...]
                for m in runs
            )
            mean = _error(ours.mean(), moments["mean"], (az.mcse(ours), moments["mcse_mean"]))
            # The reference has 10,000 draws, and an sd's error grows with the tails as ours does.
            own = az.mcse(ours, method="sd")
            sd = _error(
                ours.std(), moments["sd"], (own, own * moments["mcse_mean"] / az.mcse(ours))
            )
            tails = (
                _error(
                    *(np.quantile(x, p) for x in (ours, plain)),
                    [az.mcse(x, method="quantile", prob=p) for x in (ours, plain)],
                )
                for p in (0.05, 0.95)
            )
            errors.append((mean, sd, max(tails)))
        worst.append(np.max(errors))
        trusted = (str(lw.diagnose(lw.to_arviz(m), progress_bar=False).trustworthy) for m in runs)
        markdown(name, *(f"{each:.1f}" for each in np.max(errors, axis=0)), "; ".join(trusted))
    yield "the worst error against the references, in Monte Carlo errors", max(worst), None, 4

    def neal():
        numpyro.sample(
            "x", dist.Normal(0, jnp.exp(numpyro.sample("y", dist.Normal(0, 3)) / 2)).expand([9])
        )

    (mcmc := lw.MCMC(NUTS(neal), num_samples=5000, tune=True, **SIZES)).run(jax.random.key(0))
    y = np.asarray(mcmc.get_samples(True)["y"])
    errors = (
        _error(np.quantile(y, p), 3 * norm.ppf(p), [az.mcse(y, method="quantile", prob=p)])
        for p in (0.001, 0.01, 0.99, 0.999)
    )
    yield (
        "Neal's funnel: the worst of four tail quantiles, in Monte Carlo errors",
        max(errors),
        None,
        4,
    )


if __name__ == "__main__":
    numpyro.enable_x64()
    if sys.argv[1:2] == ["--once"]:
        sys.exit(sample_once(*sys.argv[2:]))
    parts = {part.__name__: part for part in (gradients, seconds, easy, correct)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    rows = [row for name in options.parts or parts for row in parts[name](options)]
    print()
    table = Table()
    for row in rows:
        table.row(*row)
    sys.exit(table.missed)
