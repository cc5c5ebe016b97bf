"""Compiles each structure of program once, whatever data and numbers it has."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from leapwatch._compat.jax import QUICK_OPTIONS, compile_afresh, platform_of
from leapwatch._model.trees import host_leaves, rebuild
from leapwatch._programs import disk
from leapwatch._programs.labels import Unshareable
from leapwatch._programs.lifting import lift
from leapwatch._programs.recent import Recent
from leapwatch._programs.steps import Routine, Value, description, run
from leapwatch._types import Array, Options, Program, PyTree

_log = logging.getLogger("leapwatch")

# The executables that this process used last.
recent = Recent[jax.stages.Compiled](most=32)


class Requested(NamedTuple):
    """A function that may still be compiling, and the ``key`` of its executable."""

    program: Future[Program]
    is_compiled_now: bool
    key: str


def request(
    traced: jax.stages.Traced, sharding: Sharding, options: Options, folds: bool
) -> Requested | None:
    """The program, compiled in the background if it must be. ``None`` if it cannot be shared.

    If it ``folds``, what depends on its data alone is worked out once, and not at each call.
    """
    device, *others = sharding.device_set
    try:
        if others:
            raise Unshareable("it runs on several devices")
        once, main = lift(traced.jaxpr, platform_of(device), folds)
    except Unshareable as reason:
        _log.info("A program is compiled for its own data alone, because %s.", reason)
        return None
    donated = [i for i, info in enumerate(jax.tree.leaves(traced.args_info)) if info.donated]
    given = main.inputs[len(jax.tree.leaves(traced.args_info)) :]
    placed = _placed([*once.inputs, *given], sharding)
    made = _executable(main, sharding, options, donated)
    if once.outputs:
        folded = _executable(once, sharding, QUICK_OPTIONS, []).program.result()
        placed.update(zip(once.outputs, folded(*map(placed.get, once.inputs)), strict=True))
    constants = [placed[value] for value in given]
    structure: PyTree = jax.tree.structure(traced.out_info)

    def program(executable: Program, *arguments: PyTree) -> PyTree:
        return structure.unflatten(executable(*jax.tree.leaves(arguments), *constants))

    return made._replace(program=in_background(lambda: partial(program, made.program.result())))


def compile_shared(traced: jax.stages.Traced) -> Future[Program]:
    """For a short-lived program on the default device."""
    if requested := request(traced, jax.device_put(0).sharding, QUICK_OPTIONS, folds=False):
        return requested.program
    return in_background(partial(traced.lower().compile, QUICK_OPTIONS))


def split_key(key: jax.Array, count: int) -> jax.Array:
    """``jax.random.split``, which otherwise takes each process a fifth of a second to compile."""
    key = rebuild(key, host_leaves(key))
    traced = jax.jit(jax.random.split, static_argnums=1).trace(key, count)
    return compile_shared(traced).result()(key)


def in_background(work: Callable[[], Any]) -> Future[Any]:
    pool = ThreadPoolExecutor(1, "leapwatch-compile")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def _placed(values: Sequence[Value], sharding: Sharding) -> dict[Value, Any]:
    """The constants among them, on the device. The user may edit an array of theirs later."""
    constants = list(dict.fromkeys(value for value in values if value.data is not None))
    copies = [x.data.copy() if isinstance(x.data, np.ndarray) else x.data for x in constants]
    return dict(zip(constants, jax.device_put(copies, sharding), strict=True))


def _executable(
    routine: Routine, sharding: Sharding, options: Options, donated: list[int]
) -> Requested:
    device = next(iter(sharding.device_set))
    lines = [disk.setting(device), f"{options} {donated} {sharding}", *description(routine)]
    key = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    counts = len(routine.inputs), len(routine.outputs)
    if found := recent.get(key) or disk.load(key, device, *counts):
        recent.put(key, found)
        return Requested(in_background(lambda: found), False, key)

    def leapwatch_program(*inputs: Array) -> list[Array]:
        return run(routine, {}, *inputs)

    types = [
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, sharding=sharding) for x in routine.inputs
    ]
    jitted = jax.jit(leapwatch_program, donate_argnums=donated, out_shardings=sharding)
    lowered = jitted.lower(*types)

    def make() -> jax.stages.Compiled:
        made = compile_afresh(lowered, options)
        recent.put(key, made)
        disk.save(key, made)
        return made

    return Requested(in_background(make), True, key)
