"""Each finding of `diagnose`, on traces whose faults are put there by hand."""

import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._compat.arviz import groups_of, make_trace
from tests.models import noise
from tests.models.traces import CALM, hierarchy, kinds, normal, ridge, slow, text, timing, trace

SHAPE = (4, 300)
ABC = ("a", "b", "c")


def steps(count):
    return {"n_steps": np.full(SHAPE, count)}


def each_chain(**masses):
    return {site: np.full(4, mass, float) for site, mass in masses.items()}


def test_a_healthy_run_has_no_findings_and_no_bottleneck():
    report = lw.diagnose(trace(*normal(np.eye(5)), stats=steps(7), timing=timing(2e-6)))
    assert (report.findings, report.bottleneck) == ((), None)


def test_the_report_opens_with_the_time_and_the_product():
    x = {"x": np.repeat(normal(np.eye(1), draws=75)[0]["x"], 4, axis=1)}
    report = lw.diagnose(trace(x, stats=steps(10), timing=timing(5e-6, sampling=3)))
    assert report.summary[1] == "4.0 s in all: compiling 1.0 s, sampling 3.0 s."
    total, _, _, _, _, _, each, _, _, _, _, count = report.summary[2].split()[:12]
    assert (each, float(total)) == ("5.0", pytest.approx(5 * float(count), rel=0.02))
    assert float(count) == pytest.approx(40, rel=0.25)


def test_a_frozen_chain_is_named_and_left_out_of_the_other_statistics():
    x, g = normal(np.eye(3), ABC)
    for site in ABC:
        x[site][2], g[site][2] = 0.5, 1e6 if site == "b" else 1
    (finding,) = lw.diagnose(trace(x, g)).findings
    assert (finding.kind, finding.chains, finding.sites) == ("stuck-chain", (2,), ("b",))
    assert finding.fix["init_strategy"].keywords["values"]["a"] == x["a"][0, -1]


@pytest.mark.parametrize("value", [0.0, 1.0, 0.1])
@pytest.mark.parametrize("chains", [1, 4])
def test_chains_frozen_on_one_value_never_pass(value, chains):
    report = lw.diagnose(trace({"x": np.full((chains, 100), value)}))
    assert kinds(report) == ["stuck-chain"]


def test_a_collapsed_step_size_is_a_stuck_chain():
    step = np.full(SHAPE, 0.5)
    step[1] = 1e-6
    (finding,) = lw.diagnose(trace(*normal(np.eye(2)), stats={"step_size": step})).findings
    assert (finding.kind, finding.chains) == ("stuck-chain", (1,))


def test_one_site_that_nothing_updates_is_stuck_though_its_chain_moves():
    x = {**normal(np.eye(2))[0], "forgotten": np.full(SHAPE, 0.3)}
    assert '"forgotten" is constant' in lw.diagnose(trace(x)).summary[0]
    report = lw.diagnose(trace(x, parameters='["x", "forgotten"]'))
    assert (report.findings[0].kind, report.findings[0].sites) == ("stuck-chain", ("forgotten",))
    assert "R-hat undefined" in text(report)


def test_constants_by_design_are_not_stuck():
    x, _ = normal(np.eye(2))
    factor = np.zeros((*SHAPE, 2, 2))
    factor[..., 0, 0], factor[..., 1, :] = 1, x["x"]
    coin = np.arange(300) % 2 * np.ones(SHAPE, int)
    sites = {"factor": factor, "certain": np.full(SHAPE, 3), "coin": coin}
    assert not lw.diagnose(trace(sites)).findings


def test_a_deterministic_site_gets_its_own_finding_and_does_not_fail_the_sampler():
    x, g = normal(np.eye(1), ["a"])
    x["derived"] = np.full(SHAPE, np.nan)
    report = lw.diagnose(trace(x, g, stats=CALM, mass=each_chain(a=1), sampler="NUTS"))
    assert (kinds(report), report.trustworthy) == (["nonfinite-value"], True)
    assert not lw.diagnose(trace(x, g, stats=CALM)).trustworthy


@pytest.mark.parametrize("with_gradients", [True, False])
def test_quantised_draws_are_a_precision_finding(with_gradients):
    x, g = normal(np.eye(3))
    x["x"] = (x["x"] + [0, 1e7, 0]).astype(np.float32)
    report = lw.diagnose(trace(x, g if with_gradients else None))
    top = report.findings[0]
    assert (top.kind, top.sites, top.index) == ("precision", ("x",), (1,))
    assert report.bottleneck == "code"
    assert "enable_x64" in top.message


