"""A call from a running program to the host, at the least cost that JAX allows."""

import ctypes
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from leapwatch._compat.callers import device_axes

Call = Callable[[jax.Array], None]

_thread = threading.local()


def call_host(tick: Callable[[int, int], None], x: jax.Array, *, declare: bool) -> None:
    """Call ``tick(evaluations, device)`` at run time, without reading any device memory.

    With ``declare``, JAX always learns of the call as an effect, at the cost that is told below.
    """
    _emit(lambda device: _callback(lambda x: tick(math.prod(x.shape), device)), x, declare)


def send_to_host(receive: Callable[[Any, int], None], x: jax.Array) -> None:
    """On a CPU, call ``receive(x, device)`` at run time, unless ``x`` is a lone NaN."""

    def on_device(device: int) -> Call:
        call = _callback(lambda x: receive(x, device))
        return lambda x: call(x) if x.ndim else jax.lax.cond(jnp.isnan(x), lambda _: None, call, x)

    _emit(on_device, x, declare=False)


def _callback(receive: Callable[[Any], None]) -> Call:
    def callback(context: Any, out: Any, batch: Any) -> None:
        _keep_thread_state()
        receive(batch)

    call = buffer_callback(callback, (), has_side_effect=True, vmap_method="expand_dims")
    return lambda x: call(x) or None


def _emit(on_device: Callable[[int], Call], x: jax.Array, declare: bool) -> None:
    if axes := device_axes():
        devices = range(jax.lax.axis_size(axes))
        jax.lax.switch(jax.lax.axis_index(axes), [on_device(device) for device in devices], x)
    elif declare or not _is_synchronous():
        on_device(0)(x)
    else:
        _undeclared.bind(x, call=on_device(0))


def keep(x: jax.Array) -> None:
    """Stop JAX from pruning what made ``x``, and so any call to the host within it."""
    if _is_synchronous():
        _undeclared.bind(jax.lax.stop_gradient(x), call=lambda x: None)


def _is_synchronous() -> bool:
    """On a lone CPU device, a program that calls the host has ended by the time that it returns."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def _keep_thread_state() -> None:
    """Stop Python from making and dropping a state for XLA's thread at every call to the host.

    That took 50 µs a call. Python keeps the state for as long as this one claim on it stands.
    """
    if not hasattr(_thread, "kept"):
        _thread.kept = True
        ctypes.pythonapi.PyGILState_Ensure()


def _run(x: jax.Array, *, call: Call) -> list[jax.Array]:
    call(x)
    return []


# JAX starts a program that declares an effect by its slow route, which takes over a millisecond
# for each iteration under NumPyro's bar. This runs ``call`` and declares nothing. The price is that
# ``jax.effects_barrier`` does not wait for it, so it serves only where there is no need to wait.
_undeclared = Primitive("leapwatch_call")
_undeclared.multiple_results = True
_undeclared.def_impl(_run)
_undeclared.def_abstract_eval(lambda x, call: [])
mlir.register_lowering(_undeclared, mlir.lower_fun(_run), cacheable=False)
batching.primitive_batchers[_undeclared] = lambda xs, _, **kw: (_undeclared.bind(*xs, **kw), [])
# The rule's arguments differ between versions of JAX, but the equation is always the last.
partial_eval.dce_rules[_undeclared] = lambda *args: ([True], args[-1])
