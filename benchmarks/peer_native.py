"""nutpie and CmdStan in the peer benchmark. They may live in an environment without JAX."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import DATABASE, seconds, serve_peer

FOLDERS = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_momiq",
}
STAN = {
    "eight_schools": """
        data { int J; vector[J] y, sigma; }
        parameters { real mu; real<lower=0> tau; vector[J] z; }
        transformed parameters { vector[J] theta = mu + tau * z; }
        model { mu ~ normal(0, 5); tau ~ cauchy(0, 5); z ~ std_normal(); y ~ normal(theta, sigma); }
    """,
    "kidiq": """
        data { int N; vector[N] kid_score, mom_iq; }
        parameters { real a, b; real<lower=0> sigma; }
        model { sigma ~ cauchy(0, 2.5); kid_score ~ normal(a + b * mom_iq, sigma); }
    """,
}


def data_file(name):
    return DATABASE / FOLDERS[name] / "data.json"


def nutpie_sampler(name, chains, warmup, draws, progress, gradients):
    data = {k: np.array(v, float) for k, v in json.loads(data_file(name).read_text()).items()}
    with pm.Model() as model:
        if name == "eight_schools":
            mu, tau, z = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), pm.Normal("z", shape=8)
            theta = pm.Deterministic("theta", mu + tau * z)
            pm.Normal("y", theta, data["sigma"], observed=data["y"])
        else:
            mean = pm.Flat("a") + pm.Flat("b") * data["mom_iq"]
            pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=data["kid_score"])
    compiled = nutpie.compile_pymc_model(model)

    def run():
        heard = []
        nutpie.sample(
            compiled,
            tune=warmup,
            draws=draws,
            chains=chains,
            seed=0,
            progress_bar=progress,
            store_gradient=bool(gradients),
            progress_callback=lambda news: news[0].finished_draws and heard.append(time.time()),
        )
        return {"first": heard[0]} if heard else {}

    return run


def cmdstan(name, chains, warmup, draws, progress, gradients):
    source = Path(SCRATCH.name) / f"{name}.stan"
    if not source.exists():
        source.write_text(STAN[name])
    model = cmdstanpy.CmdStanModel(stan_file=source)

    def run():
        fit = model.sample(
            data=str(data_file(name)),
            iter_warmup=warmup,
            iter_sampling=draws,
            chains=chains,
            seed=0,
            show_progress=progress,
            save_diagnostics=bool(gradients),
            output_dir=(folder := tempfile.mkdtemp(dir=SCRATCH.name)),
        )
        steps = fit.method_variables()["n_leapfrog__"][:, 0].sum()
        console = min(Path(folder).glob("*stdout*")).read_text()
        claimed = float(re.search(r"Gradient evaluation took (\S+)", console)[1])
        sampling = float(re.search(r"(\S+) seconds \(Sampling\)", console)[1])
        return {"figure": claimed / (sampling / steps)}

    return run


if __name__ == "__main__":
    if sys.argv[1] == "nutpie":
        import nutpie
        import pymc as pm

        serve_peer(nutpie_sampler, sys.argv[2], seconds)
    else:
        import cmdstanpy

        SCRATCH = tempfile.TemporaryDirectory()
        with SCRATCH:
            serve_peer(cmdstan, sys.argv[2], seconds)
