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

import arviz as az
import numpy as np
import xarray as xr

from benchmarks.harness import Table, heading, markdown
from benchmarks.published import corpus_names, worst_error
from benchmarks.pymc_program import FORMULAS, cpu_seconds

COMMAND = ("-m", "leapwatch", "run")
WANTED_ESS = 400
UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
FIGURE = rf"[~≤ ]*([\d.]+) ({'|'.join(UNITS)})"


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
    return found | whole | {"said": done.stderr}


def columns(draws):
    """Of shape (column, chain, draw), in the order of the sites' names."""
    flat = [draws[site].reshape(*draws[site].shape[:2], -1) for site in sorted(draws)]
    return np.moveaxis(np.concatenate(flat, axis=-1), -1, 0).astype(float)


def least_ess(draws):
    every = columns(draws)
    moving = xr.Dataset({"x": (("column", "chain", "draw"), every[every.std((1, 2)) > 0])})
    return float(az.ess(moving)["x"].min())


def to_wanted_ess(found, ess, clock):
    """A fit that falls short would have to sample for longer. None is credited for a surplus."""
    sampling = found["sampling"]
    if clock != "whole":
        sampling *= found["fit_cpu"] / found["fit"]
    return found[clock] + sampling * max(WANTED_ESS / ess - 1, 0)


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


def plain_fit(name, sizes):
    run(name, sizes | {"draws": 5, "tune": 5})
    return run(name, sizes)


def watch(names, sizes):
    """Prints a row for each model, and gives each figure with its bounds."""
    titles = "Same draws", "Fit's seconds", "Watched ÷ plain", "In CPU time", "s/grad ÷ its own"
    heading("Watched", "Model", "Sampler", *titles)
    same, costs, figures = [], [], []
    for name in names:
        plain, watched = plain_fit(name, sizes), run(name, sizes, *COMMAND, reports=False)
        same.append(np.array_equal(*(columns(x["draws"]) for x in (plain, watched)), True))
        costs.append(watched["fit"] / plain["fit"])
        figures.append(reported_over_own(watched))
        ratios = costs[-1], watched["fit_cpu"] / plain["fit_cpu"], figures[-1]
        cells = "yes" if same[-1] else "**no**", f"{plain['fit']:.1f}"
        markdown(name, plain["sampler"], *cells, *(f"{ratio:.2f}" for ratio in ratios))
    return [
        ("Share of watched fits with the same draws", np.mean(same), 1, 1),
        ("Watched ÷ plain, at most", max(costs), None, 1.05),
        ("s/grad ÷ the sampler's own, at least", np.min(figures), 0.9, None),
        ("s/grad ÷ the sampler's own, at most", np.max(figures), None, 1.1),
    ]


def tune(names, sizes):
    """The same for ``--tune``. Each pair is the default's and ours."""
    titles = "Least ESS", "Seconds to ESS 400", "Default ÷ tuned", "In CPU time"
    titles += "In CPU time, before the report", "Worst mean in sds: from the default / reference"
    heading("Tuned", "Model", "Sampler", *titles)
    gains = []
    for name in names:
        plain, tuned = plain_fit(name, sizes), run(name, sizes, *COMMAND, "--tune")
        ess = least_ess(plain["draws"]), least_ess(tuned["draws"])
        clocks = ("whole", "whole_cpu", "cpu")
        theirs = [to_wanted_ess(plain, ess[0], clock) for clock in clocks]
        ours = [to_wanted_ess(tuned, ess[1], clock) for clock in clocks]
        gains.append(theirs[0] / ours[0])
        left = re.search(r"is not tuned, because (.*)", tuned["said"])
        markdown(
            f"{name} (not tuned: {left[1]})" if left else name,
            plain["sampler"],
            f"{ess[0]:,.0f} / {ess[1]:,.0f}",
            f"{theirs[0]:.1f} / {ours[0]:.1f}",
            *(f"{ratio:.2f}" for ratio in np.divide(theirs, ours)),
            errors(name, plain, tuned),
        )
    return [
        ("Default ÷ tuned, geometric mean", statistics.geometric_mean(gains), 3, None),
        ("Default ÷ tuned, at least", min(gains), 0.8, None),
    ]


def main():
    parts = {"watch": watch, "tune": tune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, the corpus and five Bambi models")
    parser.add_argument("--only", choices=parts)
    for size in ("draws", "tune", "chains"):
        parser.add_argument(f"--{size}", type=int, help="by default, PyMC's")
    options = vars(parser.parse_args())
    names, only = options.pop("models") or [*corpus_names(), *FORMULAS], options.pop("only")
    sizes = {size: value for size, value in options.items() if value is not None}
    figures = [row for part in ([only] if only else parts) for row in parts[part](names, sizes)]
    print()
    table = Table()
    for row in figures:
        table.row(*row)
    return int(table.missed)


if __name__ == "__main__":
    sys.exit(main())
