"""A shared executable must compute what the traced function does, whatever it was compiled for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from leapwatch._compat.jax import QUICK_OPTIONS
from leapwatch._programs import shared
from leapwatch._programs.lifting import OWN_NUMBERS, USERS_NUMBERS, lift

X = np.array([0.3, -1.2, 2.0], np.float32)


@pytest.fixture(autouse=True)
def _no_disk(monkeypatch):
    monkeypatch.setenv("LEAPWATCH_CACHE", "off")


def requested(function, folds=True):
    traced = jax.jit(lambda x: function(x)).trace(X)
    return shared.request(traced, jax.device_put(0).sharding, QUICK_OPTIONS, folds)


def agrees(function, folds=True):
    """Gives whether it had to be compiled."""
    found = requested(function, folds)
    ours, theirs = found.program.result()(X), jax.jit(lambda x: function(x))(X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, atol=1e-6), ours, theirs)
    return found.is_compiled_now


def with_rule(slope, data):
    @jax.custom_jvp
    def own(x):
        return jnp.sum(x * data)

    own.defjvp(lambda x, dx: (own(*x), slope * jnp.sum(dx[0] * data)))
    return own


def with_reverse_rule(slope, data):
    @jax.custom_vjp
    def own(x):
        return jnp.sum(x * data)

    own.defvjp(lambda x: (own(x), None), lambda _, g: (slope * g * data,))
    return own


def under_scopes(a, data, x):
    with jax.named_scope(OWN_NUMBERS), jax.named_scope(USERS_NUMBERS):
        return a * x + data


def filled_twice(a, data, x):
    def fill():
        return jnp.broadcast_to(data, (2, 3))

    outer = fill()
    return lax.fori_loop(0, 2, lambda _, y: y * fill() + a, outer * x) - outer


# Each is a function of a number, an array of data, and the program's argument.
PROGRAMS = {
    "arithmetic": lambda a, data, x: {"y": a * x + jnp.log1p(data**2) / a, "own": (data, a)},
    "index": lambda a, data, x: x[np.argsort(data)].at[np.argsort(-data)].add(a),
    "jit": lambda a, data, x: jax.jit(lambda x: x * a + data)(x),
    "scan": lambda a, data, x: lax.scan(
        lambda c, row: (a * c + row * data.sum(), c), x[0], x * data, reverse=True
    ),
    "while": lambda a, data, x: lax.while_loop(
        lambda y: y[0] < 9 * a, lambda y: y + data**2 + a, x
    ),
    "batched while": lambda a, data, x: jax.vmap(
        lambda y: lax.while_loop(lambda y: y < 3 * a, lambda y: y + a + data[0] ** 2, y)
    )(x),
    "cond": lambda a, data, x: lax.cond(x @ data > 0, lambda: x * a, lambda: x + data),
    "linear algebra": lambda a, data, x: jax.grad(
        lambda x: jnp.linalg.solve(jnp.outer(data, data) + a * jnp.diag(jnp.exp(x)), x).sum()
    )(x),
    "diagonal": lambda a, data, x: jnp.diagonal(jnp.outer(x, data) + a),
    "several results": lambda a, data, x: lax.sort((jnp.full(3, a), jnp.ones(3)))[0] * x + data,
    "random": lambda a, data, x: (
        x + data + a * jax.random.normal(jax.random.key(int(10 * a)), (3,))
    ),
    "custom_jvp": lambda a, data, x: jax.value_and_grad(with_rule(a, data))(x),
    "custom_vjp": lambda a, data, x: jax.value_and_grad(with_reverse_rule(a, data))(x),
    "remat": lambda a, data, x: jax.grad(jax.checkpoint(lambda x: jnp.sin(a * x) @ data))(x),
    "scopes": under_scopes,
    "one broadcast in and out of a loop": filled_twice,
}


@pytest.mark.parametrize("folds", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_data_and_numbers_compile_nothing_and_give_their_own_results(name, folds):
    first, second = np.float32([[0.5, -1, 2], [-0.7, 1.5, 0.1]])
    assert agrees(lambda x: PROGRAMS[name](1.0, first, x), folds)
    is_new = agrees(lambda x: PROGRAMS[name](2.5, second, x), folds)
    # A seed is an integer, which stays in a program unless it is folded.
    assert is_new == (name == "random" and not folds)


def own_number(a, x):
    with jax.named_scope(OWN_NUMBERS):
        return a * x


def through_solve(a, x):
    return lax.custom_linear_solve(lambda v: a * v, x, lambda _, b: b / a)


# Each pair differs in one thing that is part of the program.
LOOKALIKES = {
    "operation": (jnp.sin, jnp.cos),
    "order": (lambda x: x - X, lambda x: X - x),
    "slice": (lambda x: x[:2], lambda x: x[1:]),
    "integer power": (lambda x: x**2, lambda x: x**3),
    "quick power": (lambda x: jnp.abs(x) ** 2.0, lambda x: jnp.abs(x) ** 0.5),
    "infinity": (lambda x: jnp.minimum(x, np.inf), lambda x: jnp.minimum(x, -np.inf)),
    "padding": (lambda x: lax.pad(x, 0.0, [(1, 0, 0)]), lambda x: lax.pad(x, 1.0, [(1, 0, 0)])),
    "integer": (lambda x: x.astype(int) + 1, lambda x: x.astype(int) + 2),
    "scatter": (lambda x: x.at[np.array([0, 0])].add(5), lambda x: x.at[np.array([0, 0])].max(5)),
    "direction": (lambda x: lax.cumsum(x), lambda x: lax.cumsum(x, reverse=True)),
    "turns": tuple(
        lambda x, n=n: lax.scan(lambda c, _: (c * x, 0), x, length=n)[0] for n in (2, 3)
    ),
    "outputs": (lambda x: (x + 1, x * x), lambda x: (x * x, x + 1)),
    "same array": (lambda x: x * X + X, lambda x: x * X + (X + 1)),
    "own number": (lambda x: own_number(2.0, x), lambda x: own_number(3.0, x)),
    "inner number": (lambda x: through_solve(2.0, x), lambda x: through_solve(3.0, x)),
    "generator": tuple(
        lambda x, impl=impl: jax.random.uniform(jax.random.key(x.argmax(), impl=impl))
        for impl in ("rbg", "unsafe_rbg")
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_programs_that_differ_in_one_thing_are_not_confused(name):
    assert [agrees(function) for function in LOOKALIKES[name]] == [True, True]


NUMBERS = st.sampled_from([0.0, -0.0, 0.5, 1.0, 2.0, -3.0, 1e-3])
STEPS = st.sampled_from([jnp.add, jnp.multiply, jnp.maximum, lambda x, a: jnp.abs(x + 9) ** a])


@settings(max_examples=40)
@given(st.lists(st.tuples(STEPS, NUMBERS, st.booleans()), min_size=1, max_size=3))
def test_any_chain_of_steps_agrees_after_any_others(steps):
    def function(x):
        for step, number, is_array in steps:
            x = step(x, jnp.full(3, number) if is_array else number)
        return x

    agrees(function)


def test_a_setting_that_changes_the_result_is_part_of_the_key():
    def draw(x):
        return jax.random.uniform(jax.random.key(x.argmax()), (3,))

    with jax.threefry_partitionable(True):
        agrees(draw)
    with jax.threefry_partitionable(False):
        assert agrees(draw)


def test_an_array_edited_in_place_changes_no_program_that_was_made_before():
    data = X.copy()
    program = requested(lambda x: x * data).program.result()
    data[:] = 0
    np.testing.assert_allclose(program(X), X * X)


def test_what_a_description_cannot_show_is_not_shared():
    foreign = Primitive("sin")
    foreign.def_abstract_eval(lambda x: x)
    mlir.register_lowering(foreign, mlir.lower_fun(jnp.cos, multiple_results=False))

    def prints(x):
        jax.debug.print("{}", x)
        return x

    assert requested(foreign.bind) is None
    assert requested(lambda x: jax.pure_callback(np.sin, X, x)) is None
    assert requested(prints) is None


def names(block):
    return [step.equation.primitive.name for step in block.steps]


def test_work_on_the_data_alone_is_set_aside_but_no_broadcast_is():
    def function(x):
        return lax.scan(lambda c, _: (c * lax.lgamma(X + 5) + jnp.full(3, 2.0), 0), x, length=2)[0]

    once, main = lift(jax.make_jaxpr(function)(X), "cpu", folds=True)
    assert "lgamma" in names(once)
    assert names(main.steps[0].bodies[0]) == ["mul", "broadcast_in_dim", "add"]


def test_small_data_are_not_made_into_a_huge_argument():
    def function(x):
        line = np.arange(5000, dtype=np.float32)
        return jnp.sum(jnp.abs(jnp.subtract(line[:, None], line)) * x[0])

    main = lift(jax.make_jaxpr(function)(X), "cpu", folds=True).main
    assert max(value.aval.size for value in main.inputs) == 5000


def test_a_model_that_runs_twice_has_its_constants_once():
    def model(x):
        return x * np.log(X + 5) + 0.25

    main = lift(jax.make_jaxpr(lambda x: model(x) / model(x))(X), "cpu", folds=True).main
    assert len(main.inputs) == 3
