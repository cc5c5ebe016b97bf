"""What `lw.tune` gains on naive models, beside nutpie, and what it costs. It takes over an hour.

Each run has a process of its own. With --keep, runs that count gradients are saved there and not
repeated; runs that are timed always are.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import naive
from benchmarks.harness import Table, heading, markdown
from benchmarks.tuning_runs import CHAINS, HEALTHY

SEEDS = (0, 1, 2)
# As written, each run of these takes minutes.
SLOW = ("election88", "mcycle_splines", "diamonds")
ESS, MINUTE = 400, 60
# nutpie calls the density through Python, and is left out for a model on which it takes longer.
NUTPIE_SECONDS = 300
# posteriordb's references have 10,000 nearly independent draws.
REFERENCE_ERROR_OF_SD = 0.01


def fresh(*task, timed=False):
    task = list(map(str, task))
    saved = options.keep and not timed and options.keep / f"{'-'.join(task)}.json"
    if saved and saved.exists():
        return json.loads(saved.read_text())
    command = [sys.executable, "-m", "benchmarks.tuning_runs", *task]
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"} if timed else None
    limit = NUTPIE_SECONDS if task[0] == "nutpie_run" else None
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    if saved:
        saved.write_text(done.stdout.splitlines()[-1])
    return json.loads(done.stdout.splitlines()[-1])


def runs(function, name, *rest):
    is_slow = function == "nutpie_run" or (function == "as_written" and name in SLOW)
    seeds = SEEDS[: options.slow] if is_slow else SEEDS
    return [fresh(function, name, seed, *rest) for seed in seeds]


def per_thousand(found):
    return median(1000 * run["ess"] / run["gradients"] for run in found)


def default_run(found):
    """The gradients of four chains of 1000 + 1000."""
    return median(4 / CHAINS * (run["warmup"] + run["gradients"]) for run in found)


def nutpie_runs(name):
    if not importlib.util.find_spec("nutpie"):
        return []
    try:
        return [runs("nutpie_run", name, kind) for kind in ("diag", "low_rank")]
    except subprocess.TimeoutExpired:
        return []


def gains(table):
    columns = (
        "As written",
        "nutpie, diagonal",
        "nutpie, low-rank",
        "Tuned",
        "Gain",
        "Tuning's share",
    )
    heading("Least bulk ESS per 1000 gradients (and divergences)", "Model", *columns)
    ours, theirs, shares = [], [], []
    for name in options.models:
        written, tuned = runs("as_written", name), runs("tuned", name)
        peers = nutpie_runs(name)
        ours.append(per_thousand(tuned) / per_thousand(written))
        theirs += [per_thousand(tuned) / max(map(per_thousand, peers))] if peers else []
        shares.append(median(run["tuning"] for run in tuned) / default_run(written))
        cells = [
            f"{per_thousand(found):.3g} ({median(run['divergences'] for run in found)})"
            if found
            else ""
            for found in (written, *(peers or [(), ()]), tuned)
        ]
        markdown(name, *cells, f"{ours[-1]:.3g}", f"{shares[-1]:.2f}")
    table += [
        ("tuned ÷ as written: geometric mean", geometric_mean(ours), 15),
        ("tuned ÷ as written: least", min(ours), 1),
        ("tuning's gradients ÷ a default run's: most", max(shares), None, 0.5),
    ]
    if theirs:
        table.append(("tuned ÷ nutpie's better: geometric mean", geometric_mean(theirs), 2))


def accuracy(table):
    def errors(moments, truth):
        for label, true in truth.items():
            true = {"mcse_sd": REFERENCE_ERROR_OF_SD * true["sd"], **true}
            for kind in ("mean", "sd"):
                error = (moments[label][f"mcse_{kind}"] ** 2 + true[f"mcse_{kind}"] ** 2) ** 0.5
                yield abs(moments[label][kind] - true[kind]) / error

    for name in options.models:
        truth = naive.load(name)[2] or fresh("long_run", name, 9)["moments"]
        worst = median(max(errors(run["moments"], truth)) for run in runs("tuned", name))
        table.append((f"{name}: worst mean or sd, in Monte Carlo errors", worst, None, 4))


def healthy(table):
    for name in HEALTHY:
        ratio = per_thousand(runs("tuned", name)) / per_thousand(runs("as_written", name))
        table.append((f"healthy {name}: tuned ÷ as written", ratio, 0.9))


def wall_time(table):
    """NumPyro's time is its own start-up and seconds per gradient, times the gradients it needs."""
    heading("Seconds to an ESS of 400", "Model", "NumPyro", "Ours", "Trustworthy", "Ratio")
    ratios = []
    for name in options.models:
        written, cost = runs("as_written", name), fresh("numpyro_time", name, 0, timed=True)
        needed = median(
            4 / CHAINS * run["warmup"] + run["gradients"] * ESS / min(run["ess"], run["tail"])
            for run in written
        )
        theirs = cost["start"] + needed * cost["gradient"]
        if theirs > MINUTE:
            ours = [fresh("our_time", name, seed, timed=True) for seed in SEEDS[: options.timed]]
            seconds, trusted = (
                median(r["seconds"] for r in ours),
                sum(r["trustworthy"] for r in ours),
            )
            ratios.append(theirs / seconds)
            markdown(
                name,
                f"{theirs:.0f}",
                f"{seconds:.0f}",
                f"{trusted} of {len(ours)}",
                f"{ratios[-1]:.3g}",
            )
    table.append(
        ("time to an ESS of 400, NumPyro ÷ ours: geometric mean", geometric_mean(ratios), 5)
    )


def second_run(table):
    for chains in (1, 4):
        ratio = median(fresh("second_run", chains, seed, timed=True)["ratio"] for seed in SEEDS)
        table.append((f"a new MCMC ÷ the first, eight schools, {chains} chains", ratio, None, 0.2))


SECTIONS = {each.__name__: each for each in (gains, accuracy, healthy, wall_time, second_run)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=naive.NAMES, default=naive.NAMES)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--timed", type=int, default=len(SEEDS), help="how many seeds to time")
    parser.add_argument("--slow", type=int, default=len(SEEDS), help="seeds for nutpie and SLOW")
    parser.add_argument("--keep", type=Path, help="a folder for the runs that count gradients")
    options = parser.parse_args()
    rows = []
    for section in options.sections:
        SECTIONS[section](rows)
    print()
    table = Table()
    for row in rows:
        table.row(*row)
    sys.exit(table.missed)
