"""The whole wait, from a built PyMC model to a verdict, in fresh processes. It needs nutpie.

Each fit has four chains of 1,000 draws. A sampler's own imports are part of its wait. Theirs is a
plain ``pm.sample``, and ours a tuned ``lw.MCMC`` and its diagnosis.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean

from benchmarks.harness import Table, heading, markdown
from benchmarks.published import CORPUS, corpus_data

MODELS = """
    arK dogs eight_schools_centered GLMM1_model gp_pois_regr irt_2pl losscurve_sislob radon_county
    rats_model surgical_model
""".split()  # noqa: SIM905
# Each is a ratio of two of a model's times, with the bounds that it should be within.
RATIOS = {
    "nutpie ÷ ours, both caches empty": ("nutpie", "ours", 2.5, None),
    "nutpie ÷ ours, run again": ("nutpie again", "ours again", 1.5, None),
    "ours after an edit to a prior ÷ ours run again": ("edited", "ours again", None, 1.1),
    "a refit on new data ÷ the first fit": ("refit", "fit", None, 0.1),
    "diagnose ÷ the first fit": ("diagnose", "fit", None, 0.15),
}


def build(name, data, is_edited=False):
    """The edit makes the model's first ``sigma`` a tenth larger."""
    source, scope = (CORPUS / name / "model.py").read_text(), {}
    if is_edited:
        source, count = re.subn(
            r"sigma=([\d.]+)", lambda found: f"sigma={1.1 * float(found[1])}", source, count=1
        )
        assert count
    exec(compile(source, "model.py", "exec"), scope)
    return scope["make_model"](data)


def with_rows_reversed(data):
    """Other arrays of the same shapes."""
    rows = max(len(each) for each in data.values() if isinstance(each, list))
    return {k: x[::-1] if isinstance(x, list) and len(x) == rows else x for k, x in data.items()}


def theirs(model):
    import pymc as pm

    began = time.perf_counter()
    pm.sample(model=model, chains=4, nuts_sampler="nutpie", random_seed=0)
    return {"whole": time.perf_counter() - began}


def ours(model):
    began = time.perf_counter()
    import jax
    from numpyro.infer import NUTS

    import leapwatch as lw

    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    mcmc = lw.MCMC(NUTS(lw.from_pymc(model)), tune=True, **sizes)
    mcmc.run(jax.random.key(0))
    fitted = time.perf_counter()
    is_trusted = lw.diagnose(mcmc).trustworthy
    ended = time.perf_counter()
    times = {"whole": ended - began, "fit": fitted - began, "diagnose": ended - fitted}
    return times | {"is_trusted": is_trusted}


def in_this_process(name, way):
    data = corpus_data(name)
    found = (theirs if way == "nutpie" else ours)(build(name, data, way == "edited"))
    if way == "twice":
        found["refit"] = ours(build(name, with_rows_reversed(data)))["fit"]
    print(json.dumps(found))


def in_a_process(name, way, caches):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"LEAPWATCH_CACHE": caches, "PYTENSOR_FLAGS": f"base_compiledir={caches}"}
    words = [sys.executable, "-m", "benchmarks.wait", "--once", way, name]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed as {way}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(name):
    with tempfile.TemporaryDirectory() as caches:
        found = {
            title: in_a_process(name, "nutpie", caches)["whole"]
            for title in ("nutpie", "nutpie again")
        }
    with tempfile.TemporaryDirectory() as caches:
        first = in_a_process(name, "twice", caches)
        found["ours"] = first.pop("whole")
        found["ours again"] = in_a_process(name, "ours", caches)["whole"]
        found["edited"] = in_a_process(name, "edited", caches)["whole"]
    return found | first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models of the corpus; ten by default")
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return in_this_process(*options.names, options.once)
    titles = "nutpie", "ours", "nutpie again", "ours again", "edited", "fit", "refit", "diagnose"
    heading("Seconds", "Model", *titles, "Trusted")
    rows = []
    for name in options.names or MODELS:
        rows.append(row := measure(name))
        markdown(name, *(f"{row[title]:.1f}" for title in titles), str(row["is_trusted"]))
    print()
    table = Table()
    for figure, (top, bottom, *bounds) in RATIOS.items():
        table.row(figure, geometric_mean(row[top] / row[bottom] for row in rows), *bounds)
    return int(table.missed)


if __name__ == "__main__":
    sys.exit(main())
