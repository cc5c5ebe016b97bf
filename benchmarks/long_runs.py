"""Parallel chains, checkpoints, Ctrl-C, and how time and memory grow.

Run it with no argument for every figure, or with the names of some sections.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import jax
from harness import Table, paired_ratio, seconds, unseen_terminal
from memory import in_fresh_process
from numpyro import infer
from workloads import KEY, recursion, recursion_data, seconds_without_compiling, wide

import leapwatch as lw

PAIRS = 3
CHAINS = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
SERIES = 18_000


def serve_numpyro():
    """Time a run of NumPyro's for each line of input, without tracing and compilation."""
    args, mcmc = recursion_data(SERIES), infer.MCMC(infer.NUTS(recursion), **CHAINS)

    def run():
        mcmc.run(KEY, *args)
        jax.block_until_ready(mcmc.get_samples())

    for _ in sys.stdin:
        print(seconds_without_compiling(run), flush=True)


def parallel(table):
    args, mcmc = recursion_data(SERIES), lw.MCMC(infer.NUTS(recursion), **CHAINS)

    def ours():
        return seconds(lambda: mcmc.run(KEY, *args)) - mcmc.timing.compile_seconds

    table.row("seconds that our four chains take", ours() - mcmc.timing.init_seconds, low=10)
    rivals = {"default settings": (1, 1.5), "after set_host_device_count(4)": (4, 0.95)}
    for name, (devices, target) in rivals.items():
        flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, "--serve"]
        with subprocess.Popen(command, env=os.environ | flags, **pipes) as rival:

            def theirs(rival=rival):
                print(file=rival.stdin, flush=True)
                return float(rival.stdout.readline())

            ratio = paired_ratio(theirs, ours, PAIRS)
        table.row(f"four chains, NumPyro ÷ ours: {name}", ratio, low=target)


def checkpoints(table):
    def run(folder):
        sizes = {"num_warmup": 200, "num_samples": 24_000, "num_chains": 4}
        mcmc = lw.MCMC(infer.NUTS(wide), checkpoint=folder, **sizes)
        taken = seconds(lambda: mcmc.run(KEY, 1000))
        durations.append(taken - mcmc.timing.compile_seconds)
        return durations[-1]

    def with_checkpoint():
        with tempfile.TemporaryDirectory() as folder:
            return run(folder)

    durations = []
    ratio = paired_ratio(with_checkpoint, lambda: run(None), PAIRS)
    table.row("seconds of the shortest of the next row's runs", min(durations), low=10)
    table.row("run time with checkpoints ÷ without, 1000 dimensions", ratio, high=1.05)


def interrupts(table):
    args = recursion_data(SERIES)
    for method in ("parallel", "sequential", "vectorized"):
        sent = []

        def press(sent=sent):
            sent.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

        timer = threading.Timer(1.5, press)

        def arm(progress, timer=timer):
            if timer.ident is None:
                timer.start()

        sizes = {**CHAINS, "num_samples": 100_000}
        lw.MCMC(infer.NUTS(recursion), chain_method=method, callbacks=arm, **sizes).run(KEY, *args)
        table.row(f"seconds from Ctrl-C to return, {method}", time.perf_counter() - sent[0], high=1)


def growth(table):
    base = {"draws": 2000, "dimensions": 1000, "chains": 1}
    small, long, large = (
        in_fresh_process("run_and_export", **(base | change))
        for change in ({}, {"draws": 20_000}, {"dimensions": 10_000})
    )
    table.row("time at ten times the draws", long["seconds"] / small["seconds"], high=11)
    table.row("memory at ten times the draws", long["added"] / small["added"], high=11)
    ratio = large["gradient"] / small["gradient"]
    table.row("time per gradient at ten times the dimensions", ratio, high=15)
    table.row("memory at ten times the dimensions", large["added"] / small["added"], high=11)
    sizes = in_fresh_process("repeated_runs")
    table.row("memory after 50 runs of one MCMC ÷ after 5", sizes[49] / sizes[4], high=1.1)


SECTIONS = (parallel, checkpoints, interrupts, growth)

if __name__ == "__main__":
    with unseen_terminal():
        if sys.argv[1:] == ["--serve"]:
            sys.exit(serve_numpyro())
        table = Table()
        for section in SECTIONS:
            if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
                section(table)
    sys.exit(table.missed)
