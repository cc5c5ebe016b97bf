"""All that differs between the releases of JAX that we support."""

import functools
import gc
import itertools
import math
import operator
import os
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax._src import cache_key, compiler, config, dtypes, xla_bridge
from jax._src.core import trace_state_clean
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var

from leapwatch._types import Array, Options, Program, PyTree

# Two faults were seen in 0.10, and in neither 0.7 nor 0.12.
_BETWEEN_TESTED = (0, 8) <= jax.__version_info__ < (0, 12)
_WIDE = ("float64", "int64", "uint64", "complex128")
_LAPACK = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}
# Operations that merely call a program. To step into one that is not plain is to lose the
# derivative that it declares.
PLAIN_CALLS = {"jit", "pjit", "closed_call"}
CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
FACTORISATIONS = {"cholesky", "lu", "eigh", "svd", "qr", "triangular_solve"}

# These save a quarter to a half of the compiler's time, and slow a gradient a little.
HASTY_OPTIONS: Options = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    HASTY_OPTIONS["xla_cpu_use_fusion_emitters"] = False
# For a program that runs too few times to repay any of the optimiser's work.
QUICK_OPTIONS = HASTY_OPTIONS | {"xla_backend_optimization_level": 0}


def enable_x64(enabled: bool = True) -> AbstractContextManager[object]:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(enabled)


def under_transform() -> bool:
    """Whether an outer ``jit``, ``vmap`` or ``pmap`` is tracing us."""
    return not trace_state_clean()


def unfused(always: jax.Array, write: Program, buffers: PyTree, *values: PyTree) -> PyTree:
    """Call ``write`` so that the values round as they do in NumPyro's loop, which has a branch.

    In 0.10, an ``exp`` that XLA fuses with a write is a polynomial that differs in the last bit.
    """
    if not _BETWEEN_TESTED:
        return write(buffers, *values)
    return jax.lax.cond(always, write, lambda buffers, *_: buffers, buffers, *values)


def refresh_narrowed_arrays() -> None:
    """Bring JAX's 32-bit copies of NumPy's 64-bit arrays up to date.

    From 0.10 it keeps such a copy by the array's identity, and so misses an edit in place. It holds
    the array by a weak reference, which is how we find those that it may have copied.
    """
    if jax.__version_info__ < (0, 8) or jax.config.jax_enable_x64:
        return
    # No Python runs until the list is made, so no other thread can be caught building an object.
    every, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
    is_weak = map(functools.partial(operator.is_, weakref.ref), map(type, again))
    for reference in list(itertools.compress(every, is_weak)):
        array = reference()
        if type(array) is np.ndarray and array.dtype.name in _WIDE:
            with np.errstate(all="ignore"):
                np.asarray(dtypes.canonicalize_value(array))[...] = array


def with_fresh_arrays(tree: Any, depth: int = 3) -> Any:
    """With copies of its NumPy arrays, and of those that its functions close over or name.

    JAX would hand out its 32-bit copies of the same arrays, even under ``enable_x64``.
    """

    def fresh(x: Any) -> Any:
        inner = functools.partial(with_fresh_arrays, depth=depth - 1)
        if depth and isinstance(x, functools.partial):
            return functools.partial(inner(x.func), *inner(x.args), **inner(x.keywords))
        if depth and isinstance(x, types.FunctionType):
            names = (n for n in x.__code__.co_names if type(x.__globals__.get(n)) is np.ndarray)
            scope = x.__globals__ | {name: x.__globals__[name].copy() for name in names}
            cells = tuple(types.CellType(inner(c.cell_contents)) for c in x.__closure__ or ())
            made = types.FunctionType(x.__code__, scope, x.__name__, inner(x.__defaults__), cells)
            made.__kwdefaults__ = inner(x.__kwdefaults__)
            return made
        return x.copy() if isinstance(x, np.ndarray) else x

    return jax.tree.map(fresh, tree)


def has_buffer_callback() -> bool:
    return jax.default_backend() in ("cpu", "gpu", "cuda", "rocm")


def called(equation: JaxprEqn) -> Any:
    """The program that an operation merely calls, if it is one of `CALLS`."""
    if equation.primitive.name not in CALLS:
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def is_own_primitive(primitive: Primitive) -> bool:
    """Whether JAX itself defines this operation."""
    return primitive in _own_primitives()


@functools.cache
def _own_primitives() -> set[Primitive]:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src")]
    found = (value for module in modules for value in vars(module).copy().values())
    return {value for value in found if issubclass(type(value), Primitive)}


def platform_of(device: Any) -> str:
    """As ``jax.lax.platform_dependent`` names it, which for a GPU is by its maker."""
    return xla_bridge.canonicalize_platform(device.platform)


def compile_afresh(lowered: jax.stages.Lowered, options: Options) -> jax.stages.Compiled:
    """Keeps it out of JAX's own cache, if that is on. The setting holds in this thread alone.

    An executable that came from there serialises without its code, and then fails when it is run.
    """
    with config.persistent_cache_min_compile_time_secs(math.inf):
        return lowered.compile(dict(options))


def compiler_identity(device: Any) -> str:
    """JAX's own cache key for an empty program: its release, its flags and the processor."""
    return _compiler_identity(device, os.environ.get("XLA_FLAGS"))


@functools.cache
def _compiler_identity(device: Any, _flags: str | None) -> str:
    module: Any = jax.jit(lambda: ()).lower().compiler_ir()
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    return cache_key.get(module, np.array([device]), options, device.client)


def inner_programs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """The bodies of a call, a loop or a branch."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, ClosedJaxpr | Jaxpr):
                yield getattr(item, "jaxpr", item)


def all_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        for inner in inner_programs(equation):
            yield from all_equations(inner.eqns)


def evaluate(equation: JaxprEqn, inputs: Sequence[Array]) -> list[jax.Array]:
    primitive = equation.primitive
    params: Any = primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    outputs = primitive.bind(*functions, *inputs, **params)
    return outputs if primitive.multiple_results else [outputs]


def with_outputs(program: ClosedJaxpr, indices: Sequence[int]) -> ClosedJaxpr:
    """The same program, which gives the first result of each of these operations."""
    inner, equations = program.jaxpr, list(program.eqns)
    for i in indices:
        # A result that nothing uses may have been marked as one to drop.
        first, *rest = equations[i].outvars
        equations[i] = equations[i].replace(outvars=[Var(first.aval), *rest])
    outputs = [equations[i].outvars[0] for i in indices]
    return ClosedJaxpr(inner.replace(eqns=equations, outvars=outputs), program.consts)


def hangs_beside_another(equation: JaxprEqn) -> bool:
    """Whether running this in several threads at once can stop a CPU for good.

    In 0.10 a batched LAPACK call blocks one of XLA's threads until others have done its work, so
    as many such calls as there are cores wait for ever.
    """
    if not _BETWEEN_TESTED or equation.primitive.name not in _LAPACK:
        return False
    matrix: Any = equation.invars[-1 if "solve" in equation.primitive.name else 0].aval
    return math.prod(matrix.shape[:-2]) > 1


def scan_sizes(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many carried.

    Versions describe the three kinds of input differently, but their ranks tell as well.
    """
    body = equation.params["jaxpr"].jaxpr

    def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.outvars)
    return whole(equation.invars, body.invars) - carried, carried


def frames_of(equation: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    """The stack that made an operation, innermost first, within the function that was traced."""
    traceback = equation.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    # JAX 0.7 also keeps the frames further out, which in a cached trace are another caller's.
    return itertools.takewhile(lambda f: f[0].co_name != "trace_to_jaxpr_dynamic", frames)
