"""How ``other_samplers*.tar.xz`` were made: they hold the folder that this fills. No test runs it.

With nutpie, BridgeStan, PyMC, CmdStanPy and CmdStan installed, from the checkout's root:

    python -m tests.stored.make_other_samplers FOLDER [SEED]
"""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import cmdstanpy
import nutpie
import pymc as pm

from tests.stored.other_samplers import GROUPS, HEIGHT, MEANS, YEAR

DATA = {"groups": GROUPS, "year": list(YEAR), "height": list(HEIGHT), "means": MEANS.tolist()}
DECLARED = "data { vector[4] groups; vector[30] year, height; matrix[2, 3] means; }"
STAN = {
    "funnel": """
        parameters { real<lower=0> tau; vector[4] theta; }
        model { tau ~ lognormal(0, 1); theta ~ normal(0, tau); groups ~ normal(theta, 5); }
    """,
    "ridge": """
        parameters { real intercept, slope; real<lower=0> sigma; }
        model {
          intercept ~ normal(0, 100); slope ~ normal(0, 10); sigma ~ normal(0, 5);
          height ~ normal(intercept + slope * year, sigma);
        }
    """,
    "healthy": """
        parameters { real level; real<lower=0> sigma; simplex[3] share; }
        transformed parameters { real fixed = 2.5; }
        model {
          level ~ normal(0, 100); sigma ~ normal(0, 5); share ~ dirichlet([5, 5, 5]');
          height ~ normal(level, sigma);
        }
    """,
    "shapes": """
        parameters {
          matrix[2, 3] grid; array[2] vector<upper=0>[3] rows_of; array[2] simplex[3] shares;
          cholesky_factor_corr[2] factor; tuple(real, vector[2]) pair;
        }
        model {
          for (i in 1:2) {
            grid[i] ~ normal(means[i], means[i] / 10);
            -rows_of[i] ~ lognormal(means[i], means[i] / 10);
            shares[i] ~ dirichlet(rep_vector(10 ^ (2 * i - 1), 3));
          }
          factor ~ lkj_corr_cholesky(5); pair.1 ~ std_normal(); pair.2 ~ std_normal();
        }
        generated quantities { int draw = poisson_rng(3); complex z = to_complex(1, grid[1, 1]); }
    """,
}


def pymc_model(name):
    with pm.Model(coords={"side": ["left", "middle", "right"]}) as model:
        if name == "funnel":
            theta = pm.Normal("theta", 0, pm.LogNormal("tau", 0, 1), shape=4)
            pm.Normal("groups", theta, 5, observed=GROUPS)
        elif name == "ridge":
            mean = pm.Normal("intercept", 0, 100) + pm.Normal("slope", 0, 10) * YEAR
            pm.Normal("height", mean, pm.HalfNormal("sigma", 5), observed=HEIGHT)
        elif name == "healthy":
            level, sigma = pm.Normal("level", 0, 100), pm.HalfNormal("sigma", 5)
            pm.Dirichlet("share", [5, 5, 5], dims="side")
            pm.Deterministic("fixed", 2.5 + 0 * level)
            pm.Normal("height", level, sigma, observed=HEIGHT)
        else:
            pm.Normal("grid", MEANS, MEANS / 10)
            pm.Normal("beta_0", 7, 0.7)
            pm.Normal("beta", MEANS[0], MEANS[0] / 10, dims="side")
            pm.LogNormal("größe_log", MEANS[1], MEANS[1] / 10)
            pm.Beta("chance", 5, 5)
    return model


def run_cmdstan(program, folder, seed, options, chains=(1, 2), gradients=True):
    """With relative paths, since the files' comments repeat them."""
    folder.mkdir(parents=True)
    (folder / "data.json").write_text(json.dumps(DATA))
    for chain in chains:
        files = f"file=output_{chain}.csv" + f" diagnostic_file=latent_{chain}.csv" * gradients
        line = f"{options} id={chain} data file=data.json random seed={seed} output {files}"
        subprocess.run([program, *line.split()], cwd=folder, check=True, capture_output=True)


