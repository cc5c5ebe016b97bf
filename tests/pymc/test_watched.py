"""Fits that PyMC and Bambi start themselves."""

import lzma
import pickle
import sys

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import leapwatch as lw
from tests import STORED
from tests.models import noise
from tests.models import pymc as models

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"draws": 300, "tune": 300, "chains": 2, "random_seed": 0, "progressbar": False}


def fit(model):
    return pm.sample(model=model, nuts_sampler="numpyro", compute_convergence_checks=False, **SIZES)


def test_a_watched_fit_and_an_earlier_one_get_advice_in_pymcs_words():
    model = models.schools()
    with lw.watch() as runs:
        trace = fit(model)
    ours = lw.to_arviz(runs[-1])
    assert ours.gradients["theta"].dims == ("chain", "draw", "school")
    np.testing.assert_allclose(ours.posterior["tau"], trace.posterior["tau"])
    for report in (lw.diagnose(runs[-1]), lw.diagnose(trace, model=model)):
        assert report.findings[0].sites[:2] == ("theta", "tau")
        assert "pm.Deterministic('theta'" in report.findings[0].message
    with pytest.raises(ValueError, match='no draws of "z"'):
        lw.diagnose(trace, model=models.hierarchy())


def test_tuning_cures_a_funnel_under_pm_sample():
    with lw.watch(tune=True) as runs:
        trace = fit(models.schools())
    assert 'Non-centre \\"theta' in lw.to_arviz(runs[-1]).posterior.attrs["tuning_changes"]
    assert float(trace.posterior["tau"].min()) < 0.1


def test_a_bambi_fit_has_the_draws_that_it_would_have_had():
    data = pd.DataFrame({"x": 5 + noise(0, 30), "y": noise(1, 30)})
    options = SIZES | {"chains": 1, "draws": 30, "tune": 30}
    options |= {"inference_method" if bmb.__version__ > "0.16" else "nuts_sampler": "numpyro"}
    model = bmb.Model("y ~ x", data)
    with lw.watch() as runs:
        watched = model.fit(**options)
    plain = model.fit(**options)
    for trace in (watched, lw.to_arviz(runs[-1])):
        np.testing.assert_allclose(trace.posterior["Intercept"], plain.posterior["Intercept"], 1e-6)


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11) or not pm.__version__.startswith("5.28"),
    reason="a pickle of a PyMC model needs the Python and the PyMC that made it",
)
def test_a_stored_fit_gives_its_draws_its_gradients_and_its_model():
    run = pickle.loads(lzma.decompress((STORED / "pymc_fit_format_3.pkl.xz").read_bytes()))
    trace = lw.to_arviz(run)
    assert trace.posterior["scale"].sum() == pytest.approx(46.43096058042042)
    loc, scale = trace.posterior["loc"], trace.posterior["scale"]
    np.testing.assert_allclose(trace.gradients["loc"], (-0.1 - 3 * loc) / scale**2 - loc / 9)
    assert run.timing.gradient.count > 100
    assert run.translated().library == "pymc"
