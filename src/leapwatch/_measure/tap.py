"""A tap that calls the host whenever a traced program evaluates, or differentiates, its input."""

import ctypes
import functools
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from leapwatch._estimate import clock
from leapwatch._estimate.ticks import Compilations, Source, Ticks
from leapwatch._estimate.timing import Unit

_LOOPS = {"while_loop", "scan", "fori_loop"}
_FLOOR_TICKS = 300
_thread = threading.local()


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


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def tap(inputs: Any, ticks: Ticks, *, plain: bool) -> None:
    """Tick for each gradient through ``inputs`` and, if ``plain``, for each evaluation too.

    Nothing is returned: the tap hangs off the side, so the model's own arithmetic is untouched.
    """
    leaves = [
        leaf
        for leaf in jax.tree.leaves(inputs)
        if is_traced(leaf) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    # JAX cannot lower this kind of callback for a TPU.
    if not leaves or jax.default_backend() == "tpu":
        return
    in_loop = _inside_compiled_loop()

    def emit(unit: Unit, x: jax.Array) -> None:
        if not is_traced(x):
            ticks.tick(Source(unit, in_loop=False, floor=0.0))
            return
        source = Source(unit, in_loop, _floor())
        ticks.traced()
        _call_host(functools.partial(ticks.tick, source), x)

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
    probe(sum(leaf[(0,) * leaf.ndim].astype(float) for leaf in leaves))


def _call_host(tick: Callable[[int, int], None], x: jax.Array) -> None:
    """Call ``tick(evaluations, device)`` at run time, without reading any device memory."""

    def on_device(device: int) -> Callable[[jax.Array], None]:
        def callback(context: Any, out: Any, batch: Any) -> None:
            _keep_thread_state()
            tick(int(np.prod(batch.shape)) if batch.shape else 1, device)

        call = buffer_callback(callback, (), has_side_effect=True, vmap_method="expand_dims")
        return lambda x: call(x) and None

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        devices = int(np.prod([mesh.shape[axis] for axis in mesh.manual_axes]))
        index = jax.lax.axis_index(mesh.manual_axes)
        jax.lax.switch(index, [on_device(device) for device in range(devices)], x)
    else:
        on_device(0)(x)


def _keep_thread_state() -> None:
    """Stop Python from making and dropping a state for XLA's thread at every call to the host.

    That took 50 µs a call. Python keeps the state for as long as this one claim on it stands.
    """
    if not hasattr(_thread, "kept"):
        _thread.kept = True
        ctypes.pythonapi.PyGILState_Ensure()


def _inside_compiled_loop() -> bool:
    return any(
        frame.f_code.co_name in _LOOPS and frame.f_globals.get("__name__", "").startswith("jax.")
        for frame, _ in traceback.walk_stack(None)
    )


@functools.cache
def _floor() -> float:
    """The seconds that one tick costs, from a loop that does nothing else."""

    def measure() -> float:
        ticks = Ticks(Compilations(), lambda timing: None)
        tick = functools.partial(ticks.tick, Source("value", in_loop=True, floor=0.0))

        def body(_: int, x: jax.Array) -> jax.Array:
            _call_host(tick, x)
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
