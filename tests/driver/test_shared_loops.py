"""A new MCMC takes up another's compiled loop, but only for the very same program and data."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC

import leapwatch as lw
from leapwatch._driver import loop_cache
from tests.models.small import KEY, assert_identical, normal


def short_hmc(*args, **options):
    """It compiles far sooner than NUTS."""
    return HMC(*args, num_steps=3, trajectory_length=None, **options)


def run(kernel, *args, start=None, **sizes):
    mcmc = lw.MCMC(kernel, **{"num_warmup": 100, "num_samples": 200, **sizes}, progress_bar=False)
    mcmc.run(KEY, *args, init_params=start)
    return mcmc


def around(centre, **settings):
    kernel = short_hmc(potential_fn=lambda x: jnp.sum((x - centre) ** 2) / 2, **settings)
    return run(kernel, start=np.zeros(len(centre), np.float32))


def aliased(value):
    """An array that is large enough, and so aligned, that an executable shares its memory."""
    room = np.full(316, value, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + 300]


def test_a_new_mcmc_of_another_length_compiles_nothing_and_draws_the_same():
    first, second = run(short_hmc(normal)), run(short_hmc(normal), num_samples=300)
    assert (first.timing.compilations, second.timing.compilations) == (1, 0)
    assert_identical(jax.tree.map(lambda x: x[:200], second.get_samples()), first.get_samples())


def test_other_data_or_settings_compile_anew_and_data_changed_in_place_mislead_nobody():
    centre = aliased(5)
    first = around(centre)
    assert around(centre, target_accept_prob=0.9).timing.compilations == 1
    centre[:] = -5
    assert np.mean(around(centre).get_samples()) == pytest.approx(-5, abs=0.1)
    assert_identical(around(np.full(300, 5, np.float32)).get_samples(), first.get_samples())


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
@pytest.mark.parametrize("same_object", [False, True])
def test_a_loop_is_not_reused_once_the_array_that_it_holds_has_changed(convert, same_object):
    def model(centre):
        numpyro.sample("x", dist.Normal(centre))

    centre = aliased(5)
    mcmc = run(short_hmc(model), convert(centre))
    before = mcmc.get_samples()
    centre[:] = -5
    if same_object:
        mcmc.run(KEY, convert(aliased(5)))
    else:
        mcmc = run(short_hmc(model), convert(aliased(5)))
    assert_identical(mcmc.get_samples(), before)


def test_a_loop_is_not_reused_once_the_array_that_it_holds_is_deleted():
    centre = jnp.full(300, 5.0)
    before = around(centre).get_samples()
    centre.delete()
    assert_identical(around(jnp.full(300, 5.0)).get_samples(), before)


def test_a_loop_that_calls_the_host_is_not_shared():
    def potential(x):
        jax.debug.callback(lambda: None)
        return x**2 / 2

    run(short_hmc(potential_fn=potential), start=0.0, num_warmup=5, num_samples=5)
    assert not len(loop_cache.shared)


def test_the_cache_keeps_neither_a_kernel_nor_its_run_alive():
    mcmc = around(np.ones(2, np.float32))
    gone = weakref.ref(mcmc), weakref.ref(mcmc.sampler)
    del mcmc
    gc.collect()
    assert len(loop_cache.shared) == 1
    assert [ref() for ref in gone] == [None, None]


def test_the_least_recently_used_go_when_there_are_too_many_or_too_much_data():
    shared = loop_cache.shared
    for i in range(20):
        shared.put(str(i), i + 1, 0)
        assert shared.get("0") == 1
    assert len(shared) == 8
    assert shared.get("1") is None
    for name, size in (("large", 200_000_000), ("larger", 210_000_000), ("huge", 10**9)):
        shared.put(name, name, size)
    assert [shared.get(name) for name in ("large", "larger", "huge")] == [None, "larger", None]
