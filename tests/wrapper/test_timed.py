"""`timed` and `timed_density`, in loops that we do not drive."""

import contextlib
import copy
import functools
import inspect
import itertools
import pickle
import sys

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, infer
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from tqdm import tqdm

import leapwatch as lw
from leapwatch._display.wrapper_line import WrapperLine
from leapwatch._timing import clock
from leapwatch._wrapper import tap
from tests.models.small import KEY, Y, assert_identical, bowl, normal
from tests.terminal import Terminal

X = jnp.array([0.5, -1.0, 2.0])


@pytest.fixture
def steady_clock(monkeypatch):
    """Moves a microsecond at each reading. On a real clock, a busy machine passes for a pause."""
    monkeypatch.setattr(clock, "now", itertools.count(1000.0, 1e-6).__next__)
    monkeypatch.setattr(tap, "_floor", functools.cache(tap._floor.__wrapped__))


@lw.timed
def decorated(y=Y):
    """One location."""
    numpyro.sample("y", dist.Normal(numpyro.sample("loc", dist.Normal())), obs=y)


def wavy(x):
    return jnp.sum(jnp.sin(x) * x)


def in_scan(fn):
    return lambda x: jax.lax.scan(lambda c, _: (c * 0.9, fn(c)), x, length=50)[1]


def short_hmc(model=None, **options):
    return infer.HMC(model, num_steps=5, trajectory_length=None, **options)


@pytest.mark.parametrize(
    ("transform", "measured"),
    [
        (lambda f: f, "value"),
        (jax.jit, "value"),
        (jax.grad, "gradient"),
        (lambda f: jax.jit(jax.value_and_grad(f)), "gradient"),
        (lambda f: jax.grad(jax.jit(f)), "gradient"),
        (lambda f: jax.jit(jax.vmap(jax.grad(f))), "gradient"),
        (lambda f: jax.jit(jax.jacfwd(f)), "gradient"),
        (lambda f: jax.jit(jax.hessian(f)), "gradient"),
        (in_scan, "value"),
        (lambda f: jax.jit(in_scan(jax.grad(f))), "gradient"),
    ],
)
def test_a_density_is_unchanged_and_timed_under_each_transform(transform, measured):
    wrapped = lw.timed_density(wavy, progress_bar=False)
    ours, expected = transform(wrapped), transform(wavy)(X)
    for _ in range(4):
        assert_identical(ours(X), expected)
    assert getattr(wrapped.timing, measured).seconds > 0
    assert getattr(wrapped.timing, "value" if measured == "gradient" else "gradient") is None
    assert wrapped.timing.iteration is None


def test_every_gradient_of_a_loop_is_counted_once_and_a_cheap_one_is_a_bound(steady_clock):
    wrapped = lw.timed_density(wavy, progress_bar=False)
    jax.jit(in_scan(jax.grad(wrapped)))(X)
    # Fifty ticks make 49 intervals, and the first is cold.
    assert wrapped.timing.gradient.count == 48
    assert str(wrapped.timing.gradient).startswith("≤")
    assert wrapped.timing.compilations == 1


@pytest.mark.parametrize(
    ("transform", "count"),
    [
        (in_scan, 50),
        (lambda f: in_scan(jax.grad(f)), 50),
        (lambda f: lambda x: jax.vmap(in_scan(jax.grad(f)))(jnp.stack([x, -x])), 100),
    ],
)
def test_on_one_cpu_a_program_declares_no_effect_and_has_ticked_when_it_returns(
    transform, count, monkeypatch, steady_clock
):
    wrapped, counts = lw.timed_density(wavy), []
    monkeypatch.setattr(wrapped._ticks, "tick", lambda source, count, device: counts.append(count))
    program, x = jax.jit(transform(wrapped)), jnp.ones(100_000)
    assert not program.trace(x).jaxpr.effects
    program(x)
    assert sum(counts) == count


def test_a_tick_outlives_a_forward_pass_that_the_gradient_does_not_need(monkeypatch):
    wrapped, units = lw.timed_density(lambda x: x @ x), []
    monkeypatch.setattr(wrapped._ticks, "tick", lambda source, *_: units.append(source.unit))
    jax.jit(jax.grad(jax.jit(wrapped)))(X)
    jax.effects_barrier()
    assert units == ["gradient"]


def test_checkpointing_works_inside_the_wrapper_and_is_refused_round_it(steady_clock):
    wrapped = lw.timed_density(jax.checkpoint(wavy), progress_bar=False)
    jax.jit(in_scan(jax.grad(wrapped)))(X)
    assert wrapped.timing.gradient.count == 48
    # The forward pass would run twice, and halve the figure.
    with pytest.raises(NotImplementedError, match="checkpoint"):
        jax.grad(jax.checkpoint(wrapped))(X)


def test_the_wrapper_makes_no_extra_evaluations():
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return wavy(x)

    jax.jit(in_scan(jax.grad(lw.timed_density(counted, progress_bar=False))))(X)
    jax.effects_barrier()
    assert len(calls) == 50


