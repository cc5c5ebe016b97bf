import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

import leapwatch as lw
from leapwatch._inspection.points import given_positions
from leapwatch._inspection.target import Target
from leapwatch._model.arguments import numeric_arguments
from tests.models.check import X, Y, changed

HOLED = changed(X, 5, np.nan)


@dataclasses.dataclass(frozen=True)
class Survey:
    x: np.ndarray


def line(x):
    sample("ŷ", dist.Normal(sample("β", dist.Normal()) * np.asarray(x), 1), obs=Y)


@pytest.mark.parametrize(
    ("data", "label"),
    [
        (jnp.asarray(HOLED), "data"),
        (HOLED.tolist(), "data"),
        (pd.Series(HOLED, index=range(12, 0, -1)), "data"),
        (pd.DataFrame({"id": list("abcdefghijkl"), "x": HOLED}), "data['x']"),
        ({"a": ("text", 3, {"x": HOLED})}, "data['a'][2]['x']"),
        (Survey(HOLED), "data.x"),
    ],
)
def test_an_array_is_named_in_any_container(data, label):
    found = numeric_arguments(lambda size, key, data: None, (12, jax.random.key(0)), {"data": data})
    np.testing.assert_allclose(found[label], HOLED, rtol=1e-6)


def test_a_nan_is_followed_from_a_data_frame_to_its_site():
    frame = pd.DataFrame({"id": list("abcdefghijkl"), "größe": HOLED})
    (finding,) = lw.check(lambda data: line(data["größe"]), (), {"data": frame}).findings
    assert (finding.kind, finding.sites, finding.index) == ("bad-data", ("ŷ",), (5,))
    assert "Argument data['größe'][5] is NaN" in finding.message


def test_a_nan_that_reaches_no_site_is_not_blamed():
    (finding,) = lw.check(lambda unused, x: line(x), (changed(X, 1, np.nan), HOLED)).findings
    assert "x[5]" in finding.message
    assert "unused" not in finding.message


def test_a_row_missing_from_two_arguments_names_both():
    (finding,) = lw.check(lambda a, b: line(a + b), (HOLED, HOLED)).findings
    assert "a[5] is NaN" in finding.message
    assert "b[5] is NaN" in finding.message


def test_a_nan_that_the_model_closes_over_is_still_bad_data():
    (finding,) = lw.check(lambda: line(HOLED)).findings
    assert (finding.kind, finding.index) == ("bad-data", (5,))


def test_a_mask_does_not_excuse_a_nan_predictor():
    def model(x):
        with numpyro.handlers.mask(mask=np.arange(12) != 5):
            line(x)

    (finding,) = lw.check(model, (HOLED,)).findings
    assert (finding.kind, finding.index) == ("bad-data", (5,))
    assert re.search("A mask is not enough|masked value is still multiplied", finding.message)


SECRET = changed(np.ones(12), 4, -7391.0)


@pytest.mark.parametrize(
    "site",
    [
        lambda a, data: sample("y", dist.Exponential(a), obs=data),
        lambda a, data: sample("y", dist.Normal(a, data), obs=Y),
        lambda a, data: sample("y", dist.Normal(jnp.log(data * a / a)), obs=Y),
        lambda a, data: sample("y", dist.Normal((a * X)[np.abs(data).astype(int)]), obs=Y),
    ],
    ids=["observation", "parameter", "operand", "index"],
)
def test_a_report_gives_the_place_and_kind_of_a_bad_value_but_never_the_value(site):
    report = lw.check(lambda data: site(sample("a", dist.LogNormal()), data), (SECRET,))
    assert re.search("negative|out of bounds", report.findings[0].message)
    assert not re.search(r"7[,.]?39", report.to_json())


def far_fault():
    sample("other", dist.Normal().expand([2]))
    reach = numpyro.deterministic("reach", 1e4 - sample("size", dist.LogNormal()))
    numpyro.factor("room", jnp.log(reach))


@pytest.mark.parametrize(
    ("points", "sizes"),
    [
        ({"size": 20_000}, [2e4]),
        ([{"size": 1.0}, {"size": 2e4}], [1, 2e4]),
        (
            {"size": np.array([1, 2e4, 3]), "other": np.ones((3, 2)), "reach": np.ones(3)},
            [1, 2e4, 3],
        ),
        ({"size": np.array([[1, 2e4], [3e4, 4]])}, [1, 2e4, 3e4, 4]),
    ],
)
def test_points_are_constrained_values_in_any_of_the_usual_layouts(points, sizes):
    positions = given_positions(Target(far_fault, (), {}), points, np.random.default_rng(0))
    np.testing.assert_allclose(np.exp(positions)[:, -1], sizes, rtol=1e-5)


def test_a_fault_at_a_given_point_is_found():
    (finding,) = lw.check(far_fault, points=[{"size": 1.0}, {"size": 2e4}]).findings
    assert (finding.kind, finding.sites) == ("nonfinite-value", ("room",))
    assert "1 of 2 points given" in finding.message


def test_a_point_outside_the_support_is_a_finding():
    (finding,) = lw.check(far_fault, points={"size": -1.0}).findings
    assert finding.sites == ("size",)
    assert "outside the support of LogNormal" in finding.message


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"points": {"sise": 1.0}}, ValueError, "sise.*latent sites are.*size"),
        ({"points": {"other": np.ones(3)}}, ValueError, r"its shape is \(2,\)"),
        ({"points": {"other": np.ones((3, 2)), "size": np.ones(4)}}, ValueError, "as many draws"),
        ({"points": [1.0]}, TypeError, "dict of values"),
        ({"model_args": np.ones(3)}, TypeError, r"model_args=\(x,\)"),
        ({"model_args": {"x": X}}, TypeError, "use model_kwargs"),
        ({"init_strategy": "median"}, TypeError, "init_to_median"),
        ({"rng_key": 3}, TypeError, r"jax.random.key\(0\)"),
    ],
)
def test_a_mistake_in_the_call_is_explained(options, error, words):
    with pytest.raises(error, match=words):
        lw.check(far_fault, **options)


def test_a_kernel_is_not_taken_for_a_model():
    with pytest.raises(TypeError, match="not NUTS"):
        lw.check(numpyro.infer.NUTS(far_fault))


@pytest.mark.parametrize(
    ("x", "words"),
    [(pd.Series(X), "is a Series"), (list(X), "is a list"), (X.astype(object), "has dtype object")],
)
def test_an_argument_that_jax_cannot_compute_with_is_pointed_out(x, words):
    with pytest.raises(TypeError) as caught:
        lw.check(lambda data: sample("slope", dist.Normal()) * data["x"], ({"x": x},))
    assert f"data['x'] {words}" in caught.value.__notes__[-1]


def test_a_model_with_nothing_to_sample_is_explained():
    with pytest.raises(ValueError, match="no continuous latent site"):
        lw.check(lambda: sample("y", dist.Normal(), obs=1.0))


def test_old_and_new_keys_choose_the_same_points():
    def model():
        sample("y", dist.Normal(0, sample("sd", dist.Uniform(-1, 1))), obs=0.5)

    keys = jax.random.PRNGKey(1), jax.random.key(1), jax.random.key(2)
    old, new, other = (lw.check(model, rng_key=key) for key in keys)
    assert old == new != other