def make_cmdstan(folder, seed, build):
    programs = {}
    for name, text in STAN.items():
        # Stan names the model for its file, and CmdStanPy would put the whole path in the flags.
        source, programs[name] = build / f"{name}.stan", build / name
        if not programs[name].exists():
            source.write_text(DECLARED + text)
            subprocess.run(["make", programs[name]], cwd=cmdstanpy.cmdstan_path(), check=True)
    for name in ("funnel", "ridge", "healthy"):
        run_cmdstan(programs[name], folder / name, seed, "sample num_samples=400")
    dense = "algorithm=hmc metric=dense_e"
    run_cmdstan(programs["ridge"], folder / "dense", seed, f"sample num_samples=200 {dense}")
    capped = "sample num_samples=100 algorithm=hmc engine=nuts max_depth=1"
    run_cmdstan(programs["healthy"], folder / "capped", seed, capped, gradients=False)
    thinned = "sample num_warmup=150 num_samples=90 thin=3 save_warmup=true"
    run_cmdstan(programs["shapes"], folder / "shapes", seed, thinned, chains=[3])
    together = "sample num_samples=20 num_chains=2"
    run_cmdstan(programs["ridge"], folder / "one_process", seed, together, chains=[1])
    run_cmdstan(programs["ridge"], folder / "optimum", seed, "optimize", [1], gradients=False)


def make_nutpie(folder, seed):
    folder.mkdir(parents=True)
    compiled = {name: nutpie.compile_pymc_model(pymc_model(name)) for name in STAN}
    stored = {"store_gradient": True, "store_unconstrained": True}

    def sample(name, **options):
        usual = {"tune": 1000, "chains": 2, "save_warmup": False}
        return nutpie.sample(compiled[name], seed=seed, progress_bar=False, **usual | options)

    for name, draws in {"funnel": 250, "ridge": 150, "healthy": 250}.items():
        sample(name, **stored, draws=draws).to_netcdf(folder / f"{name}.nc")
    short = {"draws": 60, "tune": 60, "chains": 1, "save_warmup": True}
    sample("shapes", **stored, **short, store_mass_matrix=True).to_netcdf(folder / "shapes.nc")
    sample("ridge", **stored, draws=100, adaptation="low_rank").to_netcdf(folder / "low_rank.nc")
    sample("healthy", draws=100, maxdepth=1).to_netcdf(folder / "capped.nc")
    (folder / "store.zarr").mkdir()
    store = nutpie.zarr_store.LocalStore(str(folder / "store.zarr"))
    sample("funnel", draws=20, tune=50, zarr_store=store, store_gradient=True)


def make_nutpie_stan(folder, seed):
    compiled = nutpie.compile_stan_model(code=DECLARED + STAN["shapes"]).with_data(**DATA)
    options = {"store_gradient": True, "store_unconstrained": True, "save_warmup": False}
    trace = nutpie.sample(compiled, draws=60, tune=200, chains=1, seed=seed, **options)
    trace.to_netcdf(folder / "stan.nc")


def make_pymc(folder, seed):
    folder.mkdir(parents=True)
    usual = {"draws": 100, "chains": 2, "cores": 1, "random_seed": seed, "progressbar": False}
    with pymc_model("healthy"):
        capped = pm.sample(nuts_sampler="pymc", nuts={"max_treedepth": 1}, **usual)
        capped.to_netcdf(folder / "capped.nc")
        pm.sample(nuts_sampler="pymc", **usual | {"draws": 300}).to_netcdf(folder / "healthy.nc")
    with pymc_model("ridge"):
        kept = {"nuts": {"store_gradient": True}, "idata_kwargs": {"include_transformed": True}}
        pm.sample(nuts_sampler="nutpie", **kept, **usual).to_netcdf(folder / "nutpie.nc")


def make(folder, seed, build):
    make_cmdstan(folder / "cmdstan", seed, build)
    make_nutpie(folder / "nutpie", seed)
    make_nutpie_stan(folder / "nutpie", seed)
    make_pymc(folder / "pymc", seed)
    versions = [f"{name} {version(name)}" for name in ("nutpie", "pymc", "arviz", "xarray")]
    versions.append(f"cmdstan {'.'.join(map(str, cmdstanpy.cmdstan_version()))}")
    (folder / "versions.txt").write_text("\n".join([*versions, f"seed {seed}", ""]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1, Path(scratch))
