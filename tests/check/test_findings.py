import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import init_to_feasible, init_to_value
from numpyro.infer.util import initialize_model

import leapwatch as lw
from leapwatch._compat.jax import enable_x64
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.model import broadcast, no_gradient
from leapwatch._findings.model.large_program import large_program
from leapwatch._findings.model.precision import coarse_floats
from leapwatch._findings.model.saturated import saturated
from leapwatch._findings.model.wrong_gradient import wrong_gradient
from leapwatch._findings.outcome import PASSED
from leapwatch._inspection.inspection import Inspection
from leapwatch._inspection.target import Target
from leapwatch._inspection.values import undefined_at
from tests.models.check import FAULTY, SOUND, X, Y, changed
from tests.models.detectors import found_at

# One model for each way of reaching a finding, or of avoiding one. benchmarks/faulty.py runs all.
SOME_FAULTY = (
    *("negative_count", "half_masked", "full_cover", "zero_error", "log_temperature"),
    *("signed_scale", "masked_sqrt", "wrong_rule", "counted_from_one", "timestamps"),
    *("huge_constant", "clock", "column_against_row", "sudden_switch", "clipped_rate"),
    *("separable", "safety_bound", "raw_income", "raw_year", "fine_staircase"),
)
SOME_SOUND = ("masked", "enumerated", "vague_poisson", "flat_hierarchy")


def check(name, **options):
    case = (SOUND | FAULTY)[name]
    return lw.check(case.model, case.args, **options)


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize("name", SOME_FAULTY)
def test_the_only_finding_has_the_right_kind_site_and_element(name):
    case, report = FAULTY[name], check(name)
    assert case.is_answered_by(report), report
    assert len(report.findings) == 1, report
    assert report.bottleneck == {
        "compile": "compile",
        "scale": "geometry",
        "correlation": "geometry",
    }.get(case.kind, "code")
    for words in case.says:
        assert words in report.findings[0].message


@pytest.mark.parametrize("name", SOME_SOUND)
def test_a_sound_model_has_no_findings(name):
    report = check(name)
    assert report.findings == ()
    assert report.bottleneck is None


def target_of(name):
    case = (SOUND | FAULTY)[name]
    return Target(case.model, case.args, {})


def test_floats_are_not_blamed_for_the_neck_of_a_funnel():
    target = target_of("centred_schools")
    mouth, neck = (target.at(np.r_[100, log_tau, np.full(8, 100)]) for log_tau in (1, -13))
    assert coarse_floats(target, [neck]).sites[0] in ("mu", "theta")
    assert coarse_floats(target, [mouth, neck]) is None


@pytest.mark.parametrize(
    ("name", "words"), [("site_per_row", "declares 120 sites"), ("euler_epidemic", "lax.scan")]
)
def test_a_python_loop_is_found_from_the_trace_alone(name, words):
    target = target_of(name)
    assert words in large_program(target).message


def test_a_huge_program_is_not_compiled(monkeypatch):
    monkeypatch.setattr("leapwatch._inspection.inspection.HUGE", 500)
    monkeypatch.delattr(Target, "compile")
    report = check("euler_epidemic")
    assert (kinds(report.findings), report.bottleneck) == (["compile"], "compile")
    assert "its numbers were not checked" in report.summary[0]


def test_wiring_is_judged_from_the_trace_alone():
    def outcome(detector, name):
        return detector.detect(Evidence(model=Inspection(target_of(name), [])))

    assert "counts 12 times" in outcome(broadcast, "column_in_the_mean").findings[0].message
    assert outcome(broadcast, "replicates") is PASSED
    assert "astype" in outcome(no_gradient, "parameter_as_index").findings[0].message


def test_probabilities_that_round_off_are_told_to_be_logits():
    target = target_of("rounded_probabilities")
    assert "logits=" in saturated(target, [target.at(np.ones(3))], "starts", 0.5).message


