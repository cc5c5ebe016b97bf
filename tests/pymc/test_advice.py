"""A PyMC model gets the findings that its NumPyro twin gets, with advice in PyMC's words."""

import inspect
import runpy

import jax
import numpy as np
import pymc as pm
import pytest
from numpyro.infer.util import constrain_fn, potential_energy

import leapwatch as lw
from leapwatch._compat.jax import enable_x64
from leapwatch._findings.shape.pymc_advice import non_centring
from leapwatch._model.model import Model
from leapwatch._report.phrases import split_code
from tests.models import diagnose, noise
from tests.models import pymc as models
from tests.pymc.runs import sampled


def report_on(model):
    return lw.diagnose(sampled(model), progress_bar=False)


@pytest.fixture(scope="module")
def funnel():
    return report_on(lw.from_pymc(models.schools()))


def report_on_twin(model):
    with enable_x64(False):
        return report_on(model)


def top(report):
    return report.findings[0].kind, report.findings[0].sites[0]


def test_a_funnel_is_found_as_in_numpyro(funnel):
    assert top(funnel) == top(report_on_twin(diagnose.schools)) == ("funnel", "theta")


def test_a_ridge_is_found_as_in_numpyro():
    ours, theirs = report_on(lw.from_pymc(models.trend())), report_on_twin(diagnose.trend)
    # The two sites have equal parts in this ridge, so chance decides which is named first.
    for finding in (ours.findings[0], theirs.findings[0]):
        assert (finding.kind, set(finding.sites)) == ("correlation", {"intercept", "slope"})
    assert ours.findings[0].fix.keys() == theirs.findings[0].fix.keys()


def test_a_healthy_model_gets_no_finding():
    model = lw.from_pymc(models.logistic(rows=100, columns=3))
    assert not lw.check(model).findings
    report = report_on(model)
    assert (report.findings, report.trustworthy) == ((), True)


def test_the_printed_line_takes_the_place_of_the_one_named_and_cures_the_funnel(funnel):
    (printed,) = [line for line in str(funnel).splitlines() if "pm.Deterministic" in line]
    number = int(funnel.findings[0].message.partition("in place of pymc.py:")[2].partition(",")[0])
    lines, names = inspect.getsource(models).splitlines(), {}
    lines[number - 1] = " " * 8 + printed
    exec("\n".join(lines), names)
    mcmc = sampled(lw.from_pymc(names["schools"]()), kernel={"target_accept_prob": 0.95})
    assert not lw.diagnose(mcmc).findings
    assert list(lw.to_arviz(mcmc).posterior["theta"]["school"].values) == models.SCHOOLS


SCRIPT = """
import pymc
with pymc.Model("sub", coords={{"g": [1, 2, 3]}}) as model:
    m, s = pymc.Normal("m"), pymc.HalfNormal("s")
    {}
    pymc.Normal("y", x, observed=[1, 2, 3])
"""


def built(path, statement):
    path.write_text(SCRIPT.format(statement), encoding="utf-8")
    return lw.from_pymc(runpy.run_path(str(path))["model"])


@pytest.mark.parametrize(
    ("statement", "centred"),
    [
        ('x = pymc.Normal("x", m - 1, s + 1, shape=3, initval=[1, 2, 3])', 0),
        ('x = 2 * pymc.StudentT(\n"x", 4, sigma=s * pymc.math.ones(3))', 0),
        ('x = pymc.LogNormal("x", mu=m, tau=s + 1, dims="g")', 0),
        ('x = pymc.Laplace("x", m + 1, s / 2, dims="g")', np.array([0, 0.5, 1])),
    ],
)
def test_a_rewritten_line_keeps_the_posterior(statement, centred, tmp_path):
    old = built(tmp_path / "vorher ü.py", statement)
    advice = non_centring("pymc", Model(old, (), {}).survey.sites, {"sub::x": centred}, "")
    new = built(tmp_path / "after.py", *split_code(advice)[1])
    rest = {"sub::m": 0.3, "sub::s": -0.4}

    def to_old(z):
        x = constrain_fn(new, (), {}, {**rest, "sub::x_offset": z}, True)["sub::x"]
        return jax.numpy.log(x) if "LogNormal" in statement else x

    @jax.jit
    def both(z):
        volume = jax.numpy.linalg.slogdet(jax.jacfwd(to_old)(z))[1]
        before = potential_energy(old, (), {}, {**rest, "sub::x": to_old(z)}) - volume
        return before, potential_energy(new, (), {}, {**rest, "sub::x_offset": z})

    np.testing.assert_allclose(*both(noise(0, 3)), rtol=1e-6)


def test_without_the_source_the_cure_is_a_reparam_that_runs():
    names = {"pm": pm, "np": np, **vars(models)}
    exec(inspect.getsource(models.schools), names)
    names["model"] = lw.from_pymc(names["schools"]())
    words, statements = split_code(report_on(names["model"]).findings[0].message)
    assert "pm.Deterministic" in words
    exec("\n".join(statements), names)
    mcmc = sampled(names["model"], kernel={"target_accept_prob": 0.95})
    assert not lw.diagnose(mcmc).findings
    assert lw.to_arviz(mcmc).posterior["theta"].dims == ("chain", "draw", "school")
