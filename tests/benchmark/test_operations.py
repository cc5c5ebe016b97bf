"""The lines and cures of heavy operations. Their times here come from their sizes, not a clock."""

import re

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import leapwatch as lw
from leapwatch._benchmark import operations
from leapwatch._benchmark.interpreter import rough_work
from leapwatch._benchmark.operations import slow_operation, time_operations
from leapwatch._model.model import Model

Y = np.random.default_rng(0).normal(size=60)
KERNEL = np.exp(-np.abs(Y[:, None] - Y)) + np.eye(60)


def diagonal():
    sample(
        "y", dist.MultivariateNormal(0, sample("x", dist.HalfNormal()) ** 2 * jnp.eye(60)), obs=Y
    )


def constant():
    sample("y", dist.MultivariateNormal(sample("x", dist.Normal()), jnp.asarray(KERNEL)), obs=Y)


def one_hot():
    sample(
        "y",
        dist.Normal(np.eye(30)[np.arange(60) % 30] @ sample("x", dist.Normal().expand([30]))),
        obs=Y,
    )


def regression():
    sample("y", dist.Normal(KERNEL @ sample("x", dist.Normal().expand([60]))), obs=Y)


def rows_of(fn, monkeypatch):
    monkeypatch.setattr(operations, "_time_alone", lambda eqn, _: 1e-9 * rough_work(eqn))
    monkeypatch.setattr(operations, "SLOW_SECONDS", 0)
    model = Model(fn, (), {})
    position = {"x": np.ones(model.survey.layout.shapes["x"], np.float32)}
    return time_operations(model, position, lw.Estimate(1e-6, 0, 9, True), False)


@pytest.mark.parametrize(
    ("fn", "cure"),
    [(diagonal, "use dist.Normal"), (one_hot, "index with")],
)
def test_a_wasteful_operation_is_named_with_its_line_and_cure(fn, cure, monkeypatch):
    rows = rows_of(fn, monkeypatch)
    finding = slow_operation(rows)
    assert finding.kind == "slow-operation"
    first = fn.__code__.co_firstlineno
    assert first < int(re.search(r"at test_operations.py:(\d+)", finding.message)[1]) <= first + 4
    assert cure in finding.message
    assert sum(row.share for row in rows) <= 1 + 1e-9


def test_a_constant_matrix_is_not_blamed_since_the_compiler_factorises_it_once(monkeypatch):
    (row,) = rows_of(constant, monkeypatch)
    assert (row.operations, row.advice) == (("triangular_solve",), "")


def test_a_regressions_own_product_is_listed_but_is_no_finding(monkeypatch):
    rows = rows_of(regression, monkeypatch)
    assert rows[0].operations == ("dot_general",)
    assert slow_operation(rows) is None