def test_a_stored_nan_gradient_is_reported():
    x, g = normal(np.eye(3))
    g["x"][1, 5, 2] = np.nan
    (finding,) = lw.diagnose(trace(x, g)).findings
    assert (finding.kind, finding.index, finding.chains) == ("nonfinite-gradient", (2,), (1,))


def test_a_ridge_gets_a_dense_block_of_just_its_sites():
    report = lw.diagnose(trace(*normal(ridge(), ABC)))
    (finding,) = report.findings
    assert (finding.kind, report.bottleneck) == ("correlation", "geometry")
    assert finding.fix == {"dense_mass": [("a", "b")]}
    assert "dense_mass=[('a', 'b')]" in finding.message


def test_a_mild_correlation_is_no_finding():
    assert not lw.diagnose(trace(*normal(ridge(0.8), ABC))).findings


def test_no_saving_is_promised_to_a_run_that_is_cheap_already():
    assert not lw.diagnose(trace(*normal(ridge(), ABC), stats=steps(7))).findings


def test_a_ridge_too_small_for_numpyros_regularisation_gets_a_ready_matrix():
    covariance = ridge(sds=(1e-3, 1e-3, 2))
    (finding,) = lw.diagnose(trace(*normal(covariance, ABC))).findings
    matrices = finding.fix["inverse_mass_matrix"]
    assert finding.fix["adapt_mass_matrix"] is False
    np.testing.assert_allclose(matrices["a", "b"], covariance[:2, :2], rtol=1e-4)
    np.testing.assert_allclose(matrices["c",], [4], rtol=1e-4)


def test_an_unnamed_position_gets_one_matrix_in_the_order_of_its_leaves():
    covariance = ridge(sds=1e-3 * np.arange(1, 13))
    names = [f"Param:{i}" for i in range(12)]
    (finding,) = lw.diagnose(trace(*normal(covariance, names))).findings
    assert finding.fix["dense_mass"] is True
    np.testing.assert_allclose(finding.fix["inverse_mass_matrix"], covariance, rtol=1e-4)


def test_a_dense_block_that_works_is_kept_and_not_advised_again():
    covariance = np.kron(np.eye(2), ridge(sds=(1, 1)))
    dense = (["a", "b"], np.tile(covariance[:2, :2], (4, 1, 1)))
    mass = each_chain(a=1, b=1, c=1, d=1)
    (finding,) = lw.diagnose(trace(*normal(covariance, "abcd"), mass=mass, dense=dense)).findings
    assert set(finding.sites) == {"c", "d"}
    assert finding.fix == {"dense_mass": [("c", "d"), ("a", "b")]}


def test_a_dense_block_blunted_by_regularisation_is_a_scale_finding():
    covariance = ridge(sds=(1e-3, 1e-3, 1))
    dense = (list(ABC), np.tile(covariance + 1e-5 * np.eye(3), (4, 1, 1)))
    mass = each_chain(a=1.1e-5, b=1.1e-5, c=1)
    (finding,) = lw.diagnose(trace(*normal(covariance, ABC), mass=mass, dense=dense)).findings
    assert finding.kind == "scale"
    assert "NumPyro adds 1e-05" in finding.message
    np.testing.assert_allclose(finding.fix["inverse_mass_matrix"][ABC], covariance, atol=1e-8)


def test_a_ridge_among_many_parameters_is_found_but_gets_no_matrix_of_them_all():
    covariance = np.eye(120)
    covariance[70, 90] = covariance[90, 70] = 0.9999
    (finding,) = lw.diagnose(trace(*normal(covariance, chains=2))).findings
    assert (finding.kind, finding.fix) == ("correlation", {})
    assert '"x"[70]' in finding.message
    assert '"x"[90]' in finding.message


def test_a_wrong_mass_is_found_in_the_chain_that_has_it():
    mass = each_chain(a=1, b=100, c=1)
    mass["b"][3] = 0.01
    (finding,) = lw.diagnose(trace(*normal(np.diag([1, 100, 1]), ABC), mass=mass)).findings
    assert (finding.kind, finding.sites, finding.chains) == ("scale", ("b",), (3,))
    assert "100× too short" in finding.message
    np.testing.assert_allclose(finding.fix["inverse_mass_matrix"][ABC], [1, 100, 1])


