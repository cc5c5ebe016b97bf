"""Chains run in several threads only where that is safe."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer

import leapwatch as lw
from leapwatch._driver import placement
from leapwatch._driver.placement import Hazards, cores
from tests.models.small import KEY, assert_identical, bowl
from tests.sampling.test_processes import output_of, script

SIZES = {"num_warmup": 40, "num_samples": 40, "num_chains": 2, "progress_bar": False}


def short_hmc(*args, **options):
    return infer.HMC(*args, num_steps=3, trajectory_length=None, **options)


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(placement, "cores", lambda: 2)


def test_chains_of_a_model_with_batched_matrices_finish():
    with script("batched_matrices") as process:
        assert output_of(process)[0] == "(2, 60)\n"


def test_only_a_batch_of_matrices_on_an_unsafe_jax_makes_chains_take_turns():
    def hazard(shape):
        return Hazards.of(jax.make_jaxpr(jnp.linalg.cholesky)(np.ones(shape)).eqns).can_hang

    assert not hazard((8, 8))
    assert hazard((4, 8, 8)) == ((0, 8) <= jax.__version_info__ < (0, 12))


def test_a_plain_models_chains_run_at_once(two_cores):
    mcmc = lw.MCMC(short_hmc(potential_fn=bowl), **SIZES)
    mcmc.run(KEY, init_params=jnp.ones(2))
    assert mcmc._job.placement.workers == 2


def test_a_stateful_solver_is_never_called_by_two_chains_at_once(two_cores):
    workspace = {}

    def solve(x):
        workspace["x"] = np.array(x)
        time.sleep(1e-4)
        return workspace["x"]

    @jax.custom_jvp
    def solved(x):
        return jax.pure_callback(solve, jax.ShapeDtypeStruct((), x.dtype), x)

    solved.defjvp(lambda primals, tangents: (solved(*primals), *tangents))
    draws = []
    for method in ("parallel", "sequential"):
        kernel = short_hmc(potential_fn=lambda x: solved(x) ** 2 / 2)
        mcmc = lw.MCMC(kernel, chain_method=method, **SIZES)
        mcmc.run(KEY, init_params=jnp.array([1.0, -1.0]))
        draws.append(mcmc.get_samples())
    assert_identical(*draws)


def test_a_callback_that_only_raises_an_error_costs_no_parallelism():
    equinox = pytest.importorskip("equinox")
    program = jax.make_jaxpr(lambda x: equinox.error_if(x, x < 0, "negative"))(1.0)
    assert "callback" in str(program)
    assert not Hazards.of(program.eqns).calls_host


def test_runs_in_two_threads_keep_their_sites_apart():
    ready = threading.Barrier(2)

    def sites_of(name):
        def model():
            for i in range(2):
                time.sleep(0.01)
                numpyro.sample(f"{name}{i}", dist.Normal())

        mcmc = lw.MCMC(short_hmc(model), **SIZES)
        ready.wait()
        mcmc.run(KEY)
        return set(lw.to_arviz(mcmc).posterior.data_vars)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sites_of, "ab")) == [{"a0", "a1"}, {"b0", "b1"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_quota_limits_the_threads(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(placement, "_CGROUP", tmp_path)
    monkeypatch.setattr(placement.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores() == expected
