"""A tap that calls the host whenever a traced program evaluates, or differentiates, its input."""

import functools
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from leapwatch._compat.jax import has_buffer_callback
from leapwatch._timing import clock
from leapwatch._timing.ticks import Compilations, Source, Ticks
from leapwatch._timing.timing import Unit
from leapwatch._types import PyTree
from leapwatch._wrapper.host_call import call_host, keep

_LOOPS = {"while_loop", "scan", "fori_loop"}
_KERNELS = ("numpyro.infer.hmc", "blackjax.mcmc.")
# What Python may take between two iterations. NumPyro's bar takes up to about half of this.
_PYTHON_SECONDS = 2e-3
_FLOOR_TICKS = 300


@functools.cache
def compiler_activity() -> Compilations:
    """The process's tally of tracing and compilation. It starts listening at first use."""
    tally = Compilations()

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            tally.events += 1
            tally.seconds += duration_secs
            tally.programs += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    return tally


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def tap(inputs: PyTree, ticks: Ticks, *, plain: bool) -> None:
    """Tick for each gradient through ``inputs`` and, if ``plain``, for each evaluation too.

    Nothing is returned: the tap hangs off the side, so the model's own arithmetic is untouched.
    """
    leaves = [
        leaf
        for leaf in jax.tree.leaves(inputs)
        if is_traced(leaf) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    if not leaves or not has_buffer_callback():
        return
    in_loop, stepped = _surroundings()
    returned = False

    def emit(unit: Unit, x: jax.Array) -> None:
        if not is_traced(x):
            ticks.tick(Source(unit, in_loop=False, floor=0.0))
            return
        source = Source(unit, in_loop, _floor() + stepped * _PYTHON_SECONDS)
        ticks.traced()
        # If we have returned, JAX is differentiating a finished trace, as in grad(jit(f)). It
        # would then be free to prune or to repeat a call that it does not know to be an effect.
        call_host(functools.partial(ticks.tick, source), x, declare=returned)

    @jax.custom_jvp
    def probe(x: jax.Array) -> jax.Array:
        if plain:
            emit("value", x)
        return x

    @probe.defjvp
    def probe_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
        # A second derivative differentiates this rule too, and a callback has no derivative.
        emit("gradient", jax.lax.stop_gradient(primals[0]))
        return primals[0], tangents[0]

    # One element of each input is enough to be differentiated, and batched, along with it.
    keep(probe(sum(leaf[(0,) * leaf.ndim].astype(float) for leaf in leaves)))
    returned = True


def _surroundings() -> tuple[bool, bool]:
    """Whether we are in a compiled loop, and whether in a kernel that has no such loop round it."""
    in_loop = stepped = False
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in _LOOPS and module.startswith("jax."):
            in_loop, stepped = True, False
        elif module.startswith(_KERNELS):
            stepped = True
    return in_loop, stepped


@functools.cache
def _floor() -> float:
    """The seconds that one tick costs, from a loop that does nothing else."""

    def measure() -> float:
        ticks = Ticks(Compilations(), lambda timing: None)
        tick = functools.partial(ticks.tick, Source("value", in_loop=True, floor=0.0))

        def body(_: int, x: jax.Array) -> jax.Array:
            call_host(tick, x, declare=True)
            return x + 1

        loop = jax.jit(lambda x: jax.lax.fori_loop(0, _FLOOR_TICKS, body, x))
        times = []
        for _ in range(4):
            start = clock.now()
            loop(0.0).block_until_ready()
            times.append(clock.now() - start)
        return min(times) / _FLOOR_TICKS

    # We are called in the middle of a trace, and a new thread is outside it.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()
