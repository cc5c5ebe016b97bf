"""PyMC's and Bambi's default fit: under Python, under ``leapwatch run``, and with ``--tune``.

The sampler is PyMC's own choice, so run this once with nutpie installed and once without. Each fit
is a fresh process. A short fit fills PyTensor's cache first. The tuned fit is made twice: with our
cache empty, and again with what that left in it. "No fit" only builds the model and imports what a
tuned fit needs, so no sampler in JAX could be quicker.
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
from benchmarks.pymc_program import FORMULAS

COMMAND = ("-m", "leapwatch", "run")
WANTED_ESS = 400
COLUMNS = (
    *("Model", "Sampler", "Fit's seconds", "Same draws", "Watched ÷ plain", "s/grad ÷ its own"),
    *("Least ESS: default / tuned", "Divergences: default / tuned", "Tuned is trusted"),
    "Seconds to ESS 400: default / tuned / again / no fit",
    *("Default ÷ tuned", "Default ÷ again", "Default ÷ no fit"),
    "Worst gap in sds: from the default's median / the reference's mean",
)
UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
FIGURE = rf"[~≤ ]*([\d.]+) ({'|'.join(UNITS)})"


def run(name, sizes, *command, reports=True, cache="off"):
    """What the program found, with the process's seconds and its stderr."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        file, environment["LEAPWATCH_CACHE"] = Path(folder) / "found.pickle", cache
        program = ["-m", "benchmarks.pymc_program", name, str(file), json.dumps(sizes)]
        words = [sys.executable, *command, *program, *([] if reports else ["--exit"])]
        began = time.time()
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        whole = {"whole": time.time() - began}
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


def to_wanted_ess(found, ess):
    """A fit that falls short would have to sample for longer. None is credited for a surplus."""
    return found["whole"] + found["sampling"] * max(WANTED_ESS / ess - 1, 0)


def reported_over_own(watched):
    """PyMC's trace has its seconds after warmup. nutpie tells only those of both phases."""
    is_own = watched["sampler"] == "pymc"
    pattern = rf"{FIGURE} in sampling" if is_own else rf"A gradient took {FIGURE}"
    said = re.search(pattern, watched["said"])
    if said is None:
        return float("nan")
    return float(said[1]) * UNITS[said[2]] / watched["gradient"]


def errors(name, plain, tuned):
    """From the default it is medians that are compared, as a horseshoe's scales have no mean."""
    theirs, ours = columns(plain["draws"]), columns(tuned["draws"])
    moves = theirs.std((1, 2)) > 0
    gaps = np.abs(np.median(ours, (1, 2)) - np.median(theirs, (1, 2)))[moves]
    gaps /= theirs.std((1, 2))[moves]
    pooled = {site: np.concatenate(x) for site, x in tuned["draws"].items()}
    reference = worst_error(name, pooled)
    return f"{gaps.max():.2f} / " + ("none" if reference is None else f"{reference:.2f}")


def watch(pairs):
    """Of pairs of a plain and a watched fit: a row's cells, and the figures with targets."""
    is_same = all(np.array_equal(*(columns(x["draws"]) for x in pair), True) for pair in pairs)
    cost = statistics.median(watched["fit"] / plain["fit"] for plain, watched in pairs)
    figure = reported_over_own(pairs[-1][1])
    cells = "yes" if is_same else "**no**", f"{cost:.2f}", f"{figure:.2f}"
    return cells, (is_same, cost, figure)


def tune(name, sizes, plain):
    """The same for ``--tune``."""
    with tempfile.TemporaryDirectory() as cache:
        tuned, again = (run(name, sizes, *COMMAND, "--tune", cache=cache) for _ in range(2))
    ess = [least_ess(fit["draws"]) for fit in (plain, tuned, again)]
    theirs, *ours = map(to_wanted_ess, (plain, tuned, again), ess)
    ours.append(run(name, sizes | {"draws": 0})["whole"])
    gains = [theirs / seconds for seconds in ours]
    left = re.search(r"is not tuned, because (.*)", tuned["said"])
    cells = (
        f"{ess[0]:,.0f} / {ess[1]:,.0f}",
        f"{plain['divergences']:,} / {tuned['divergences']:,}",
        "yes" if "The draws can be trusted" in tuned["said"] else "no",
        " / ".join(f"{seconds:.1f}" for seconds in (theirs, *ours)),
        *(f"{gain:.2f}" for gain in gains),
        f"not tuned: {left[1]}" if left else errors(name, plain, tuned),
    )
    return cells, gains


def measure(name, sizes, rounds):
    run(name, sizes | {"draws": 5, "tune": 5})
    pairs = [(run(name, sizes), run(name, sizes, *COMMAND, reports=False)) for _ in range(rounds)]
    plain = pairs[-1][0]
    watched, tuned = watch(pairs), tune(name, sizes, plain)
    markdown(name, plain["sampler"], f"{plain['fit']:.1f}", *watched[0], *tuned[0])
    return *watched[1], *tuned[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, the corpus and five Bambi models")
    for size in ("draws", "tune", "chains"):
        parser.add_argument(f"--{size}", type=int, help="by default, PyMC's")
    parser.add_argument("--rounds", type=int, default=1, help="of a plain and a watched fit")
    options = vars(parser.parse_args())
    rounds = options.pop("rounds")
    names = options.pop("models") or [*corpus_names(), *FORMULAS]
    sizes = {size: value for size, value in options.items() if value is not None}
    heading("Watched, and then tuned", *COLUMNS)
    rows = [measure(name, sizes, rounds) for name in names]
    same, costs, figures, first, gains, ceilings = zip(*rows, strict=True)
    print()
    table = Table()
    table.row("Share of watched fits with the same draws", np.mean(same), 1, 1)
    table.row("Watched ÷ plain, at most", max(costs), None, 1.05)
    table.row("s/grad ÷ the sampler's own, at least", np.min(figures), 0.9)
    table.row("s/grad ÷ the sampler's own, at most", np.max(figures), None, 1.1)
    table.row("Default ÷ tuned, geometric mean", statistics.geometric_mean(first))
    table.row("Default ÷ tuned, at least", min(first), 0.8)
    table.row("Default ÷ again, geometric mean", statistics.geometric_mean(gains), 3)
    table.row("Default ÷ again, at least", min(gains), 0.8)
    table.row("Default ÷ no fit, geometric mean", statistics.geometric_mean(ceilings))
    return int(table.missed)


if __name__ == "__main__":
    sys.exit(main())