def test_a_site_without_gradients_keeps_its_adapted_mass_in_the_fix():
    x, g = normal(np.diag([1, 1e4, 9]), ABC)
    del g["c"]
    report = lw.diagnose(trace(x, g, mass=each_chain(a=1, b=1, c=7)))
    np.testing.assert_allclose(report.findings[0].fix["inverse_mass_matrix"][ABC], [1, 1e4, 7])
    assert 'the geometry of "c" (no gradients)' in text(report)


@pytest.mark.parametrize("size", [1, 6])
def test_a_funnel_without_divergences_names_the_members_then_their_scale(size):
    (finding,) = lw.diagnose(trace(*hierarchy(size=size))).findings
    assert (finding.kind, finding.sites[:2]) == ("funnel", ("theta", "log_tau"))
    assert "{'theta': LocScaleReparam(0)}" in finding.message


def test_a_well_known_scale_makes_no_funnel():
    assert not lw.diagnose(trace(*hierarchy(spread=0.2))).findings


def test_a_funnel_in_each_element_is_found():
    u, z = np.random.default_rng(0).normal(size=(2, *SHAPE, 60))
    x, g = {"local": u, "beta": np.exp(u) * z}, {"local": z**2 - 1 - u, "beta": -z / np.exp(u)}
    top = lw.diagnose(trace(x, g)).findings[0]
    assert (top.kind, top.sites[:2]) == ("funnel", ("beta", "local"))
    assert f'"local"[{top.index[0]}] is low' in top.message


def test_a_banana_is_cured_at_the_site_that_follows_the_curve():
    a, z = np.random.default_rng(0).normal(size=(2, *SHAPE))
    x, g = {"a": a, "b": a**2 + 0.1 * z}, {"a": 20 * a * z - a, "b": -10 * z}
    top = lw.diagnose(trace(x, g)).findings[0]
    assert top.sites[0] == "b"
    assert "curved" in top.message


def test_a_missing_tail_is_bias():
    x, g = normal(np.eye(3), ABC)
    x["b"] = np.abs(x["b"])
    g["b"] = -x["b"]
    report = lw.diagnose(trace(x, g))
    assert (kinds(report), report.findings[0].sites, report.bottleneck) == (["bias"], ("b",), None)


def test_a_gradient_of_the_wrong_size_is_bias():
    x, g = normal(np.eye(3))
    g["x"] = g["x"] * [1, 1, 0.5]
    (finding,) = lw.diagnose(trace(x, g)).findings
    assert (finding.kind, finding.index) == ("bias", (2,))


def test_autocorrelation_is_poor_mixing_of_unknown_cause_and_not_bias():
    x = np.stack([slow(0.95, seed=seed) for seed in range(10)], axis=2)
    (finding,) = lw.diagnose(trace({"x": x}, {"x": -x})).findings
    assert finding.kind == "poor-mixing"
    assert "Cause unknown" in finding.message


def test_one_chain_that_drifts_mixes_poorly():
    x = normal(np.eye(1), "a", chains=1)[0]["a"] + np.linspace(0, 5, 300)
    report = lw.diagnose(trace({"a": x}))
    assert kinds(report) == ["poor-mixing"]
    assert "undefined" not in text(report)


def test_chains_in_separate_modes_are_not_a_ridge():
    x, g = normal(np.eye(2))
    x["x"][:2] += 30
    (finding,) = lw.diagnose(trace(x, g, mass={"x": np.ones((4, 2))})).findings
    assert finding.kind == "poor-mixing"
    assert "separate modes" in finding.message


@pytest.mark.parametrize("seed", range(4))
def test_modes_are_told_by_where_they_lie_though_their_widths_differ_too(seed):
    side, x = noise(seed, *SHAPE), noise(seed + 4, *SHAPE, 40)
    side[:2] += 40
    x[:2] /= 200
    (finding,) = lw.diagnose(trace({"side": side, "x": x}, stats=CALM)).findings
    assert 'separate modes of "side"' in finding.message


def test_the_depth_limit_is_reported_only_where_nothing_explains_it():
    stats = {"reached_max_treedepth": np.ones(SHAPE, bool)}
    (finding,) = lw.diagnose(trace(*normal(np.eye(3)), stats=stats, max_tree_depth=4)).findings
    assert (finding.kind, finding.fix) == ("max-depth", {"max_tree_depth": 10})
    assert kinds(lw.diagnose(trace(*normal(ridge()), stats=stats))) == ["correlation"]


