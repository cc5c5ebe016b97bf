"""An index that JAX clamps is a fault wherever it points, unless the model asked for that."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import leapwatch as lw
from leapwatch._inspection.indexing import clamped
from leapwatch._inspection.target import Target
from tests.models import noise
from tests.models.detectors import diagnosis_of

U = np.array([0.5, -1.0, 2.0])


def with_predictor(read, first):
    ids = np.arange(3) + first

    def model():
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(b * read(jnp.asarray(U), ids), 1), obs=U)

    return model


def in_a_while_loop(u, ids):
    def step(now):
        return now[0] + 1, now[1] + u[now[0]]

    return jax.lax.while_loop(lambda now: now[0] <= ids[-1], step, (0, 0.0))[1]


CLAMPING = {
    "an array of indices": lambda u, ids: u[ids],
    "one index": lambda u, ids: u[int(ids[-1])],
    "below the start": lambda u, ids: u[-1 - ids],
    "a second axis": lambda u, ids: jnp.stack([u, u])[1, ids],
    "get with no mode": lambda u, ids: u.at[ids].get(),
    "under jit": lambda u, ids: jax.jit(lambda i: u[i])(ids),
    "under vmap": lambda u, ids: jax.vmap(lambda i: u[i])(ids),
    "in a scan": lambda u, ids: jax.lax.scan(lambda i, _: (i + 1, u[i]), ids[0], None, 3)[1],
    "in a branch": lambda u, ids: jax.lax.cond(u[0] > 0, lambda: u[ids], lambda: u),
    "in a while loop": in_a_while_loop,
}
ASKED_FOR = {
    "clip": lambda u, ids: u.at[ids].get(mode="clip"),
    "clip one": lambda u, ids: u.at[jnp.asarray(ids)[-1]].get(mode="clip"),
    "fill": lambda u, ids: u.at[ids].get(mode="fill", fill_value=0),
    "take": lambda u, ids: jnp.take(u, ids, mode="clip"),
    "a slice": lambda u, ids: u[1:9].sum(),
    "dynamic_slice": lambda u, ids: jax.lax.dynamic_slice(u, (ids[-1],), (3,)),
    "a branch not taken": lambda u, ids: jax.lax.cond(u[0] < 0, lambda: u[ids], lambda: u),
}


def is_found(read, first):
    return bool(clamped(Target(with_predictor(read, first), (), {}), [np.zeros(1)]))


@pytest.mark.stack
@pytest.mark.parametrize("name", CLAMPING)
def test_an_index_out_of_range_is_found_and_one_within_is_not(name):
    assert is_found(CLAMPING[name], first=1)
    assert not is_found(CLAMPING[name], first=0)


@pytest.mark.stack
@pytest.mark.parametrize("name", ASKED_FOR)
def test_a_mode_that_the_model_asked_for_is_no_fault(name):
    assert not is_found(ASKED_FOR[name], first=1)


def test_check_names_the_line_and_a_run_is_not_trusted():
    model = with_predictor(CLAMPING["an array of indices"], first=1)
    (finding,) = lw.check(model).findings
    assert finding.kind == "bad-data"
    assert "`u[ids]` (test_indices.py:" in finding.message
    read = U[[1, 2, 2]]
    precision = 1 + read @ read
    exact = read @ U / precision + noise(0, 4, 300) / np.sqrt(precision)
    verdict = diagnosis_of(model, {"b": exact}).verdict
    assert str(verdict) == "Do not trust these draws: an index is out of bounds."
