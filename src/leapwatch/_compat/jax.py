"""All that differs between the releases of JAX that we support."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import jax
import jax.experimental
from jax._src.core import trace_state_clean
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from leapwatch._types import Array

# In 0.10 a batched LAPACK call blocks one of XLA's threads until the others have done its work, so
# as many such calls as there are cores wait for ever. 0.7 and 0.12 are known to be safe.
_LAPACK_CAN_HANG = (0, 8) <= jax.__version_info__ < (0, 12)
_LAPACK = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def enable_x64(enabled: bool = True) -> AbstractContextManager[object]:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(enabled)


def under_transform() -> bool:
    """Whether an outer ``jit``, ``vmap`` or ``pmap`` is tracing us."""
    return not trace_state_clean()


def has_buffer_callback() -> bool:
    return jax.default_backend() in ("cpu", "gpu", "cuda", "rocm")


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


def hangs_beside_another(equation: JaxprEqn) -> bool:
    """Whether running this in several threads at once can stop a CPU for good."""
    if not _LAPACK_CAN_HANG or equation.primitive.name not in _LAPACK:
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