def test_an_initial_value_outside_its_support_is_named_with_a_start_that_works():
    def model():
        sample("tau", dist.Exponential())

    (finding,) = lw.check(model, init_strategy=init_to_value(values={"tau": -1.0})).findings
    assert (finding.kind, finding.sites[0]) == ("bad-init", "tau")
    start = jax.jit(lambda key: initialize_model(key, model, **finding.fix).param_info)
    assert np.isfinite(start(jax.random.key(0)).potential_energy)


def test_a_start_with_no_gradient_comes_with_one_that_has():
    def model():
        offset = sample("offset", dist.Normal().expand([2]))
        sample("distance", dist.Normal(jnp.linalg.norm(offset), 1), obs=1.0)

    (finding,) = lw.check(model, init_strategy=init_to_feasible).findings
    assert (finding.kind, finding.sites[0]) == ("nonfinite-gradient", "offset")
    assert "norm" in finding.message
    assert finding.fix["init_strategy"] is not init_to_feasible


def test_a_kink_exactly_at_the_start_is_not_a_wrong_gradient():
    def model():
        sample("y", dist.Normal(jax.nn.relu(sample("x", dist.Normal())), 1), obs=3.0)

    assert not lw.check(model, init_strategy=init_to_feasible).findings


def test_the_named_line_is_the_one_in_the_users_file():
    def model():
        level = sample("level", dist.Normal())
        root = jnp.sqrt(-1 - level**2)
        sample("y", dist.Normal(root, 1), obs=0.0)

    (finding,) = lw.check(model).findings
    first = model.__code__.co_firstlineno
    assert f"`jnp.sqrt(-1 - level**2)` (test_findings.py:{first + 2})" in finding.message
    assert f'site "y", test_findings.py:{first + 3}' in finding.message


def test_work_does_not_grow_with_the_dimension(monkeypatch):
    target, rng = target_of("wide_wrong_rule"), np.random.default_rng(0)
    points = [target.at(x) for x in rng.uniform(-1, 1, (8, target.size))]
    calls, at = [], Target.at
    monkeypatch.setattr(Target, "at", lambda *args: calls.append(1) or at(*args))
    assert "random direction" in wrong_gradient(Inspection(target, [], rng=rng), points).message
    assert len(calls) < 1_000


def test_float64_cures_a_precision_finding():
    case = FAULTY["timestamps"]
    # JAX remembers the dtype it gave a NumPy array, so other tests must not share this one.
    with enable_x64(True):
        assert not lw.check(case.model, [array.copy() for array in case.args]).findings


def test_a_while_loop_is_checked_in_forward_mode():
    def model():
        area = sample("area", dist.LogNormal())
        side = jax.lax.while_loop(
            lambda x: abs(x * x - area) > 1e-4 * area, lambda x: (x + area / x) / 2, area + 1
        )
        sample("y", dist.Normal(side, 1), obs=2.0)

    report = lw.check(model)
    assert not report.findings
    assert "forward_mode_differentiation=True" in str(report)


@pytest.mark.parametrize("validating", [True, False])
def test_bad_data_is_found_and_validation_left_as_it_was(validating):
    def model(errors, counts):
        rate = sample("rate", dist.LogNormal())
        sample("y", dist.Normal(rate, errors), obs=Y)
        sample("counts", dist.Poisson(rate), obs=counts)

    with numpyro.validation_enabled(validating):
        report = lw.check(model, (changed(np.ones(12), 3, np.nan), np.array([1, 2.5])))
        try:
            dist.Normal(0, -1)
        except ValueError:
            assert validating
        else:
            assert not validating
    found = {(f.kind, f.sites, f.index) for f in report.findings}
    assert found == {("bad-data", ("y",), (3,)), ("bad-data", ("counts",), (1,))}


def test_a_distribution_that_insists_on_validating_gives_a_finding():
    def model(errors):
        sample("y", dist.Normal(sample("mean", dist.Normal()), errors, validate_args=True), obs=Y)

    (finding,) = lw.check(model, (changed(np.ones(12), 3, np.nan),)).findings
    assert finding.kind == "bad-data"
    assert "errors[3]" in finding.message


