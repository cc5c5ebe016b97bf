"""A program that knows nothing of leapwatch: it builds a model, fits it, and saves what it got.

Its arguments are the model's name, the file to write, and the fit's sizes as JSON. With no
draws it makes no fit.
"""

import importlib.util
import json
import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

FORMULAS = {
    "bambi_linear": ("y ~ x + z", "gaussian"),
    "bambi_logistic": ("won ~ x * z", "bernoulli"),
    "bambi_intercepts": ("y ~ x + (1 | group)", "gaussian"),
    "bambi_slopes": ("y ~ x + (x | group)", "gaussian"),
    "bambi_counts": ("count ~ x + (1 | group)", "poisson"),
}


def bambi_model(name, rows=400, groups=20):
    import bambi as bmb
    import pandas as pd

    rng = np.random.default_rng(0)
    group, (x, z) = rng.integers(groups, size=rows), rng.normal(size=(2, rows))
    levels, slopes = rng.normal(size=(2, groups))
    mean = 1 + levels[group] + (0.5 + 0.3 * slopes[group]) * x - 0.4 * z
    data = {"x": x, "z": z, "group": group.astype(str), "y": rng.normal(mean, 0.7)}
    data |= {"won": (rng.logistic(mean) > 1).astype(int), "count": rng.poisson(np.exp(mean / 2))}
    formula, family = FORMULAS[name]
    return bmb.Model(formula, pd.DataFrame(data), family=family)


def overhear_nutpie(own):
    """nutpie tells its time only to PyMC's bar."""
    from pymc import progress_bar

    manager = getattr(progress_bar, "NutpieProgressBarManager", None)
    if manager is None:
        return
    update = manager.update

    def noted(self, chains):
        seconds = sum(chain.runtime_ms for chain in chains) / 1000
        own["gradient"] = seconds / max(sum(chain.total_num_steps for chain in chains), 1)
        update(self, chains)

    manager.update = noted


def fit(name, sizes):
    import pymc as pm

    from benchmarks.published import pymc_model

    found, options = {}, json.loads(sizes) | {"random_seed": 0}
    overhear_nutpie(found)
    model = bambi_model(name) if name in FORMULAS else pymc_model(name)
    if options.get("draws") == 0:
        # pm.sample imports nutpie, if it can, to choose its sampler.
        for module in filter(importlib.util.find_spec, ("nutpie", "numpyro")):
            importlib.import_module(module)
        return found
    if name in FORMULAS and importlib.util.find_spec("nutpie"):
        # Bambi takes PyMC's own sampler unless it is told.
        options["inference_method"] = "nutpie"
    began = time.time()
    trace = model.fit(**options) if name in FORMULAS else pm.sample(model=model, **options)
    found["fit"] = time.time() - began
    stats, attrs = trace.sample_stats, trace.posterior.attrs
    if "perf_counter_diff" in stats:
        found["gradient"] = float(stats["perf_counter_diff"].sum() / stats["n_steps"].sum())
    draws = trace.posterior.sizes["draw"]
    return found | {
        "sampler": attrs["inference_library"],
        "sampling": attrs["sampling_time"] * draws / (draws + attrs["tuning_steps"]),
        "divergences": int(stats["diverging"].sum()),
        "draws": {site: x.values for site, x in trace.posterior.data_vars.items()},
    }


if __name__ == "__main__":
    name, file, sizes = sys.argv[1:4]
    Path(file).write_bytes(pickle.dumps(fit(name, sizes)))
    if "--exit" in sys.argv:
        # Only the fit was to be timed, so the command need not make its report.
        os._exit(0)
