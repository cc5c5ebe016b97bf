"""Samples and judges every published model and every case, untuned and tuned, with three keys.

Runs are kept on disk, and one that is there is judged again without being sampled again. Delete
the tuned ones after a change to tuning.
"""

import argparse
import json
import pickle
import time
from pathlib import Path

import arviz as az
import cloudpickle
import jax
import numpy as np
import xarray as xr
from numpyro.infer import NUTS

import leapwatch as lw
from benchmarks import published
from benchmarks.harness import heading, markdown

SIZES = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
VERDICTS = {True: "trusted", False: "not trusted", None: "unknown"}
COLUMNS = (
    "Model",
    "Run",
    "Verdict",
    "Findings",
    "ESS",
    "Divergences",
    "Gradients",
    "Seconds",
    "Error",
)
# With an ESS of 400, a mean's Monte Carlo error is 0.05 sds. This is four of those.
MOST_ERROR, ENOUGH_ESS = 0.2, 400


def sample(name, way, files):
    """Fill each file with the run of its key. The keys share one compiled loop."""
    model, args = published.load(name)
    mcmc = lw.MCMC(NUTS(model), tune=way == "tuned", progress_bar=False, **SIZES)
    for key, file in files.items():
        mcmc.run(jax.random.key(key), *args)
        partial = file.with_suffix(".partial")
        partial.write_bytes(cloudpickle.dumps(mcmc))
        partial.replace(file)


def least_ess(mcmc):
    """The least bulk ESS of a parameter, by ArviZ and so apart from the diagnosis."""
    draws = mcmc.get_samples(group_by_chain=True)
    columns = [np.reshape(draws[site], (*draws[site].shape[:2], -1)) for site in mcmc.last_state.z]
    values = np.concatenate(columns, axis=-1)
    moving = values[..., np.ptp(values, axis=(0, 1)) > 0]
    if not moving.size:
        return 0.0
    return float(az.ess(xr.Dataset({"x": (("chain", "draw", "column"), moving)}))["x"].min())


def judge(name, file):
    mcmc = pickle.loads(file.read_bytes())
    began = time.process_time()
    report = lw.diagnose(mcmc, progress_bar=False)
    return {
        "seconds to diagnose": time.process_time() - began,
        "trustworthy": report.trustworthy,
        "findings": [str(finding.kind) for finding in report.findings],
        "report": str(report),
        "ess": least_ess(mcmc),
        "divergences": int(mcmc.get_extra_fields()["diverging"].sum()),
        "gradients": mcmc.timing.gradient.count,
        "warmup": mcmc.timing.warmup_seconds,
        "sampling": mcmc.timing.sampling_seconds,
        "error": published.worst_error(name, mcmc.get_samples()),
    }


def judged(name, way, options):
    """Each key's figures."""
    files = {key: options.folder / f"{name}.{way}.{key}.pkl" for key in options.keys}
    if missing := {key: file for key, file in files.items() if not file.exists()}:
        sample(name, way, missing)
    for key, file in {} if options.sample_only else files.items():
        if not options.as_judged:
            file.with_suffix(".json").write_text(json.dumps(judge(name, file)))
        yield key, json.loads(file.with_suffix(".json").read_text())


def to_enough_ess(row):
    """Seconds of warmup, and of as much sampling as that ESS takes at the run's own rate."""
    return row["warmup"] + row["sampling"] * ENOUGH_ESS / max(row["ess"], 1)


def show(name, way, key, row):
    markdown(
        name,
        f"{way}, key {key}",
        VERDICTS[row["trustworthy"]],
        ", ".join(row["findings"]),
        f"{row['ess']:,.0f}",
        f"{row['divergences']:,}",
        f"{row['gradients']:,}",
        f"{to_enough_ess(row):.2f}",
        "" if row["error"] is None else f"{row['error']:.2f}",
    )


def sum_up(rows):
    """Count the verdicts that a reference contradicts."""
    known = [row for row in rows if row["error"] is not None]
    wrong = [row for row in known if row["error"] > MOST_ERROR]
    sound = [
        row
        for row in known
        if row["error"] <= MOST_ERROR and row["ess"] > ENOUGH_ESS and not row["divergences"]
    ]
    for label, some in {
        "runs": rows,
        f"runs that match their reference, with an ESS over {ENOUGH_ESS} and no divergences": sound,
        "runs that miss their reference": wrong,
    }.items():
        print(
            f"\nOf {len(some)} {label}, {sum(r['trustworthy'] is True for r in some)} are trusted."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models or cases; all by default")
    parser.add_argument("--folder", type=Path, default=Path(".corpus_cache"))
    parser.add_argument("--keys", type=int, nargs="+", default=[0, 1, 2])
    ways = ["untuned", "tuned"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--sample-only", action="store_true", help="fill the folder, judge nothing")
    parser.add_argument("--as-judged", action="store_true", help="print the stored verdicts")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    title = f"The seconds are to an ESS of {ENOUGH_ESS}."
    heading(f"{title} The error is the worst of any mean, in the reference's sds.", *COLUMNS)
    rows, corpus = [], published.corpus_names()
    for name in options.names or [*published.case_names(), *corpus]:
        # The published models are PyMC's, and so in float64. The cases are in float32.
        jax.config.update("jax_enable_x64", name in corpus)
        for way in options.ways:
            for key, row in judged(name, way, options):
                show(name, way, key, row)
                rows.append(row)
        jax.clear_caches()
    sum_up(rows)


if __name__ == "__main__":
    main()