def test_an_error_that_is_not_about_numbers_is_raised_as_it_is():
    with pytest.raises(TypeError, match="incompatible shapes"):
        lw.check(lambda: sample("a", dist.Normal().expand([2])) * jnp.ones(3))


def test_numpyro_explains_a_model_that_cannot_be_enumerated():
    def model():
        count = sample("count", dist.Poisson(sample("rate", dist.LogNormal())))
        sample("y", dist.Normal(count), obs=2.0)

    with pytest.raises(RuntimeError, match="does not have enumerate support"):
        lw.check(model)


def test_a_timed_model_is_checked_without_being_timed_even_inside_a_handler():
    case = FAULTY["regression"]
    model = lw.timed(case.model)
    assert "x[5]" in lw.check(numpyro.handlers.scale(model), case.args).findings[0].message
    assert model.timing.gradient is None


def test_a_subsampled_plate_is_checked_in_every_row():
    def model(y):
        mean = sample("mean", dist.Normal())
        with numpyro.plate("rows", len(y), subsample_size=2):
            sample("y", dist.Normal(mean, 1), obs=numpyro.subsample(jnp.asarray(y), 0))

    report = lw.check(model, (changed(Y, 9, np.nan),))
    assert [(f.kind, f.index) for f in report.findings] == [("bad-data", (9,))]
    assert "HMCECS" in str(report)


def test_a_handler_round_the_model_is_kept():
    model = numpyro.handlers.condition(
        lambda: sample("a", dist.LogNormal(sample("b", dist.Normal()))), {"a": -1.0}
    )
    assert kinds(lw.check(model).findings) == ["bad-data"]


@pytest.mark.parametrize(
    ("name", "positions", "expected"),
    [
        ("masked_sqrt", [[-3], [-2], [np.nan]], []),
        ("masked_sqrt", [[-3], [0]], ["nonfinite-gradient"]),
        ("signed_scale", [[1], [-1]], ["nonfinite-value"]),
        ("wrong_rule", [[1, 1], [0.9, 0.8]], ["wrong-gradient"]),
        ("timestamps", [[1.7e9]], ["precision"]),
        ("timestamps", [[1e13]], []),
    ],
)
def test_a_diagnosis_looks_only_at_the_positions_given(name, positions, expected):
    assert kinds(found_at(target_of(name), np.array(positions))) == expected


def test_a_solvers_own_loops_are_not_the_users():
    def model():
        rate = sample("rate", dist.LogNormal())
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        steps = diffrax.PIDController(1e-3, 1e-5)
        found = diffrax.diffeqsolve(
            term, diffrax.Dopri8(), 0, 1, 0.1, 1.0, stepsize_controller=steps
        )
        sample("y", dist.Normal(found.ys[0], 0.1), obs=0.5)

    target = Target(model, (), {})
    assert target.operations > 500
    assert large_program(target) is None


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_installed_library_is_not_the_users_code(folder):
    library = {"jnp": jnp}
    exec(compile("def root(x): return jnp.sqrt(x)", f"/lib/{folder}/tool/a.py", "exec"), library)

    def model():
        sample("y", dist.Normal(library["root"](-1 - sample("x", dist.Normal()) ** 2)), obs=0.0)

    assert "a.py" not in lw.check(model).findings[0].message


def test_a_kernel_matrix_is_given_jitter_and_no_lkj_prior():
    def model():
        reach = sample("reach", dist.LogNormal(3, 0.1))
        kernel = jnp.exp(-(((X[:, None] - X) / (5 + reach)) ** 2))
        sample("y", dist.Normal(jnp.linalg.cholesky(kernel) @ np.ones(12)), obs=Y)

    target = Target(model, (), {})
    message = undefined_at(target, [target.at(np.array([3.0]))]).message
    assert "jitter" in message
    assert "LKJ" not in message
