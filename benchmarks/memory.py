"""Measurements of resident memory, each of which needs a process of its own. Linux only."""

import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
from numpyro.infer import NUTS

import leapwatch as lw
from benchmarks.harness import seconds
from benchmarks.posteriors import eight_schools
from benchmarks.workloads import KEY, SCHOOLS, wide


def in_fresh_process(function, **arguments):
    command = [sys.executable, "-m", "benchmarks.memory", function, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def resident(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def run_and_export(draws, dimensions, chains):
    """What a run and its export add at their peak, once a tiny run has compiled and imported."""
    options = {"num_chains": chains, "progress_bar": False}
    mcmc = lw.MCMC(NUTS(wide), num_warmup=100, num_samples=4, **options)
    mcmc.run(KEY, dimensions)
    lw.to_arviz(mcmc)
    gc.collect()
    # This resets the kernel's record of the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before, traces = resident("VmRSS"), []
    mcmc.num_samples = draws
    taken = seconds(lambda: (mcmc.run(KEY, dimensions), traces.append(lw.to_arviz(mcmc))))
    groups = ("posterior", "unconstrained_posterior", "gradients", "sample_stats")
    return {
        "added": resident("VmHWM") - before,
        "trace": sum(traces[0][group].nbytes for group in groups),
        "seconds": taken,
        "gradient": mcmc.timing.gradient.seconds,
    }


def repeated_runs():
    """Resident memory after each of fifty runs of one MCMC."""
    options = {"num_warmup": 500, "num_samples": 2000, "num_chains": 4, "progress_bar": False}
    mcmc, sizes = lw.MCMC(NUTS(eight_schools), **options), []
    for seed in range(50):
        mcmc.run(jax.random.key(seed), *SCHOOLS)
        sizes.append(resident("VmRSS"))
    return sizes


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
