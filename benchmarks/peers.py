"""leapwatch against its peers on the posteriors of posteriordb, each run in a fresh process.

nutpie (with PyMC) and CmdStan (with CmdStanPy) are left out where they are not installed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import Table, heading, markdown, paired_ratio, pseudo_terminal
from benchmarks.peer_native import FOLDERS
from benchmarks.posteriors import NAMES

# For each contestant: its script, its name there, and whether it shows progress.
CONTESTANTS = {
    "leapwatch": ("peer_jax", "leapwatch", True),
    "NumPyro": ("peer_jax", "numpyro", True),
    "NumPyro, no bar": ("peer_jax", "numpyro", False),
    "NumPyro, 4 devices": ("peer_jax", "devices", True),
    "BlackJAX": ("peer_jax", "blackjax", False),
    "nutpie": ("peer_native", "nutpie", True),
    "CmdStan": ("peer_native", "cmdstan", True),
}
RIVALS = ("NumPyro", "NumPyro, no bar")
PROBES = {"nutpie": "import nutpie, pymc", "CmdStan": "import cmdstanpy; cmdstanpy.cmdstan_path()"}


def fresh(contestant, posterior, task, cache=None):
    """Run one contestant on a terminal of its own, and read what it showed there and when."""
    script, tool, progress = CONTESTANTS[contestant]
    task = {"progress": progress, "iterations": options.iterations, **task}
    python = options.native_python if contestant in PROBES else sys.executable
    command = [python, "-m", f"benchmarks.{script}", tool, posterior, json.dumps(task)]
    with tempfile.TemporaryDirectory() as empty, pseudo_terminal() as (stream, shown):
        env = os.environ | {
            "PYTENSOR_FLAGS": f"base_compiledir={empty}",
            "JAX_COMPILATION_CACHE_DIR": cache or empty,
            "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache)),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=stream)
    if done.returncode:
        raise RuntimeError("".join(text for _, text in shown)[-3000:])
    result = json.loads(done.stdout.splitlines()[-1])
    if "began" not in result:
        return result
    count = re.compile(rf"\b([1-9]\d*)/{2 * options.iterations}\b")
    counts = [(when, int(n)) for when, text in shown for n in count.findall(text)]
    ended = result["began"] + result["total"]
    result["first"] = result.get("first", counts[0][0] if counts else ended) - result["began"]
    if contestant == "NumPyro" and task["chains"] == 1:
        # Its figure is the bar's last rate. The truth is the rate since the first iteration.
        rate = re.findall(r"([\d.]+)it/s", "".join(text for _, text in shown))[-1]
        (start, first), (end, last) = counts[0], counts[-1]
        result["figure"] = (1 / float(rate)) / ((end - start) / (last - first))
    return result


def race(title, contestants, chains, cell):
    """A row for each posterior. Returns the faster NumPyro's total ÷ ours for each."""
    heading(title, "Posterior", *contestants, "Faster NumPyro ÷ ours")
    ratios = []
    for name in options.posteriors:
        entered = [c for c in contestants if c not in PROBES or name in FOLDERS]
        results = {c: fresh(c, name, {"chains": chains}) for c in entered}
        ratios.append(min(results[c]["total"] for c in RIVALS) / results["leapwatch"]["total"])
        cells = (cell(results[c]) if c in results else "" for c in contestants)
        markdown(name, *cells, f"{ratios[-1]:.2f}")
    return ratios


def four_chains():
    title = "Four chains: seconds in all (and to the first sign of a draw)"
    ratios = race(title, installed, 4, lambda r: f"{r['total']:.1f} ({r['first']:.1f})")
    mean, figure = statistics.geometric_mean(ratios), "four chains, faster NumPyro ÷ ours"
    return [(f"{figure}: geometric mean", mean, 2.5), (f"{figure}: least", min(ratios), 1.3)]


def one_chain():
    def cell(result):
        own = f" ({result['figure']:.2f})" if "figure" in result else ""
        return f"{result['total']:.1f}{own}"

    title = "One chain: seconds in all (and the tool's own figure ÷ the truth)"
    contestants = [c for c in installed if c in ("leapwatch", *RIVALS, "CmdStan")]
    ratios = race(title, contestants, 1, cell)
    return [("one chain, ours ÷ faster NumPyro: most", 1 / min(ratios), None, 1.05)]


def extras():
    names = [name for name in options.posteriors if name in FOLDERS]
    title = "One chain of 1000 + 10,000, compilation apart: time with ÷ without"
    columns = [f"{extra}, {name}" for extra in ("Progress", "Gradients") for name in names]
    heading(title, "Tool", *columns)
    for contestant in (c for c in installed if "," not in c):
        found = [fresh(contestant, name, {"extras": True}) for name in names]
        cells = (f"{r[k]:.2f}" if k in r else "" for k in ("progress", "gradients") for r in found)
        markdown(contestant, *cells)
    return []


def cache():
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (fresh("leapwatch", "eight_schools", {"chains": 4}, folder) for _ in range(2))
    figure = "eight schools, four chains, with the persistent cache"
    return [(f"{figure} empty: seconds", cold["total"]), (f"{figure} full: seconds", warm["total"])]


def imports():
    def timed(statement):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", statement], check=True)
        return time.perf_counter() - began

    ratio = paired_ratio(lambda: timed("import leapwatch"), lambda: timed("import numpyro"), 9)
    return [("import leapwatch ÷ import numpyro", ratio, None, 1.1)]


SECTIONS = {each.__name__: each for each in (four_chains, one_chain, extras, cache, imports)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriors", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--iterations", type=int, default=1000, help="of warmup, and of sampling")
    parser.add_argument("--native-python", default=sys.executable, help="with nutpie or CmdStanPy")
    options = parser.parse_args()

    def is_installed(name):
        command = [options.native_python, "-c", PROBES.get(name, "")]
        return subprocess.run(command, capture_output=True).returncode == 0

    installed = list(filter(is_installed, CONTESTANTS))
    rows = [row for name in options.sections for row in SECTIONS[name]()]
    print()
    table = Table()
    for row in rows:
        table.row(*row)
    sys.exit(table.missed)