@pytest.mark.parametrize("method", ["sequential", "vectorized"])
def test_a_model_is_timed_under_plain_mcmc(method, capsys, steady_clock):
    wrapped = lw.timed(normal)
    options = {"num_chains": 2, "chain_method": method, "progress_bar": False}
    mcmc = infer.MCMC(short_hmc(wrapped), num_warmup=50, num_samples=50, **options)
    mcmc.run(KEY)
    assert wrapped.timing.gradient.count == pytest.approx(2 * 100 * 5, abs=15)
    assert "normal: " in capsys.readouterr().err
    assert "leapwatch_timing" in lw.to_arviz(mcmc, gradients=False).sample_stats.attrs


@pytest.mark.usefixtures("numpyros_bar")
def test_the_wrappers_line_and_numpyros_bar_leave_each_other_whole():
    wrapped = lw.timed_density(bowl)
    mcmc = infer.MCMC(short_hmc(potential_fn=wrapped), num_warmup=100, num_samples=300)
    with Terminal(columns=120).attached() as terminal:
        mcmc.run(KEY, init_params=X)
        wrapped._on_round.close()
    ours, numpyros = terminal.lines
    assert ours.startswith("bowl: ")
    assert "/grad" in ours
    assert numpyros.startswith("sample: 100%|")
    assert numpyros.endswith("]")
    assert terminal.is_tidy


@pytest.mark.parametrize(("title", "printed"), [("warmup", []), ("models", ["my result"])])
def test_a_silence_starts_a_new_line_except_within_numpyros_run(fake_clock, title, printed):
    line = WrapperLine("bowl")
    with Terminal().attached() as terminal, tqdm(desc=title, total=9, file=sys.stderr):
        for count in (2, 3):
            fake_clock.advance(5)
            line(lw.Timing(gradient=lw.Estimate(1e-3, 0.0, count, True)))
            line.close()
            for text in printed * (count == 2):
                tqdm.write(text, file=sys.stderr)
    earlier = ["bowl: 1.0 ms/grad, 2 timed", *printed] if printed else []
    assert terminal.lines[:-1] == [*earlier, "bowl: 1.0 ms/grad, 3 timed"]


def test_the_line_follows_stderr_when_the_last_runs_stream_is_closed(fake_clock, tmp_path):
    line = WrapperLine("bowl")

    def show(count):
        fake_clock.advance(60)
        line(lw.Timing(gradient=lw.Estimate(1e-3, 0.0, count, True)))

    with Terminal().attached():
        show(2)
    with open(tmp_path / "log", "w") as log, contextlib.redirect_stderr(log):
        show(3)
    with Terminal().attached() as terminal:
        show(4)
        line.close()
    assert (tmp_path / "log").read_text() == "bowl: 1.0 ms/grad, 3 timed\n"
    assert terminal.lines == ["bowl: 1.0 ms/grad, 4 timed"]


def test_under_our_driver_a_wrapper_adds_nothing_and_gets_the_runs_timing():
    wrapped = lw.timed(normal)
    mcmc = lw.MCMC(short_hmc(normal), num_warmup=20, num_samples=20, progress_bar=False)
    mcmc.run(KEY)
    plain, mcmc.sampler = mcmc.get_samples(), short_hmc(wrapped)
    mcmc.run(KEY)
    assert_identical(mcmc.get_samples(), plain)
    assert wrapped.timing.gradient == mcmc.timing.gradient
    assert wrapped._ticks.timing().gradient is None


@pytest.mark.parametrize("progress_bar", [False, True])
def test_svi_shows_seconds_per_gradient_and_fits_the_same(progress_bar, capsys, steady_clock):
    def fit(model):
        svi = infer.SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), infer.Trace_ELBO())
        return svi.run(KEY, 100, progress_bar=progress_bar).losses

    wrapped = lw.timed(normal)
    np.testing.assert_allclose(fit(wrapped), fit(normal), rtol=1e-4)
    assert wrapped.timing.gradient.count == pytest.approx(100, abs=8)
    assert "/grad" in capsys.readouterr().err


def test_a_density_is_timed_in_a_users_own_blackjax_loop(steady_clock):
    wrapped = lw.timed_density(lambda x: -bowl(x), progress_bar=False)
    hmc = blackjax.hmc(wrapped, 0.3, jnp.ones(3), num_integration_steps=4)
    blackjax.util.run_inference_algorithm(KEY, hmc, 50, initial_position=X)
    assert wrapped.timing.gradient.count == pytest.approx(200, abs=3)


def numpyro_loop(density, from_python):
    sizes = {"num_warmup": 10, "num_samples": 10, "progress_bar": from_python}
    infer.MCMC(short_hmc(potential_fn=density), **sizes).run(KEY, init_params=X)


