"""The long evaluations of `lw.check`: `python -m benchmarks.check [part ...]`.

The parts are `faults`, `sound`, `posteriordb`, `dimension` and `time`; by default all run.
"""

import os
import statistics
import subprocess
import sys
from unittest import mock

import jax

import leapwatch as lw
from benchmarks import posteriors
from benchmarks.harness import Table, paired_ratio
from leapwatch._compat.jax import enable_x64
from leapwatch._inspection.target import Target
from tests.models.check import FAULTY, SOUND

SEEDS = range(5)

# Each side is a first call in a new process, imports apart, since compilation is most of both.
FIRST_CALL = """
import time, jax
from numpyro.infer import MCMC, NUTS
from leapwatch import check
from tests.models.check import SCHOOLS, schools
key = jax.random.key(0)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
CHECK = "check(schools, SCHOOLS)"
SAMPLE = """
mcmc = MCMC(NUTS(schools), num_warmup=1000, num_samples=1000, progress_bar=False)
mcmc.run(key, *SCHOOLS)
jax.block_until_ready(mcmc.get_samples())
"""


def reports(model, args, **options):
    return [lw.check(model, args, rng_key=jax.random.key(seed), **options) for seed in SEEDS]


def alarms(name, model, args, **options):
    found = [report.findings[0] for report in reports(model, args, **options) if report.findings]
    for finding in found:
        print(f"{name}: {finding}", file=sys.stderr)
    return len(found)


def faults(table):
    right = 0
    for name, case in FAULTY.items():
        report = lw.check(case.model, case.args)
        alone = case.is_answered_by(report) and len(report.findings) == 1
        if alone and all(words in report.findings[0].message for words in case.says):
            right += 1
        else:
            print(f"{name}: {report}", file=sys.stderr)
    count = len(FAULTY)
    table.row(f"Right kind, site and element on {count} faulty models", right, count, count)


def sound(table):
    count = sum(alarms(name, case.model, case.args) for name, case in SOUND.items())
    table.row(f"False alarms in {len(SOUND) * len(SEEDS)} runs on sound models", count, 0, 0)


def posteriordb(table):
    with enable_x64(True):
        for name in posteriors.NAMES:
            posterior = posteriors.load(name)
            found = reports(posterior.model, posterior.args, **posterior.kernel_kwargs)
            # NUTS takes about 1000 gradients an iteration on diamonds, so its ridge is real.
            expected = ["correlation"] * (name == "diamonds")
            count = sum([f.kind for f in report.findings] != expected for report in found)
            table.row(f"Seeds with a wrong report on {name}, float64", count, 0, 0)


def dimension(table):
    for label, case in (("sound", SOUND["wide"]), ("wrong rule", FAULTY["wide_wrong_rule"])):
        with mock.patch.object(Target, "at", autospec=True, side_effect=Target.at) as at:
            lw.check(case.model, case.args)
        table.row(f"Gradients at 10,000 dimensions, {label}", at.call_count, high=2000)


def time(table):
    uncached = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    seconds = {CHECK: [], SAMPLE: []}

    def first_call(work):
        command = [sys.executable, "-c", FIRST_CALL.format(work)]
        done = subprocess.run(command, env=uncached, capture_output=True, check=True)
        seconds[work].append(float(done.stdout))
        return seconds[work][-1]

    ratio = paired_ratio(lambda: first_call(CHECK), lambda: first_call(SAMPLE), pairs=3)
    table.row("Seconds for check, eight schools", statistics.median(seconds[CHECK]))
    table.row("Seconds for NumPyro's first run", statistics.median(seconds[SAMPLE]))
    table.row("check ÷ NumPyro's first run of 1000 + 1000, eight schools", ratio, high=1)


PARTS = {part.__name__: part for part in (faults, sound, posteriordb, dimension, time)}

if __name__ == "__main__":
    table = Table()
    for name in sys.argv[1:] or PARTS:
        PARTS[name](table)
    sys.exit(table.missed)