def test_divergences_come_before_slowness_and_a_trace_alone_advises_no_smaller_step():
    x, g = normal(ridge(), ABC)
    report = lw.diagnose(trace(x, g, stats={"diverging": x["c"] > 1.5}))
    assert kinds(report) == ["divergences", "correlation"]
    assert (report.findings[0].sites, report.findings[0].fix) == (("c",), {})
    assert '"c" is high' in text(report)
    assert "target_accept_prob" not in text(report)


def test_a_rare_divergence_is_counted_but_is_no_finding():
    diverging = np.zeros(SHAPE, bool)
    diverging[0, 7] = True
    report = lw.diagnose(trace(*normal(np.eye(2)), stats={"diverging": diverging}))
    assert not report.findings
    assert "1 divergence." in text(report)


def test_thinned_out_divergences_and_gradients_are_counted():
    stats = {"n_divergences": np.ones(SHAPE, int), "diverging": np.zeros(SHAPE, bool)}
    report = lw.diagnose(trace(*normal(np.eye(2)), stats=stats | steps(100), thinning=10))
    assert "1,200 transitions diverged (10%)" in text(report)
    assert float(report.summary[1].split()[0].replace(",", "")) == pytest.approx(1000, rel=0.2)


@pytest.mark.parametrize(
    ("spent", "gradients", "expected"),
    [
        (timing(1e-3, sampling=60), 7, "code"),
        (timing(1e-3, sampling=2), 7, None),
        (timing(8e-6, sampling=60), 7, None),
        (timing(1e-3, sampling=60), 1000, "geometry"),
        (timing(1e-6, sampling=0.3, compile=1.7), 7, None),
        (timing(1e-6, sampling=5, compile=60), 7, "compile"),
        (timing(1e-3, sampling=600, compile=60), 7, "code"),
    ],
)
def test_the_bottleneck_needs_a_large_share_and_a_long_wait(spent, gradients, expected):
    report = lw.diagnose(trace(*normal(np.eye(2)), stats=steps(gradients), timing=spent))
    assert (report.findings, report.bottleneck) == ((), expected)


def test_many_findings_print_in_under_25_lines_and_names_stay_text():
    x, g = hierarchy()
    names = {"theta": "<b>θ&$x$", "log_tau": "τ\x1b[2J", "mu": "µ" * 80}
    x, g = ({names[site]: a for site, a in group.items()} for group in (x, g))
    more = normal(ridge(0.99999), ABC, seed=1)
    x, g = x | more[0], g | more[1]
    x["c"] = np.abs(x["c"])
    g["c"] = -x["c"]
    stats = {"diverging": x["c"] > 2}
    report = lw.diagnose(trace(x, g, stats=stats, timing=timing(1e-5), sampler="NUTS"))
    assert kinds(report) == ["funnel", "divergences", "bias", "correlation"]
    assert len(str(report).splitlines()) < 25
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;θ&amp;<span>$</span>x" in report._repr_html_()


