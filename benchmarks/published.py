"""The published models of ``../shared/corpus`` and the cases of ``../shared/cases.py``."""

import gzip
import inspect
import json
import runpy

import numpy as np
from scipy.special import expit

from benchmarks.harness import DATABASE

CORPUS, CASES = DATABASE.with_name("corpus"), DATABASE.with_name("cases.py")
CURED = "-cured"


def corpus_names():
    return sorted(folder.name for folder in CORPUS.iterdir() if folder.is_dir())


def _cases():
    return {name: f for name, f in runpy.run_path(str(CASES)).items() if inspect.isfunction(f)}


def case_names():
    names = []
    for name, case in _cases().items():
        names.append(name)
        if "cured" in inspect.signature(case).parameters:
            names.append(name + CURED)
    return names


def corpus_data(name):
    with gzip.open(CORPUS / name / "data.json.gz") as file:
        return json.load(file)


def pymc_model(name):
    return runpy.run_path(str(CORPUS / name / "model.py"))["make_model"](corpus_data(name))


def load(name):
    """A NumPyro model, and its arguments."""
    import leapwatch as lw

    if (CORPUS / name).is_dir():
        return lw.from_pymc(pymc_model(name)), ()
    case = _cases()[name.removesuffix(CURED)]
    return case(cured=True) if name.endswith(CURED) else case()


def _in_stans_terms(name, draws):
    """One model's translation keeps only the unconstrained form of what the reference lists."""
    if name != "hmm_example":
        return draws
    stays = {row: expit(draws[f"{row}_raw"]) for row in ("theta1", "theta2")}
    rows = {row: np.stack([p, 1 - p], axis=-1) for row, p in stays.items()}
    return rows | {"mu": np.cumsum(np.exp(draws["mu_raw"]), axis=-1)}


def worst_error(name, draws):
    """The largest error of a mean, in the reference's sds, or None if there is no reference."""
    file = CORPUS / name / "reference.json"
    if not file.exists():
        return None
    draws = _in_stans_terms(name, {site: np.asarray(value) for site, value in draws.items()})
    errors = []
    for label, moments in json.loads(file.read_text()).items():
        site, _, index = label.rstrip("]").partition("[")
        values = draws[site][:, int(index) - 1] if index else draws[site]
        errors.append(abs(values.mean() - moments["mean"]) / moments["sd"])
    return float(max(errors))
