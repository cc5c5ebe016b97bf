"""`lw.benchmark` from end to end. The programs really run, but their time is made up."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import init_to_value

import leapwatch as lw
from leapwatch._benchmark.passes import gradient_cost
from leapwatch._benchmark.programs import Calls, Repeats
from leapwatch._compat.jax import enable_x64
from leapwatch._wrapper.wrapper import TimedDensity

DISPATCH = 0.1
Y = np.linspace(-1, 1, 6)


@pytest.fixture(autouse=True)
def _time_by_arithmetic(monkeypatch, fake_clock):
    """An evaluation takes a microsecond for each operation that the compiler counts."""

    def charge(program, extra):
        run = program.run

        def charged(self, count):
            fake_clock.advance(count * (self.flops * 1e-6 + extra))
            return run(self, min(count, 1))

        monkeypatch.setattr(program, "run", charged)

    charge(Repeats, 0.0)
    charge(Calls, DISPATCH)


def model(y, scale=1.0):
    mu = numpyro.sample("μ", dist.Normal(0.0, scale))
    numpyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def logp(x, y=Y):
    return -0.5 * jnp.sum((y - x) ** 2)


def by_name(result):
    return {row.name: row for row in result.alternatives}


def test_a_model_gets_its_passes_its_sites_and_its_environment(capsys):
    def heavy(y, *, rows):
        model(y)
        slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
        numpyro.factor("heavy", jnp.sum(jnp.logaddexp(0, slope * jnp.arange(rows))))

    result = lw.benchmark(heavy, (Y,), {"rows": 2000}, progress_bar=False)
    assert 0 < result.value.seconds < result.gradient.seconds
    assert result.gradient.settled
    assert result.dispatch.seconds == pytest.approx(DISPATCH, rel=0.1)
    assert (result.dimension, result.dtype, result.is_finite) == (2, "float32", True)
    assert [row.sites for row in result.sites[:2]] == [("heavy",), ("y",)]
    assert result.sites[0].share > 0.95
    assert (result.findings, result.alternatives, result.winner) == ((), (), None)
    assert json.loads(result.to_json())["environment"]["jax"] == jax.__version__
    assert capsys.readouterr() == ("", "")


def test_each_alternative_is_checked_and_a_failure_costs_only_its_row():
    def wasteful(y):
        mu = numpyro.sample("μ", dist.Normal(0.0, 1.0))
        terms = dist.Normal(mu, 1.0).log_prob(jnp.tile(y, 500))
        numpyro.factor("y", terms.sum() / 500)

    def renamed(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0.0, 1.0))), obs=y)

    def broken(y):
        raise KeyError("no such column")

    versions = {"broken": broken, "lean": model, "wider": lambda y: model(y, 2.0), "m": renamed}
    result = lw.benchmark(
        wasteful, (jnp.asarray(Y),), by_site=False, compare=["mode", "precision"], versions=versions
    )
    assert {name: row.status for name, row in by_name(result).items()} == {
        "as given": "ok",
        "forward mode": "ok",
        "float64": "ok",
        "broken": "failed",
        "lean": "ok",
        "wider": "differs",
        "m": "unchecked",
    }
    assert "no such column" in by_name(result)["broken"].note
    assert "gradient['μ']" in by_name(result)["wider"].note
    assert result.winner.name == "lean"
    assert jnp.ones(1).dtype == np.float32


def test_a_version_may_differ_by_a_constant_and_by_nothing_else():
    def density(x):
        return -0.5 * jnp.sum(x**2)

    versions = {
        "constant": lambda x: density(x) + 1234.5,
        "no slope": lambda x: density(x) + jax.lax.stop_gradient(x.sum()),
    }
    rows = by_name(lw.benchmark(density, position=np.ones(5), versions=versions))
    assert (rows["constant"].status, rows["no slope"].status) == ("ok", "differs")
    assert "though the gradient agrees" in rows["no slope"].note


def test_rows_past_the_budget_are_shown_as_such():
    def density(x, repeats=1):
        return jnp.sum(jnp.logaddexp(0, jnp.outer(x, jnp.arange(1, 1 + repeats))))

    versions = {"slow": lambda x: density(x, 8), "same": density}
    options = {"seconds": 8 * gradient_cost(density, np.ones(200)).seconds / 3}
    rows = by_name(
        lw.benchmark(density, position=np.ones(200), compare="mode", versions=versions, **options)
    )
    assert [row.status for row in rows.values()] == ["ok", "over budget", "over budget", "ok"]
    assert rows["forward mode"].gradient is None
    assert rows["slow"].gradient.is_upper_bound


def test_a_costly_derivative_is_a_finding_and_has_no_forward_mode():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(
        lambda x: (x**2, x), lambda x, g: (g * jnp.mean(jnp.linspace(0, 4 * x, 5000) + 0 * g),)
    )
    result = lw.benchmark(square, position=1.0, compare="mode")
    assert [finding.kind for finding in result.findings] == ["slow-backward"]
    assert by_name(result)["forward mode"].status == "failed"


def test_a_density_that_ignores_the_precision_does_not_pass_for_float64():
    result = lw.benchmark(lambda x: jnp.sin(x.astype("float32")), position=1, compare="precision")
    assert "came out in float32" in by_name(result)["float64"].note


def test_numpy_integers_survive_the_change_of_precision():
    def density(x, y):
        return dist.Bernoulli(logits=x * jnp.ones(500)).log_prob(y).sum()

    result = lw.benchmark(density, (np.arange(500) % 3 // 2,), position=0.5, compare="precision")
    assert by_name(result)["float64"].status == "ok"


def test_from_float64_the_alternative_is_float32():
    with enable_x64(True):
        result = lw.benchmark(logp, (jnp.asarray(Y),), position=0.5, compare="precision")
    assert (result.dtype, by_name(result)["float32"].status) == ("float64", "ok")


def test_each_other_device_gets_a_row_that_runs_there():
    script = """if True:
        import jax, jax.numpy as jnp, leapwatch as lw
        from leapwatch._benchmark.programs import Repeats
        run, used = Repeats.run, set()
        Repeats.run = lambda self, count: used.add(run(self, count)[1].device.id)
        data = jax.device_put(jnp.ones(3), jax.devices()[0])
        result = lw.benchmark(jnp.dot, (data,), position=data, compare="device", rounds=1)
        print([(row.name, row.status) for row in result.alternatives], sorted(used))
    """
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": ""}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "[('as given', 'ok'), ('cpu:1', 'ok')] [0, 1]\n", done.stderr


def test_a_model_that_needs_forward_mode_says_so_and_then_runs():
    def halving():
        x = numpyro.sample("x", dist.Normal(0.0, 1.0))
        numpyro.factor("f", jax.lax.while_loop(lambda v: v > 0.1, lambda v: v / 2, x**2))

    with pytest.raises(ValueError, match="forward_mode_differentiation=True"):
        lw.benchmark(halving)
    start = init_to_value(values={"x": 3.0})
    result = lw.benchmark(
        halving, forward_mode_differentiation=True, init_strategy=start, by_site=False
    )
    assert (result.mode, result.is_finite) == ("forward", True)


def test_a_point_that_is_not_finite_is_flagged():
    assert "not finite" in str(lw.benchmark(jnp.log, position=-1.0))


def test_a_timed_density_is_measured_without_its_wrapper():
    wrapped = TimedDensity(logp, None)
    assert lw.benchmark(wrapped, position=0.5).gradient.seconds == pytest.approx(
        gradient_cost(logp, 0.5).seconds
    )
    assert wrapped.timing.gradient is None


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (Y, {}, "model must be a function"),
        (model, {"model_args": Y}, r"model_args=\(x,\)"),
        (model, {"rounds": 0}, "rounds must be"),
        (model, {"cold_rounds": 1.5}, "cold_rounds must be"),
        (model, {"seconds": float("nan")}, "seconds must be"),
        (model, {"compare": ["speed"]}, "compare takes"),
        (model, {"versions": [model]}, "versions must map"),
        (logp, {}, "a log-density with position"),
        (logp, {"model_args": (1.0,)}, "no continuous latent site"),
        (model, {"position": 1.0}, "a NumPyro model without position"),
        (jnp.sin, {"position": Y}, "must return one number"),
        (logp, {"position": "x"}, "must hold real numbers"),
        (logp, {"position": {}}, "position is empty"),
        (logp, {"position": 1.0, "model_args": ([1.0],)}, r"model_args\[0\] is a list"),
    ],
)
def test_a_wrong_call_names_its_fix(function, options, message):
    with pytest.raises((TypeError, ValueError, AssertionError), match=message):
        lw.benchmark(function, **options)
