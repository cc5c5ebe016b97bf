"""A tap that calls the host whenever a traced program evaluates, or differentiates, its input."""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from leapwatch._compat.callers import beside, surroundings
from leapwatch._compat.jax import has_buffer_callback
from leapwatch._timing import clock
from leapwatch._timing.ticks import Compilations, Source, Ticks
from leapwatch._timing.timing import Unit
from leapwatch._types import PyTree
from leapwatch._wrapper.host_call import call_host, keep, send_to_host

_FLOOR_TICKS = 300
# A model's own work pushes Python out of the caches, and a tick then took up to this much longer.
_COLD_FACTOR = 3
_MOST_STEPS_UNSEEN = 16


@functools.cache
def compiler_activity() -> Compilations:
    """The process's tally of tracing and compilation. It starts listening at first use."""
    tally = Compilations()

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            tally.events += 1
            tally.programs += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    return tally


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Tap:
    """Sends the evaluations of one function to its `Ticks`."""

    def __init__(self, ticks: Ticks) -> None:
        self._ticks = ticks
        self._latest: dict[str, weakref.ref[object]] = {}

    def attach(self, inputs: PyTree, *, plain: bool) -> None:
        """Tick for each gradient through ``inputs`` and, if ``plain``, for each evaluation too.

        The tap hangs off the side, so the model's own arithmetic is untouched.
        """
        leaves = [
            leaf
            for leaf in jax.tree.leaves(inputs)
            if is_traced(leaf) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)
        ]
        if not leaves or not has_buffer_callback():
            return
        ticks, around, returned = self._ticks, surroundings(), False
        if around.run is not None and self._is_new("run", around.run):
            ticks.traced(restarts=True)
        # The closures below live as long as the program, and must not keep a tracer alive.
        in_loop, stepped, initialising, in_run = *around[:3], around.run is not None

        def emit(unit: Unit, x: jax.Array) -> None:
            if initialising and not returned:
                return
            if not is_traced(x):
                ticks.tick(Source(unit, in_loop=False, floor=0.0))
                return
            ticks.traced(restarts=not in_run)
            in_kernel = unit == "gradient" and not returned
            if in_kernel and self._follow_tree(stepped):
                return
            source = Source(unit, in_loop, _floor(), stepped, in_kernel and self._mark_iteration())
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

    def _follow_tree(self, stepped: bool) -> bool:
        """NumPyro's NUTS counts its own steps, so there a tick or two an iteration are enough."""
        around = surroundings()
        if not around.progress or jax.default_backend() != "cpu":
            return False
        if not self._is_new("iteration", around.iteration):
            return True
        in_subtree, before_subtree, in_last_iteration = around.progress
        source = Source("gradient", True, _floor(), stepped, marked=True)
        # A call within the tree stops XLA from making one kernel of it, so it is there only to
        # leave out Python. That runs after the last step, which is likely to be where it last was.
        with beside(in_subtree if stepped else around.iteration):
            told = -1.0 * in_last_iteration
            if stepped:
                step = before_subtree + in_subtree
                is_due = (step % _MOST_STEPS_UNSEEN == 0) | (step == in_last_iteration - 1)
                told = jnp.where(is_due, jnp.where(step > 0, step, told), jnp.nan)
            send_to_host(functools.partial(self._ticks.step, source), told)
        return True

    def _mark_iteration(self) -> bool:
        """Inside a known kernel, call the host once an iteration, outside the leapfrog loop."""
        iteration = surroundings().iteration
        if iteration is not None and self._is_new("iteration", iteration):
            with beside(iteration):
                call_host(self._ticks.mark, jnp.zeros(()), declare=False)
        return iteration is not None

    def _is_new(self, kind: str, value: object) -> bool:
        """JAX and NumPyro each trace a function several times for one use of it."""
        is_new = kind not in self._latest or self._latest[kind]() is not value
        self._latest[kind] = weakref.ref(value)
        return is_new


@functools.cache
def _floor() -> float:
    """The seconds that one tick may cost, from a loop that does nothing else."""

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
        return _COLD_FACTOR * min(times) / _FLOOR_TICKS

    # We are called in the middle of a trace, and a new thread is outside it.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()
