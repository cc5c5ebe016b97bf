"""nutpie's flat vectors, laid out by site."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._trace.nutpie import _pymc_places
from leapwatch._trace.reader import read_groups
from tests.models.traces import kinds, text
from tests.stored.other_samplers import GROUPS, MEANS, unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored")) / "nutpie"


def opened(path):
    with xr.open_datatree(path) as tree:
        return tree.load()


def test_each_site_gets_its_own_gradient_under_its_own_name(stored):
    groups = read_groups(stored / "shapes.nc")
    x, g = groups["unconstrained_posterior"], groups["gradients"]
    assert list(g) == ["grid", "beta_0", "beta", "größe_log", "chance"]
    assert g["beta"]["side"].values.tolist() == ["left", "middle", "right"]
    np.testing.assert_allclose(np.exp(x["größe_log"]), groups["posterior"]["größe_log"])
    for site, mean in {"grid": MEANS, "beta_0": 7, "beta": MEANS[0], "größe_log": MEANS[1]}.items():
        variance = (mean / 10) ** 2
        np.testing.assert_allclose(g[site], (mean - x[site]) / variance, atol=1e-9)
        # From draws and gradients together, nutpie finds a normal's variance exactly.
        np.testing.assert_allclose(groups["inverse_mass_matrix"][site][0], variance, rtol=1e-6)
    assert groups["warmup_gradients"].sizes["draw"] == 60


def test_a_stan_models_sites_are_found_from_their_draws(stored):
    groups = read_groups(stored / "stan.nc")
    x, g = groups["unconstrained_posterior"], groups["gradients"]
    assert list(g) == ["grid", "rows_of", "pair:1", "pair:2", "unconstrained_draw[12:17]"]
    for site in ("grid", "rows_of"):
        np.testing.assert_allclose(g[site], (MEANS - x[site]) / (MEANS / 10) ** 2, atol=1e-9)
    assert "grid[1, 2]" in lw.gradient_summary(stored / "stan.nc").index


def test_the_callers_trace_is_left_as_it_was(stored):
    trace = opened(stored / "funnel.nc")
    before = trace.copy(deep=True)
    assert text(lw.diagnose(trace)) == text(lw.diagnose(stored / "funnel.nc"))
    assert trace.identical(before)


def without_positions(path):
    trace = opened(path).drop_nodes("unconstrained_posterior")
    del trace["sample_stats"]["unconstrained_draw"]
    return trace


def test_gradients_alone_do_where_the_transform_is_known(stored):
    found, expected = map(
        read_groups, (without_positions(stored / "shapes.nc"), stored / "shapes.nc")
    )
    xr.testing.assert_allclose(*(g["unconstrained_posterior"] for g in (found, expected)))
    assert kinds(lw.diagnose(without_positions(stored / "funnel.nc")))[0] == "funnel"


def test_a_site_whose_position_is_lost_is_not_looked_at(stored):
    trace = without_positions(stored / "healthy.nc")
    assert 'the geometry of "share"' in text(lw.diagnose(trace))
    assert "store_unconstrained=True" in text(lw.diagnose(trace))
    assert list(lw.gradient_summary(trace).index) == ["level", "sigma"]


def test_a_zarr_store_has_its_sites_though_it_lacks_the_positions(stored):
    groups = read_groups(stored / "store.zarr")
    tau, theta = (groups["posterior"][site].values for site in ("tau", "theta"))
    np.testing.assert_allclose(groups["unconstrained_posterior"]["tau"], np.log(tau))
    expected = (np.array(GROUPS) - theta) / 25 - theta / tau[..., None] ** 2
    np.testing.assert_allclose(groups["gradients"]["theta"], expected)
    assert "stop_reason" not in groups["posterior"].attrs


def test_chains_that_were_stopped_early_give_the_draws_that_all_have(stored):
    trace = opened(stored / "healthy.nc")
    for group in trace.children.values():
        for variable in group.data_vars.values():
            variable.values[1, 200:] = np.nan if variable.dtype.kind == "f" else 0
    report = lw.diagnose(trace)
    assert not report.findings
    assert "2 chains of 200 draws (stopped early: not finished)" in text(report)


@given(
    st.dictionaries(
        st.sampled_from(["a", "a_0", "a_1", "a_2", "a_log__", "b_0", "b_1", "c d"]),
        st.sampled_from([(), (2,), (2, 3)]),
        min_size=1,
    )
)
def test_pymcs_labels_are_undone_whatever_the_names(shapes):
    labels = [
        name + f"_{'.'.join(map(str, index))}" * bool(index)
        for name, shape in shapes.items()
        for index in np.ndindex(shape)
    ]
    draws = {name: np.zeros((1, 1, *shape)) for name, shape in shapes.items()}
    places = _pymc_places(labels, draws)
    assert {name: where.shape for name, where in places.items()} == shapes
    assert sorted(np.concatenate([p.ravel() for p in places.values()])) == list(range(len(labels)))
