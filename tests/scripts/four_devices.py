"""Chains spread over four devices, and data sharded over them. Fails by assertion."""

import contextlib
import io
import itertools
import os
import threading
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro import infer

import leapwatch as lw
from leapwatch._timing import clock
from leapwatch._timing.ticks import Ticks
from tests.models.small import KEY, assert_identical, normal

SIZES = {"num_warmup": 30, "num_samples": 20, "progress_bar": False}


def kernel(model=normal):
    return infer.HMC(model, num_steps=5, trajectory_length=None)


def chains_spread_over_devices_give_numpyros_draws():
    ours = lw.MCMC(kernel(), num_chains=4, **SIZES)
    ours.run(KEY)
    # NumPyro's last bits can depend on its bar, which it hides in CI. Ours are those with it.
    with mock.patch.dict(os.environ), contextlib.redirect_stderr(io.StringIO()):
        for name in ("CI", "PYTEST_XDIST_WORKER"):
            os.environ.pop(name, None)
        theirs = infer.MCMC(kernel(), num_chains=4, **SIZES | {"progress_bar": True})
        theirs.run(KEY)
    assert_identical(ours.get_samples(True), theirs.get_samples(True))
    assert ours.timing.compilations == 1
    with jax.default_device(jax.devices()[2]):
        ours.run(KEY)
    assert [state.i.devices() for state in ours._run.states] == [{jax.devices()[2]}] * 4
    found, stored = (lw.to_arviz(mcmc).gradients["scale"] for mcmc in (theirs, ours))
    np.testing.assert_allclose(found, stored, atol=1e-4)


# On a real clock, a busy machine passes for a pause, and ticks are left out.
@mock.patch.object(clock, "now", itertools.count(1000.0, 1e-6).__next__)
def a_wrapped_model_is_timed_under_numpyros_pmap():
    wrapped = lw.timed(normal, progress_bar=False)
    mcmc = infer.MCMC(kernel(wrapped), num_chains=4, **SIZES)
    mcmc.run(KEY)
    jax.block_until_ready(mcmc.get_samples())
    assert abs(wrapped.timing.gradient.count - 4 * 50 * 5) < 30, wrapped.timing
    mcmc = infer.MCMC(infer.NUTS(wrapped), num_chains=4, **SIZES | {"num_warmup": 0})
    mcmc.run(KEY, extra_fields=["num_steps"])
    steps = mcmc.get_extra_fields()["num_steps"].mean()
    assert abs(wrapped.timing.gradients_per_iteration / steps - 1) < 0.1, (wrapped.timing, steps)


def xlas_threads_keep_their_python_state_between_ticks():
    """On one device XLA may stay in the caller's thread. On several it always uses its own."""
    local, states = threading.local(), []

    def tick(*_):
        if not hasattr(local, "seen"):
            local.seen = True
            states.append(threading.get_ident())

    gradient = jax.grad(lw.timed_density(jax.numpy.sin))
    with mock.patch.object(Ticks, "tick", tick):
        jax.pmap(lambda x: jax.lax.map(gradient, x))(np.ones((4, 50))).block_until_ready()
    assert set(states) - {threading.get_ident()}
    assert len(states) == len(set(states))


def sharded_data_stays_sharded_and_gives_the_right_gradients():
    y = np.linspace(-1, 3, 16, dtype=np.float32)
    mesh = Mesh(jax.devices(), ("rows",))
    mcmc = lw.MCMC(kernel(), num_chains=2, jit_model_args=True, **SIZES)
    mcmc.run(KEY, jax.device_put(y, NamedSharding(mesh, PartitionSpec("rows"))))
    assert "all-reduce" in mcmc._job.loops[0]._executable.as_text()
    trace = lw.to_arviz(mcmc)
    loc, scale = trace.posterior["loc"], trace.posterior["scale"]
    expected = -loc / 9 + (y.sum() - len(y) * loc) / scale**2
    np.testing.assert_allclose(trace.gradients["loc"], expected, atol=1e-3)


chains_spread_over_devices_give_numpyros_draws()
a_wrapped_model_is_timed_under_numpyros_pmap()
xlas_threads_keep_their_python_state_between_ticks()
sharded_data_stays_sharded_and_gives_the_right_gradients()
