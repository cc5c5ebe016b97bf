"""Slow code and its cures. Each rewrite really runs and is compared, but its time is made up."""

import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import NUTS

import leapwatch as lw
from leapwatch._benchmark.rewrites import trial
from leapwatch._benchmark.rewrites.search import slow_code
from leapwatch._benchmark.rounds import Timed
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._inspection.target import Target
from leapwatch._report.phrases import split_code
from tests.models import noise
from tests.models.traces import kinds

GAIN = "In a trial, the model's gradient went from 900 µs to 30 µs: 30× quicker."
PATTERNS = np.resize(noise(0, 8, 3), (2400, 3))
Y, HITS = noise(1, 2400), (noise(2, 2400) > 0).astype(int)
DISTANCES = np.abs(Y[:12, None] - Y[:12])
ROWS = noise(3, 20, 30)


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    """The seconds that the next trial gives, and the two programs of each that was made."""

    class Trials(list):
        seconds = 900e-6, 30e-6

    def time_in_turns(works, budget):
        made.append([work.__self__ for work in works])
        return [Timed(lw.Estimate(each, 0.0, 9, True), 0.0) for each in made.seconds]

    made = Trials()
    monkeypatch.setattr(trial, "time_in_turns", time_in_turns)
    return made


def findings_of(model, *args, **options):
    target = Target(model, args, {})
    position = target.layout.split(np.linspace(0.2, 0.5, target.size))
    return slow_code(trial.Trial(target, position, **options))


def lines_named(finding):
    numbers = re.findall(r"test_rewrites.py:(\d+)", finding.message)
    return "".join(linecache.getline(__file__, int(number)) for number in numbers)


def logistic(x, y):
    slopes = sample("slopes", dist.Normal().expand([3]))
    with numpyro.plate("rows", len(y)):
        sample("y", dist.Bernoulli(logits=x @ slopes), obs=y)


def linear(x, y):
    slopes, sigma = sample("slopes", dist.Normal().expand([3])), sample("sigma", dist.HalfNormal())
    sample("y", dist.Normal(x @ slopes, sigma), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "count"),
    [(logistic, HITS, "only 16 are distinct"), (linear, Y, "only 8 have a distinct normal")],
)
def test_repeated_rows_get_code_that_keeps_the_density(model, y, count, trials):
    (finding,) = findings_of(model, PATTERNS, y)
    assert (finding.kind, finding.sites) == ("repeated-rows", ("y",))
    assert count in finding.message
    assert GAIN in finding.message
    assert "obs=y" in lines_named(finding)
    assert trials[0][1].flops < trials[0][0].flops / 20

    names = {"x": PATTERNS, "y": y}
    exec("\n".join(split_code(finding.message)[1]), names)
    assert len(names["y"]) == 16

    class Weighted(numpyro.handlers.scale):
        def process_message(self, msg):
            if msg["name"] == "y":
                super().process_message(msg)

    cured = Target(Weighted(model, scale=names["counts"]), (names["x"], names["y"]), {})
    given, position = Target(model, (PATTERNS, y), {}), noise(4, cured.size)
    assert cured.at(position).value == pytest.approx(given.at(position).value, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: logistic(PATTERNS, y),
        lambda x, y: logistic(x - jnp.mean(x, axis=0, where=y[:, None] > 0), y),
    ],
    ids=["closed over", "centred"],
)
def test_rows_are_tried_and_get_no_code_where_cutting_the_arguments_would_not_do(model):
    (finding,) = findings_of(model, PATTERNS, HITS)
    assert finding.message.endswith(GAIN)


def test_rows_are_counted_without_a_trial_where_jax_did_not_run_the_model(trials):
    (finding,) = findings_of(logistic, PATTERNS, HITS, can_time=False)
    assert ("trial" in finding.message, trials) == (False, [])


def test_a_benchmark_names_them(monkeypatch):
    monkeypatch.setattr("leapwatch._benchmark.api.SLOW_SECONDS", 0)
    monkeypatch.setattr("leapwatch._benchmark.api.time_sites", lambda *_: [])
    result = lw.benchmark(logistic, (PATTERNS, HITS), rounds=1, progress_bar=False)
    assert GAIN in result.findings[-1].message


def test_the_diagnosis_of_a_run_with_a_costly_gradient_names_them(monkeypatch):
    mcmc = lw.MCMC(NUTS(logistic), num_warmup=200, num_samples=400, progress_bar=False)
    mcmc.run(jax.random.key(0), PATTERNS, HITS)

    def judged(gradient, seconds):
        paid = lw.Estimate(gradient, 0.0, 1000, True)
        timing = lw.Timing(paid, None, paid, sampling_seconds=seconds)
        monkeypatch.setattr(type(mcmc._run), "timing", timing)
        monkeypatch.setattr(SampledDensity, "cost", lambda _: paid)
        monkeypatch.setattr("leapwatch._diagnose.api._reports", {})
        report = lw.diagnose(mcmc)
        return kinds(report), report.bottleneck

    assert judged(1e-3, 3) == judged(50e-6, 30) == (["repeated-rows"], "code")
    assert judged(50e-6, 3) == ([], None)