def test_memory_does_not_grow_with_the_square_of_the_dimension():
    size = 10_000
    x = np.random.default_rng(0).normal(size=(2, 50, size)).astype(np.float32)
    source = trace({"x": x}, {"x": -x}, mass={"x": np.ones((2, size))})
    tracemalloc.start()
    lw.diagnose(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size**2


@settings(max_examples=15)
@given(st.lists(st.floats(-6, 6), min_size=3, max_size=3), st.integers(0, 2**31))
def test_units_neither_make_nor_hide_a_ridge(exponents, seed):
    sds = 10.0 ** np.array(exponents)
    assert not lw.diagnose(trace(*normal(ridge(0, sds), ABC, seed=seed))).findings
    (finding,) = lw.diagnose(trace(*normal(ridge(0.999, sds), ABC, seed=seed))).findings
    assert (finding.kind, set(finding.sites)) == ("correlation", {"a", "b"})


@settings(max_examples=60)
@given(
    st.integers(1, 3),
    st.sampled_from([0, 1, 3, 9, 10, 11, 49, 50, 60]),
    st.sampled_from([0.0, 1.0, 1e30, 1e-30, np.nan, np.inf]),
    st.sampled_from([np.s_[:], np.s_[0], np.s_[..., 0], np.s_[0, :1, 0], np.s_[:, 1:]]),
    st.sampled_from(["x", "g", "both"]),
)
def test_any_damage_to_a_trace_still_gives_a_short_report(chains, draws, value, where, part):
    x, g = ({"x": a["x"].astype(np.float32)} for a in normal(ridge(), chains=chains, draws=draws))
    for arrays in {"x": [x], "g": [g], "both": [x, g]}[part]:
        arrays["x"][where] = value
    stats = {"diverging": np.ones((chains, draws), bool), "n_steps": np.full((chains, draws), 63)}
    report = lw.diagnose(trace(x, g, stats=stats, mass={"x": np.ones((chains, 3))}))
    assert len(str(report).splitlines()) < 25
    assert ("a chain needs 10" in text(report)) == (draws < 10)
    if draws >= 10 and not np.isfinite(value):
        assert report.findings[0].kind.startswith("nonfinite")


def test_the_table_gives_each_parameters_statistics():
    x, g = normal(ridge(0.6, sds=(2, 2, 5)), draws=2000)
    table = lw.gradient_summary(trace(x, g, mass={"x": np.full((4, 3), 3.0)}))
    assert list(table.index) == ["x[0]", "x[1]", "x[2]"]
    expected = {
        "sd": [2, 2, 5],
        "grad_sd": [0.625, 0.625, 0.2],
        "sd_product": [1.25, 1.25, 1],
        "inv_mass": 3,
        "best_inv_mass": [3.2, 3.2, 25],
    }
    for column, values in expected.items():
        np.testing.assert_allclose(table[column], values, rtol=0.05)
    pairs = zip(x["x"].reshape(-1, 3).T, g["x"].reshape(-1, 3).T, strict=True)
    np.testing.assert_allclose(table["cov"], [np.cov(*pair, ddof=0)[0, 1] for pair in pairs])
    errors = table["grad_sd"] / np.sqrt(8000)
    np.testing.assert_allclose(table["z_grad_mean"], table["grad_mean"] / errors, rtol=0.1)


def test_the_table_selects_sites_and_names_those_it_has():
    source = trace(*normal(np.eye(3), ABC))
    assert list(lw.gradient_summary(source, ["c", "a"]).index) == ["c", "a"]
    assert list(lw.gradient_summary(source, "b").index) == ["b"]
    with pytest.raises(ValueError, match=r"\['z'\], but the sites with a gradient are"):
        lw.gradient_summary(source, "z")
    with pytest.raises(ValueError, match="no gradients"):
        lw.gradient_summary(trace(normal(np.eye(1))[0]))


def test_the_report_opens_with_whether_the_draws_can_be_trusted():
    assert lw.diagnose(trace(*normal(np.eye(3)))).trustworthy is None
    good = lw.diagnose(trace(*normal(np.eye(3)), stats=CALM))
    assert (good.trustworthy, good.summary[0]) == (True, "The draws can be trusted.")
    assert lw.diagnose(trace(*normal(np.eye(3), draws=20))).trustworthy is None
    assert lw.diagnose(trace(*normal(ridge(), ABC), stats=CALM)).trustworthy


def test_a_low_ess_is_distrusted_whatever_the_bottleneck():
    x = slow(0.7)
    report = lw.diagnose(trace({"a": x}, {"a": -x}, timing=timing(1e-6, compile=60)))
    assert (report.trustworthy, report.bottleneck) == (False, "compile")
    assert re.match(r"More draws are needed: .*bulk ESS of .a. is \d+, where 400", text(report))


def test_chains_that_differ_a_little_are_distrusted():
    x, _ = normal(np.eye(1), "a", draws=3000)
    x["a"][0] += 0.6
    report = lw.diagnose(trace(x))
    assert report.trustworthy is False
    assert "worst R-hat 1.03" in " ".join(report.summary)
    x["a"][0] += 0.3
    assert re.search(r'R-hat is 1.0[67] for "a"', lw.diagnose(trace(x)).summary[0])


def test_an_energy_that_hardly_moves_is_a_finding_and_a_doubt():
    x, g = normal(np.eye(3), ABC, draws=3000)
    energy = np.apply_along_axis(np.convolve, 1, x["b"], np.ones(9), "same")
    report = lw.diagnose(trace(x, g, stats={"energy": energy}))
    assert [(f.kind, f.sites) for f in report.findings] == [("low-energy", ("b",))]
    assert report.trustworthy is False


def test_a_curved_ridge_is_promised_no_dense_mass():
    a, z = np.random.default_rng(0).normal(size=(2, *SHAPE))
    x = {"a": a, "b": a + 0.1 * a**2 + 0.003 * z}
    g = {"a": (1 + 0.2 * a) * z / 0.003 - a, "b": -z / 0.003}
    report = lw.diagnose(trace(x, g))
    assert "curved" in text(report)
    assert not any(finding.fix for finding in report.findings)


def test_a_jump_that_biases_the_gradients_gets_no_deeper_trees():
    x, g = normal(np.eye(3))
    stats = {"reached_max_treedepth": np.ones(SHAPE, bool)}
    assert kinds(lw.diagnose(trace(x, {"x": g["x"] + [0, 0, 1]}, stats=stats))) == ["bias"]


def test_divergences_of_chains_lost_through_bad_scaling_come_after_their_cause():
    x = {"a": 1e3 * slow(0.99), "b": slow(0.1, seed=1)}
    g = {"a": -x["a"] / 1e6, "b": -x["b"]}
    report = lw.diagnose(trace(x, g, mass=each_chain(a=1, b=1), stats={"diverging": x["b"] > 2}))
    assert kinds(report) == ["scale", "divergences"]
    assert "Cure the scale finding first" in text(report)


def test_a_position_is_quoted_in_the_users_units():
    x, g = normal(np.eye(1), "a")
    x["a"] = 0.01 * x["a"] + np.log([[5], [5], [70], [70]])
    groups = groups_of(trace(x, g))
    groups["posterior"] = np.exp(groups["posterior"])
    said = text(lw.diagnose(make_trace(groups, {})))
    assert "chains 0 and 1 at 5 and chains 2 and 3 at 70" in said


def test_without_a_model_a_cause_is_called_a_guess():
    assert "A guess" in lw.diagnose(trace(*hierarchy())).findings[0].message
    x = (1e12 * np.cumsum(np.abs(slow(0)), axis=1)).astype(np.float32)
    report = lw.diagnose(trace({"a": x}, {"a": 0 * x}))
    assert report.findings[0].kind == "improper"
    assert "A guess" in text(report)
    assert "enable_x64" not in text(report)


def test_among_very_many_parameters_the_one_that_mixes_badly_is_still_measured():
    x = np.random.default_rng(0).normal(size=(*SHAPE, 500))
    x[..., 321] = slow(0.97)
    assert lw.diagnose(trace({"x": x})).findings[0].index == (321,)


@pytest.mark.parametrize(
    ("arrays", "settings", "expected"),
    [
        (hierarchy(), {"sampler": "NUTS"}, True),
        (normal(ridge()), {"sampler": "HMC"}, True),
        (hierarchy(), {"sampler": "NUTS", "model_library": "pymc"}, True),
        (hierarchy(), {"sampler": "NUTS", "tuned": 1}, False),
        (hierarchy(), {"sampler": "BarkerMH"}, False),
        (hierarchy(), {"sampler": "blackjax.nuts"}, False),
        (hierarchy(), {}, False),
        (normal(np.eye(2)), {"sampler": "NUTS"}, False),
        (({"a": slow(0.95)}, {"a": -slow(0.95)}), {"sampler": "NUTS"}, False),
    ],
)
def test_the_report_points_to_tune_only_where_it_can_help(arrays, settings, expected):
    report = lw.diagnose(trace(*arrays, **settings))
    assert ("Try lw.MCMC(..., tune=True)" in text(report)) == expected


def test_a_fault_in_the_model_is_not_left_to_tune():
    x, g = normal(np.eye(2))
    g["x"][0, 0, 0] = np.nan
    report = lw.diagnose(trace(x, g, stats={"diverging": x["x"][..., 1] > 1}, sampler="NUTS"))
    assert kinds(report) == ["nonfinite-gradient", "divergences"]
    assert "tune=True" not in text(report)


def test_gradients_in_tuned_coordinates_are_said_to_be():
    settings = {"sampler": "NUTS", "tuned": 1}
    assert "recentred" not in text(lw.diagnose(trace(*normal(np.eye(2)), **settings)))
    report = lw.diagnose(trace(*normal(np.eye(2)), **settings, gradient_space="tuned"))
    assert "recentred" in text(report)
