"""PyMC models through `from_pymc`, against ``pm.sample`` with NumPyro's NUTS and with nutpie's.

Each time is that of four chains, from a built model to its trace, in a fresh process with empty
caches and after imports. nutpie is left out where it is not installed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import Table, pseudo_terminal

MODELS = ("hierarchy", "covariance", "ordered_mixture", "logistic")
SAMPLERS = {
    "leapwatch": "from_pymc",
    "numpyro": "pm.sample, NumPyro",
    "nutpie": "pm.sample, nutpie",
}
CHAINS = 4


def serve(sampler, name, iterations):
    """Sample with each tool's defaults, and print the seconds and the least bulk ESS."""
    import arviz as az
    import jax
    import pymc as pm
    from numpyro.infer import NUTS

    import leapwatch as lw
    from tests.models import pymc as models

    if sampler == "nutpie":
        import nutpie  # noqa: F401

    model = getattr(models, name)()
    began = time.perf_counter()
    if sampler == "leapwatch":
        sizes = {"num_warmup": iterations, "num_samples": iterations, "num_chains": CHAINS}
        mcmc = lw.MCMC(NUTS(lw.from_pymc(model)), **sizes)
        mcmc.run(jax.random.key(0))
        trace = lw.to_arviz(mcmc)
    else:
        trace = pm.sample(
            iterations,
            tune=iterations,
            chains=CHAINS,
            model=model,
            nuts_sampler=sampler,
            random_seed=0,
            # leapwatch computes these only when it is asked for a diagnosis.
            compute_convergence_checks=False,
        )
    free = [rv.name for rv in model.free_RVs]
    jax.block_until_ready([trace.posterior[name].values for name in free])
    seconds = time.perf_counter() - began
    ess = az.ess(trace, var_names=free)
    print(json.dumps([seconds, min(float(ess[name].min()) for name in free)]))


def fresh(sampler, name, iterations):
    command = [sys.executable, "-m", __spec__.name, "--serve", sampler, "--models", name]
    with tempfile.TemporaryDirectory() as empty, pseudo_terminal() as (stream, shown):
        env = os.environ | {
            "PYTENSOR_FLAGS": f"base_compiledir={empty}",
            "NUMBA_CACHE_DIR": empty,
            "JAX_ENABLE_COMPILATION_CACHE": "False",
        }
        # NumPyro hides its bar when this is set.
        env.pop("CI", None)
        command += ["--iterations", str(iterations)]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=stream)
    if done.returncode:
        raise RuntimeError("".join(text for _, text in shown)[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def main(names, iterations):
    samplers = [sampler for sampler in SAMPLERS if importlib.util.find_spec(sampler)]
    print("Seconds in all (and the least bulk ESS)\n")
    print(f"| Model | {' | '.join(map(SAMPLERS.get, samplers))} |")
    print("|---" * (len(samplers) + 1) + "|")
    ratios = {sampler: [] for sampler in samplers[1:]}
    for name in names:
        found = {sampler: fresh(sampler, name, iterations) for sampler in samplers}
        cells = (f"{seconds:.1f} ({ess:,.0f})" for seconds, ess in found.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        for sampler, own in ratios.items():
            own.append(found["leapwatch"][0] / found[sampler][0])
    print()
    table = Table()
    for sampler, own in ratios.items():
        figure, most = f"from_pymc ÷ {SAMPLERS[sampler]}", 0.7 if sampler == "numpyro" else None
        table.row(f"{figure}: geometric mean", statistics.geometric_mean(own), None, most)
        table.row(f"{figure}: most", max(own), None, most)
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--iterations", type=int, default=1000, help="of warmup, and of sampling")
    parser.add_argument("--serve", choices=SAMPLERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve, *options.models, options.iterations)
    else:
        sys.exit(main(options.models, options.iterations))
