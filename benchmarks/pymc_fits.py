"""PyMC's and Bambi's default fit: under Python, under ``leapwatch run``, and with ``--tune``.

The sampler is PyMC's own choice, so run this once with nutpie installed and once without. Each fit
is a fresh process. A short fit fills PyTensor's cache first, and JAX has no cache.
"""

import argparse
import json
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, heading, markdown
from benchmarks.published import corpus_names, worst_error
from benchmarks.pymc_program import FORMULAS, cpu_seconds
from leapwatch._compat.arviz import of_each_column

COMMAND = ("-m", "leapwatch", "run")
WANTED_ESS = 400
UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
FIGURE = rf"[~≤ ]*([\d.]+) ({'|'.join(UNITS)})"
COLUMNS = (
    "Model",
    "Sampler",
    "Same draws",
    "Fit, watched ÷ plain (CPU)",
    "s/grad, reported ÷ own",
    "Least ESS, default / tuned",
    "Seconds to ESS 400, default / tuned",
    "Default ÷ tuned (CPU)",
    "The same, without the command's report",
    "Worst mean, from the default's / the reference (sds)",
)


def run(name, sizes, *command, reports=True):
    """What the program found, with the process's seconds and its stderr."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "found.pickle"
        program = ["-m", "benchmarks.pymc_program", name, str(file), json.dumps(sizes)]
        words = [sys.executable, *command, *program, *([] if reports else ["--exit"])]
        began, cpu = time.time(), cpu_seconds()
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        whole = {"whole": time.time() - began, "whole_cpu": cpu_seconds() - cpu}
        if done.returncode:
            raise RuntimeError(f"{name} failed under {command}:\n{done.stderr}")
        found = pickle.loads(file.read_bytes())
    return found | whole | {"program": found["ended"] - began, "said": done.stderr}


def columns(draws):
    """Of shape (column, chain, draw), in the order of the sites' names."""
    flat = [draws[site].reshape(*draws[site].shape[:2], -1) for site in sorted(draws)]
    return np.moveaxis(np.concatenate(flat, axis=-1), -1, 0).astype(float)


def least_ess(draws):
    every = columns(draws)
    return float(np.nanmin(of_each_column("ess", every[every.std((1, 2)) > 0])))


def to_wanted_ess(found, ess, clock):
    """A fit that falls short would have to sample for longer. None is credited for a surplus."""
    return found[clock] + found["sampling"] * max(WANTED_ESS / ess - 1, 0)


def reported_over_own(watched):
    """PyMC's trace has its seconds after warmup. nutpie tells only those of both phases."""
    is_own = watched["sampler"] == "pymc"
    pattern = rf"{FIGURE} in sampling" if is_own else rf"A gradient took {FIGURE}"
    said = re.search(pattern, watched["said"])
    if said is None:
        return float("nan")
    return float(said[1]) * UNITS[said[2]] / watched["gradient"]


def errors(name, plain, tuned):
    theirs, ours = columns(plain["draws"]), columns(tuned["draws"])
    moves = theirs.std((1, 2)) > 0
    gaps = np.abs(ours.mean((1, 2)) - theirs.mean((1, 2)))[moves] / theirs.std((1, 2))[moves]
    pooled = {site: np.concatenate(x) for site, x in tuned["draws"].items()}
    reference = worst_error(name, pooled)
    return f"{gaps.max():.2f} / " + ("none" if reference is None else f"{reference:.2f}")


def measure(name, sizes):
    """Prints a row. Gives the watched fit's cost, the figure's ratio and the tuned fit's gain."""
    run(name, sizes | {"draws": 5, "tune": 5})
    plain = run(name, sizes)
    watched = run(name, sizes, *COMMAND, reports=False)
    tuned = run(name, sizes, *COMMAND, "--tune")
    is_same = np.array_equal(columns(plain["draws"]), columns(watched["draws"]), equal_nan=True)
    cost, figure = watched["fit"] / plain["fit"], reported_over_own(watched)
    ess = least_ess(plain["draws"]), least_ess(tuned["draws"])
    theirs, ours = {}, {}
    for clock in ("whole", "whole_cpu", "program", "cpu"):
        theirs[clock] = to_wanted_ess(plain, ess[0], clock)
        ours[clock] = to_wanted_ess(tuned, ess[1], clock)
    gain = {clock: theirs[clock] / ours[clock] for clock in theirs}
    left = re.search(r"is not tuned, because (.*)", tuned["said"])
    markdown(
        f"{name} (not tuned: {left[1]})" if left else name,
        plain["sampler"],
        "yes" if is_same else "**no**",
        f"{cost:.2f} ({watched['fit_cpu'] / plain['fit_cpu']:.2f})",
        f"{figure:.2f}",
        f"{ess[0]:,.0f} / {ess[1]:,.0f}",
        f"{theirs['whole']:.1f} / {ours['whole']:.1f}",
        f"{gain['whole']:.2f} ({gain['whole_cpu']:.2f})",
        f"{gain['program']:.2f} ({gain['cpu']:.2f})",
        errors(name, plain, tuned),
    )
    return is_same, cost, figure, gain["whole"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, the corpus and five Bambi models")
    for size in ("draws", "tune", "chains"):
        parser.add_argument(f"--{size}", type=int, help="by default, PyMC's")
    options = vars(parser.parse_args())
    names = options.pop("models") or [*corpus_names(), *FORMULAS]
    sizes = {size: value for size, value in options.items() if value is not None}
    heading("The default fit", *COLUMNS)
    same, costs, figures, gains = zip(*(measure(name, sizes) for name in names), strict=True)
    print()
    table = Table()
    table.row("Share of watched fits with the same draws", np.mean(same), 1, 1)
    table.row("Fit, watched ÷ plain, at most", max(costs), high=1.05)
    table.row("s/grad, reported ÷ own, at least", np.min(figures), low=0.9)
    table.row("s/grad, reported ÷ own, at most", np.max(figures), high=1.1)
    table.row("Default ÷ tuned, geometric mean", statistics.geometric_mean(gains), low=3)
    table.row("Default ÷ tuned, at least", min(gains), low=0.8)
    return int(table.missed)


if __name__ == "__main__":
    sys.exit(main())
