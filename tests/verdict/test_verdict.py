"""The verdict is earned: sound traces get True, and no way of spoiling one does."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._compat.arviz import groups_of, make_trace
from tests.models.pairs import chains
from tests.models.traces import kinds, text, trace

SHAPE = (4, 500)
# What each kind of source says of itself, and whether it has gradients.
SOURCES = {
    "ours": ({"sampler": "NUTS", "parameters": json.dumps(["scale", "x"])}, True),
    "Gibbs": ({"sampler": "HMCGibbs", "target_accept_prob": 0.8}, False),
    "PyMC": ({"inference_library": "pymc", "tuning_steps": 1000}, False),
    "unnamed": ({}, False),
}


def sound(seed=0, size=3, count=4, draws=500):
    z = chains(seed, size + 1, 0.1, count, draws)
    stats = {"diverging": np.zeros((count, draws), bool), "n_steps": np.full((count, draws), 7)}
    return {"scale": z[..., 0], "x": z[..., 1:]}, stats


def diagnosed(x, stats, source="ours", **more):
    attrs, has_gradients = SOURCES[source]
    g = {site: -x[site] for site in ("scale", "x")} if has_gradients else None
    return lw.diagnose(trace(x, g, stats=stats, **attrs | more))


def spoil(how, x, stats, chain, element, amount):
    """``amount`` runs from 0 for the mildest case to 1."""
    one, diverging = x["x"][chain, :, element], stats["diverging"]
    later = int((0.99 - 0.9 * amount) * len(one))
    match how:
        case "a chain shifted":
            x["x"][chain] += 1.5 + 10 * amount
        case "an element shifted":
            one += 1.5 + 10 * amount
        case "an element widened":
            one *= 4 + 10 * amount
        case "an element narrowed":
            one /= 5 + 100 * amount
        case "an element drifting":
            one += np.linspace(-3, 3, len(one)) * (1 + amount)
        case "a chain cut short":
            for site in x.values():
                site[chain, later:] = np.nan
        case "a chain frozen":
            for site in x.values():
                site[chain] = site[chain, 0]
        case "an element frozen in a chain":
            one[:] = round(amount)
        case "an element frozen everywhere":
            x["x"][..., element] = 0.25 + amount / 2
        case "one NaN":
            one[later] = np.nan
        case "one infinity":
            one[later] = np.inf
        case "divergences":
            diverging[chain, : 10 + int(100 * amount)] = True
        case "divergences in a second step":
            stats["diverging"] = np.stack([diverging, diverging], axis=2)
            stats["diverging"][chain, : 10 + int(100 * amount), 1] = True
        case "divergences missing":
            del stats["diverging"]
        case "divergences unreadable":
            stats["diverging"] = np.where(np.arange(len(one)) == later, np.nan, diverging)
        case "divergences as text":
            stats["diverging"] = diverging.astype(str)
        case _:
            raise AssertionError(how)


WAYS = [
    *(f"a chain {how}" for how in ("shifted", "cut short", "frozen")),
    *(f"an element {how}" for how in ("shifted", "widened", "narrowed", "drifting")),
    *(f"an element frozen {where}" for where in ("in a chain", "everywhere")),
    *(f"divergences{how}" for how in ("", " in a second step", " missing", " unreadable")),
    *("divergences as text", "one NaN", "one infinity"),
]
SEEDS, COUNTS = st.integers(0, 10**6), st.sampled_from([2, 4])


@settings(max_examples=25)
@given(SEEDS, st.integers(1, 30), st.sampled_from([1, 2, 4]), st.sampled_from(list(SOURCES)))
def test_a_sound_trace_is_trusted(seed, size, count, source):
    assert diagnosed(*sound(seed, size, count), source).trustworthy is True


@pytest.mark.parametrize("how", WAYS)
@settings(max_examples=8)
@given(SEEDS, COUNTS, st.sampled_from(list(SOURCES)), st.floats(0, 1))
def test_a_spoilt_trace_is_never_trusted(how, seed, count, source, amount):
    x, stats = sound(seed, 5, count)
    spoil(how, x, stats, seed % count, seed % 5, amount)
    assert diagnosed(x, stats, source).trustworthy is not True


def test_one_element_among_thousands_is_judged():
    x, stats = sound(size=3500, count=2, draws=400)
    # Each stretch of this one has the usual level and spread, but it dwells in its lower tail.
    one = x["x"][..., 3333]
    for own in one:
        own[:] = np.random.default_rng(0).normal(size=400)
        for stretch in own.reshape(10, 40):
            stretch.sort()
    report = diagnosed(x, stats, "unnamed")
    assert report.trustworthy is False
    assert '"x"[3333]' in report.summary[0]


def test_a_parameter_is_also_judged_in_the_users_units():
    x, stats = sound()
    groups = groups_of(trace(x, {k: -v for k, v in x.items()}, stats=stats, sampler="NUTS"))
    groups["posterior"] = np.exp(groups["posterior"])
    assert lw.diagnose(make_trace(groups, {})).trustworthy is True
    groups["posterior"]["x"].values[1, 7, 2] = np.inf
    assert '"x"[2] holds NaN or infinity' in lw.diagnose(make_trace(groups, {})).summary[0]


@pytest.mark.parametrize(
    "attrs", [{}, {"inference_library": "pymc"}, {"inference_library": "stan"}]
)
def test_independent_draws_from_an_approximation_are_not_vouched_for(attrs):
    x, _ = sound()
    report = lw.diagnose(trace(x, stats={"lp": x["scale"]}, **attrs))
    assert report.trustworthy is None
    assert "nothing says that they are a Markov chain's" in report.summary[0]
    assert "healthy" not in text(report)


def test_a_sampler_that_cannot_diverge_needs_no_count_of_divergences():
    x, _ = sound()
    assert lw.diagnose(trace(x, sampler="AIES")).trustworthy is True
    assert lw.diagnose(trace(x, inference_library="pymc", tuning_steps=9)).trustworthy is True


def test_the_divergences_of_two_steps_are_added_up():
    x, stats = sound()
    stats["diverging"] = np.broadcast_to(np.arange(500)[:, None] % [50, 100] == 0, (*SHAPE, 2))
    report = diagnosed(x, stats, "PyMC")
    assert (report.trustworthy, "60 divergences" in text(report)) == (False, True)


def test_a_derived_quantity_gets_a_finding_and_does_not_decide():
    x, stats = sound()
    x["root"] = np.where(np.arange(500)[:, None] % [1, 2] == 0, 1.0, np.nan) * x["x"][..., :2]
    x["constant"] = np.full(SHAPE, 2.5)
    report = diagnosed(x, stats)
    (finding,) = report.findings
    assert (finding.kind, finding.sites, finding.index) == ("nonfinite-value", ("root",), (1,))
    assert "in 50% of the draws" in finding.message
    assert (report.trustworthy, report.bottleneck) == (True, None)
    unsure = diagnosed(x, stats, "unnamed")
    assert (unsure.trustworthy, kinds(unsure)) == (None, ["nonfinite-value"])


@pytest.mark.parametrize("value", [0.0, 1.0, 2.5])
def test_a_constant_site_is_stuck_only_if_it_is_a_parameter(value):
    x, stats = sound()
    x["c"] = np.full(SHAPE, value)
    assert diagnosed(x, stats, parameters=json.dumps(list(x))).trustworthy is False
    assert diagnosed(x, stats, "PyMC").trustworthy is True
    assert diagnosed(x, stats | {"scaling": x["c"]}, "PyMC").trustworthy is None
    assert diagnosed(x, stats, "unnamed").trustworthy is None


def test_elements_that_the_support_fixes_need_not_move():
    x, stats = sound()
    x["factor"] = np.zeros((*SHAPE, 2, 2))
    x["factor"][..., 0, 0], x["factor"][..., 1, :] = 1, chains(9, 2, 0.1)
    assert diagnosed(x, stats, parameters=json.dumps(list(x))).trustworthy is True


def test_a_discrete_site_may_be_certain_of_some_elements_but_not_of_all():
    x, stats = sound()
    x["k"] = (chains(9, 2, 0.1) > [0, 99]).astype(int)
    assert diagnosed(x, stats, "Gibbs").trustworthy is True
    x["k"][:] = 0
    assert diagnosed(x, stats, "Gibbs").trustworthy is None


@pytest.mark.parametrize("seed", range(3))
def test_the_worst_of_many_sound_parameters_is_allowed_for(seed):
    z = chains(seed, 400, 0.55, 4, 500)
    report = diagnosed({"scale": z[..., 0], "x": z[..., 1:]}, sound()[1])
    assert (report.trustworthy, report.findings) == (True, ())
    assert "Among 400 parameters, chance gives such extremes" in text(report)


def test_one_slow_parameter_among_many_quick_ones_is_not_chance():
    x, stats = sound(size=400)
    x["x"][..., 7] = chains(1, 1, 0.72, 4, 500)[..., 0]
    report = diagnosed(x, stats)
    assert report.trustworthy is False
    assert report.summary[0].startswith('More draws are needed: the bulk ESS of "x"[7] is 3')


def test_as_many_draws_as_the_report_asks_for_are_enough():
    def with_draws(count):
        z = chains(0, 2, 0.8, 4, count)
        return diagnosed({"scale": z[..., 0], "x": z[..., 1:]}, sound(draws=count)[1])

    asked = re.fullmatch(r"More .*; about ([\d,]+) a chain should do\.", with_draws(500).summary[0])
    assert with_draws(int(asked[1].replace(",", ""))).trustworthy is True


def test_a_very_short_run_of_many_parameters_needs_draws_and_shows_no_bias():
    z = chains(0, 200, 0.5, 2, 60)
    report = diagnosed({"scale": z[..., 0], "x": z[..., 1:]}, sound(count=2, draws=60)[1])
    assert re.search(r"worst R-hat 1\.[1-9]", text(report))
    assert report.summary[0].startswith("More draws are needed")