def blackjax_loop(density, from_python):
    hmc = blackjax.hmc(lambda x: -density(x), 0.3, jnp.ones(3), num_integration_steps=4)
    if not from_python:
        blackjax.util.run_inference_algorithm(KEY, hmc, 20, initial_position=X)
        return
    step, state = jax.jit(hmc.step), hmc.init(X)
    for key in jax.random.split(KEY, 20):
        state, _ = step(key, state)


@pytest.mark.usefixtures("numpyros_bar")
@pytest.mark.parametrize("loop", [numpyro_loop, blackjax_loop])
@pytest.mark.parametrize(("from_python", "seconds"), [(False, 2e-3), (True, 2e-3), (True, 0.05)])
def test_a_kernel_gives_a_true_figure_in_one_program_or_stepped_from_python(
    loop, from_python, seconds, monkeypatch
):
    monkeypatch.setattr(clock, "now", itertools.count(1000.0, seconds).__next__)
    monkeypatch.setattr(tap, "_floor", lambda: 1e-5)
    wrapped = lw.timed_density(bowl, progress_bar=False)
    loop(wrapped, from_python)
    assert wrapped.timing.gradient.seconds == pytest.approx(seconds)
    assert not wrapped.timing.gradient.is_upper_bound


@pytest.mark.usefixtures("numpyros_bar")
@pytest.mark.parametrize("bar", [False, True])
@pytest.mark.parametrize("method", ["sequential", "vectorized"])
def test_nuts_is_timed_truly_by_a_tick_or_two_an_iteration(bar, method, fake_clock, monkeypatch):
    class Pausing(infer.NUTS):
        def get_diagnostics_str(self, state):
            text = super().get_diagnostics_str(state)
            fake_clock.advance(5e-3)
            return text

    def costly(x):
        jax.debug.callback(lambda _: fake_clock.advance(1e-3), x[0])
        return bowl(x)

    monkeypatch.setattr(tap, "_floor", lambda: 1e-4)
    wrapped = lw.timed_density(costly, progress_bar=False)
    kernel = Pausing(potential_fn=wrapped, step_size=0.25, adapt_step_size=False)
    options = {"num_chains": 2, "chain_method": method, "progress_bar": bar}
    mcmc = infer.MCMC(kernel, num_warmup=0, num_samples=100, **options)
    mcmc.run(KEY, init_params=jnp.stack([X, -X]), extra_fields=["num_steps"])
    steps, timing = np.asarray(mcmc.get_extra_fields()["num_steps"]), wrapped.timing
    if method == "vectorized":
        assert timing.gradient.is_upper_bound
        assert timing.iteration.seconds >= 1e-3 * steps.mean()
        return
    # A tick at every gradient would cost a tenth, and make the figure a bound.
    assert not timing.gradient.is_upper_bound
    assert timing.gradient.seconds == pytest.approx(1e-3, rel=0.02)
    assert timing.iteration.seconds == pytest.approx(1e-3 * steps.mean(), rel=0.03)


def test_it_stays_an_ordinary_model():
    wrapped = lw.timed(normal)
    assert_identical(*(infer.Predictive(m, num_samples=3)(KEY) for m in (wrapped, normal)))
    point = {"loc": 0.1, "scale": 2.0}
    assert log_density(wrapped, (), {}, point)[0] == log_density(normal, (), {}, point)[0]
    assert list(handlers.trace(handlers.seed(wrapped, 0)).get_trace()) == list(
        handlers.trace(handlers.seed(normal, 0)).get_trace()
    )
    assert numpyro.render_model(wrapped).source == numpyro.render_model(normal).source
    assert list(inspect.signature(wrapped).parameters) == ["y"]
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "One location.")


def test_enumeration_gives_the_same_gradient():
    def mixed():
        loc = numpyro.sample("loc", dist.Normal())
        side = numpyro.sample("side", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(loc + side), obs=0.4)

    def gradient(model):
        return jax.jit(jax.grad(infer.util.initialize_model(KEY, model).potential_fn))({"loc": 0.2})

    assert_identical(gradient(lw.timed(mixed, progress_bar=False)), gradient(mixed))


def test_wrappers_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    wrapped = lw.timed_density(wavy)
    for twin in (pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped)):
        assert twin(X) == wavy(X)


def test_a_method_can_be_decorated():
    class Target:
        scale = 2.0

        @lw.timed_density(progress_bar=False)
        def log_density(self, x):
            return self.scale * x

    assert jax.grad(Target().log_density)(1.0) == 2.0


def test_only_a_function_can_be_wrapped():
    with pytest.raises(TypeError, match="without calling it"):
        lw.timed(3.0)


@pytest.mark.parametrize("backend", ["tpu", "METAL"])
def test_a_back_end_without_buffer_callbacks_is_left_untimed(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    program = jax.make_jaxpr(jax.grad(lw.timed_density(bowl)))(1.0)
    assert str(program) == str(jax.make_jaxpr(jax.grad(bowl))(1.0))
