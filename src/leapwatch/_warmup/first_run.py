"""A model's first run, in which NumPyro validates values and settles each ``param``.

Run one operation at a time, it compiles dozens of small programs. Most models need none of that.
"""

import logging
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from numpyro import handlers
from numpyro.infer.util import initialize_model

from leapwatch._compat.jax import frames_of, with_outputs
from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._model.translated import own_start, translation_of
from leapwatch._programs.shared import compile_shared
from leapwatch._types import Args, Array, Density, InitStrategy, Kwargs, ModelFn

_log = logging.getLogger("leapwatch")

# The kinds of site that keep the value of the model's first run.
_HELD = ("param", "mutable")


def prepare(
    fn: ModelFn, args: Args, kwargs: Kwargs, key: jax.Array, strategy: InitStrategy
) -> Callable[..., Density]:
    """What ``initialize_model`` gives for this key: a function from arguments to their potential.

    It raises what NumPyro raises. All but the model's first run is traced, and costs no arithmetic.
    """
    strategy = own_start(fn, strategy)
    # A translated model validates nothing, and has no `param`.
    if not translation_of(fn):
        fn = handlers.substitute(fn, data=_held_values(fn, args, kwargs, key, strategy))
    potentials = []

    def initialise(key: jax.Array) -> None:
        arguments = {"model_args": args, "model_kwargs": dict(kwargs), "dynamic_args": True}
        info = initialize_model(key, fn, init_strategy=strategy, validate_grad=False, **arguments)
        potentials.append(info.potential_fn)

    jax.eval_shape(initialise, key)
    return potentials[0]


def _held_values(
    fn: ModelFn, args: Args, kwargs: Kwargs, key: jax.Array, strategy: InitStrategy
) -> dict[str, Array]:
    held: dict[str, Array] = {}

    def run(key: jax.Array) -> None:
        seeded = handlers.substitute(handlers.seed(fn, key), substitute_fn=strategy)
        trace = handlers.trace(seeded).get_trace(*args, **kwargs)
        held.update({k: site["value"] for k, site in trace.items() if site["type"] in _HELD})

    def traced_run(key: jax.Array) -> None:
        # A model may keep what it computes from its data, so that has to be real.
        with jax.ensure_compile_time_eval():
            run(key)

    try:
        program = jax.make_jaxpr(traced_run)(key)
        if not held and _is_valid(program, key):
            return {}
    # The model can raise anything. If it is truly at fault, it does so again just below.
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        _log.info("The model's first run could not be traced: %r", error)
    run(key)
    return held


def _is_valid(program: ClosedJaxpr, key: jax.Array) -> bool:
    """While it is traced, NumPyro works out whether parameters are valid, and drops the answers."""
    used = {id(atom) for equation in program.eqns for atom in equation.invars}
    checks = [
        index
        for index, equation in enumerate(program.eqns)
        if equation.outvars and id(equation.outvars[0]) not in used
        if any(code.co_name == "validate_args" for code, _ in frames_of(equation))
    ]
    if not checks:
        return True
    answers = jax.jit(jaxpr_as_fun(with_outputs(program, checks))).trace(key)
    return all(np.all(answer) for answer in compile_shared(answers).result()(key))
