"""The table and the resolver, on outcomes that are made by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._findings import resolver
from leapwatch._findings.detector import Effect
from leapwatch._findings.evidence import Stage
from leapwatch._findings.outcome import PASSED, Failed, Lacking, NotRun
from leapwatch._findings.resolver import resolve
from leapwatch._findings.table import TABLE
from leapwatch._report.phrasebook import Draft, Phrasebook
from leapwatch._report.report import Kind
from tests.models.traces import CALM, normal, ridge, text, timing, trace

ROWS = {row.name: row for row in TABLE}
DECIDING = [row.name for row in TABLE if row.decides]


def resolved(**outcomes):
    given = {ROWS[name.replace("_", " ")]: outcome for name, outcome in outcomes.items()}
    return resolve(dict.fromkeys(TABLE, PASSED) | given, Phrasebook())


def failed(kind, *sites, is_cause=True, **draft):
    return Failed(Draft(kind, "Evidence.", sites, **draft), is_cause=is_cause)


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


def test_rows_have_their_own_names_and_refer_only_to_rows():
    assert len(ROWS) == len(TABLE)
    for row in TABLE:
        assert {*row.explains, *row.explains_locally, *row.causes} <= ROWS.keys(), row.name


def test_a_row_that_biases_the_draws_never_runs_before_sampling_alone():
    assert all(Stage.DIAGNOSE in row.stages for row in TABLE if row.decides)


@pytest.mark.parametrize("name", DECIDING)
def test_a_requirement_that_was_not_tested_is_not_met(name):
    assert resolved().verdict.trustworthy is True
    assert resolved(**{name: NotRun("it was skipped")}).verdict.unknown == ("it was skipped",)
    assert resolved(**{name: Failed(reason="it failed")}).verdict.trustworthy is False


def test_what_the_source_lacks_is_named_and_does_not_decide():
    found = resolved(funnel=Lacking("geometry"), bias=Lacking("geometry"))
    assert (found.lacking, found.verdict.trustworthy) == (("geometry",), True)


@given(st.sets(st.sampled_from(list(ROWS))))
def test_a_failure_counts_for_the_verdict_whatever_hides_it(names):
    found = resolved(**{name: failed(Kind.FUNNEL, "x") for name in names})
    assert found.verdict.trustworthy == names.isdisjoint(DECIDING)
    assert bool(found.findings) == bool(names)


def test_a_cause_hides_what_it_explains_and_takes_over_its_symptoms_advice():
    found = resolved(
        wrong_gradient=failed(Kind.WRONG_GRADIENT),
        funnel=failed(Kind.FUNNEL),
        divergences=failed(Kind.DIVERGENCES, advice="Use {setting}.", fix={"step_size": 0.1}),
    )
    assert kinds(found) == ["wrong-gradient", "divergences"]
    assert found.findings[1].message == "Evidence. Cure the wrong-gradient finding first."
    assert not found.findings[1].fix


@pytest.mark.parametrize(("site", "count"), [("theta", 1), ("slope", 2)])
def test_a_funnel_explains_only_a_ridge_in_its_own_sites(site, count):
    found = resolved(
        funnel=failed(Kind.FUNNEL, "theta"), correlation=failed(Kind.CORRELATION, site)
    )
    assert len(found.findings) == count


@pytest.mark.parametrize("is_cause", [True, False])
def test_the_larger_gain_comes_first_and_before_divergences_only_as_their_cause(is_cause):
    found = resolved(
        divergences=failed(Kind.DIVERGENCES),
        scale=failed(Kind.SCALE, gain=5, is_cause=False),
        correlation=failed(Kind.CORRELATION, gain=50, is_cause=is_cause),
    )
    first = ["correlation", "divergences"] if is_cause else ["divergences", "correlation"]
    assert kinds(found) == [*first, "scale"]


def test_only_evidence_of_bias_says_not_to_trust():
    short = Failed(reason="the ESS is low")
    assert str(resolved(too_few_draws=short).verdict) == "More draws are needed: the ESS is low."
    both = resolved(too_few_draws=short, divergences=Failed())
    assert str(both.verdict) == "Do not trust these draws: transitions diverged."


@pytest.mark.parametrize("name", [r.name for r in TABLE if r.effect is Effect.NOT_AS_MEANT])
@pytest.mark.parametrize(
    ("arrays", "seconds"),
    [(normal([[1.0]]), 1e-3), (normal([[1.0]]), 1e-6), (normal(ridge()), 1e-6)],
)
def test_a_finding_about_the_model_opens_the_report_and_leaves_the_bottleneck(
    monkeypatch, name, arrays, seconds
):
    source = trace(*arrays, stats=CALM, timing=timing(seconds, sampling=60), sampler="NUTS")
    before, detect = lw.diagnose(source), resolver.detect
    doubt = {ROWS[name]: failed(Kind.NO_DATA)}
    monkeypatch.setattr(resolver, "detect", lambda evidence: detect(evidence) | doubt)
    after = lw.diagnose(source)
    assert (after.trustworthy, after.bottleneck) == (True, before.bottleneck)
    assert next(line for line in before.summary if "Bottleneck" in line) in after.summary
    assert after.summary[0].startswith("This is probably not the model that you meant")
    assert not any(word in text(after) for word in ("can be trusted", "tune"))