def saturated(x, y):
    rate = jax.nn.sigmoid(1e4 * jnp.abs(x) @ jnp.exp(sample("slopes", dist.Normal().expand([3]))))
    sample("y", dist.Bernoulli(rate), obs=y)


@pytest.mark.parametrize(("model", "y"), [(logistic, HITS), (linear, Y), (saturated, HITS)])
def test_rows_that_differ_are_let_be(model, y):
    assert findings_of(model, noise(5, 2400, 3), y) == []


def kernel():
    return jnp.exp(-DISTANCES * sample("decay", dist.HalfNormal())) + jnp.eye(12)


def by_inverse():
    k, y = kernel(), Y[:12]
    precision = jnp.linalg.inv(k)
    log_det = jnp.linalg.slogdet(k)[1]
    numpyro.factor("y", -0.5 * (y @ precision @ y + log_det))


def by_determinant():
    k = kernel()
    precision = jnp.linalg.inv(k)
    volume = jnp.linalg.det(k)
    numpyro.factor("y", -jnp.sum((precision @ ROWS[:12]) ** 2) - jnp.log(volume))


@pytest.mark.parametrize("model", [by_inverse, by_determinant])
def test_an_explicit_inverse_is_named_with_its_lines(model):
    (finding,) = findings_of(model)
    assert finding.kind == "explicit-inverse"
    assert re.search(r"linalg.inv\(k\).*det\(k\)", lines_named(finding), re.DOTALL)
    assert finding.message.endswith(GAIN)


def test_the_printed_use_of_a_cholesky_factor_is_right():
    (finding,) = findings_of(by_inverse)
    pattern = r"write L = (.*)\. Then inv\(K\) @ b is (.*), and log det K is (.*)\. In a trial"
    factor, solved, log_det = re.search(pattern, finding.message).groups()
    k = np.exp(-DISTANCES) + np.eye(12)
    names = {"jax": jax, "jnp": jnp, "K": k, "b": Y[:12]}
    names["L"] = eval(factor, names)
    np.testing.assert_allclose(eval(solved, names), np.linalg.solve(k, Y[:12]), atol=1e-5)
    assert eval(log_det, names) == pytest.approx(np.linalg.slogdet(k)[1])


@pytest.mark.parametrize(
    "matrix",
    [
        lambda k: k + 0.01 * np.triu(DISTANCES),
        lambda k: k - 3 * jnp.eye(12),
        lambda k: np.exp(-DISTANCES) + np.eye(12),
    ],
    ids=["asymmetric", "indefinite", "constant"],
)
def test_an_inverse_that_no_factor_would_speed_up_is_let_be(matrix, trials):
    def model():
        numpyro.factor("y", -Y[:12] @ jnp.linalg.inv(matrix(kernel())) @ Y[:12])

    assert (findings_of(model), trials) == ([], [])


def scanned(reverse=False):
    memory = sample("memory", dist.Uniform())

    def step(last, row):
        push = jnp.median(jnp.sin(row))
        return (memory * last + push,) * 2

    sample("y", dist.Normal(jax.lax.scan(step, 0.0, ROWS, reverse=reverse)[1]), obs=Y[:20])


def counted():
    memory = sample("memory", dist.Uniform())

    def step(t, last):
        push = jnp.median(jnp.sin(jnp.asarray(ROWS)[t]))
        return memory * last + push

    sample("y", dist.Normal(jax.lax.fori_loop(0, 20, step, 0.0)), obs=Y[0])


def branched():
    x = sample("x", dist.Normal())

    def above():
        push = jnp.median(jnp.sin(ROWS))
        return x * push

    sample("y", dist.Normal(jax.lax.cond(x > 0, above, lambda: x)), obs=Y[0])


@pytest.mark.parametrize("model", [scanned, lambda: scanned(reverse=True), counted, branched])
def test_work_on_data_in_a_loop_or_a_branch_is_named_with_its_line(model, trials):
    (finding,) = findings_of(model)
    assert finding.kind == "data-work"
    assert lines_named(finding).strip().startswith("push = jnp.median")
    assert finding.message.endswith(GAIN)
    # The compiler works so small a constant out itself.
    assert model is branched or trials[0][1].flops < trials[0][0].flops


def test_work_that_the_compiler_moves_or_that_needs_a_parameter_is_not_tried(trials):
    def model():
        memory, rows = sample("memory", dist.Uniform()), jnp.sort(jnp.sin(ROWS))

        def step(last, row):
            return (jnp.median(jnp.sin(last + row)) * memory + jnp.median(ROWS),) * 2

        sample("y", dist.Normal(jax.lax.scan(step, 0.0, rows)[1]), obs=Y[:20])

    assert (findings_of(model), trials) == ([], [])


@pytest.mark.parametrize(
    ("model", "args"), [(logistic, (PATTERNS, HITS)), (by_inverse, ()), (scanned, ())]
)
def test_a_rewrite_that_gains_little_is_no_finding(model, args, trials):
    trials.seconds = 900e-6, 750e-6
    assert (findings_of(model, *args), len(trials)) == ([], 1)
