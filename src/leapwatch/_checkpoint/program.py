"""Recognises a model by its traced program, or where that cannot be compared, at stored draws."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from leapwatch._backends.numpyro.kernels import moving_part
from leapwatch._backends.numpyro.start import Request
from leapwatch._compat import numpyro as private
from leapwatch._driver.recording import Recording
from leapwatch._model.layout import spaced
from leapwatch._model.trees import host_leaves, named_leaves, unstack
from leapwatch._types import ChainState, PyTree

# Raise this when `digest`, or what is traced for it, changes: stored digests are then passed over.
DIGEST_FORMAT = 1
_PROBED_DRAWS = 4
# Another library or machine moves a log-density by less than the first plus the second of its size.
_LP_ABSOLUTE, _LP_RELATIVE = 0.05, 1e-5
_DRAW_TOLERANCE = 1e-3


def digest(function: Callable[..., PyTree], *inputs: PyTree) -> str | None:
    """Covers every operation and constant, and nothing that belongs to one process or device."""
    with contextlib.suppress(Exception):
        hashed = hashlib.sha256()
        _feed(hashed.update, jax.make_jaxpr(function)(*inputs))
        return hashed.hexdigest()
    return None


def _feed(write: Callable[[bytes], None], value: Any) -> None:
    if hasattr(value, "eqns"):
        jaxpr = getattr(value, "jaxpr", value)
        _feed(write, list(getattr(value, "consts", ())))
        numbers: dict[object, int] = {}

        def name(atoms: Any) -> None:
            for atom in atoms:
                own = (
                    atom.val
                    if isinstance(atom, Literal)
                    else numbers.setdefault(atom, len(numbers))
                )
                _feed(
                    write,
                    [own, getattr(atom.aval, "shape", ()), str(getattr(atom.aval, "dtype", ""))],
                )

        name([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            params = sorted((k, v) for k, v in equation.params.items() if k != "name")
            _feed(write, [equation.primitive.name, *params])
            name([*equation.invars, *equation.outvars])
        name(jaxpr.outvars)
    elif isinstance(value, tuple | list):
        for item in value:
            _feed(write, item)
    elif isinstance(value, str | int | float | np.dtype):
        write(f"{value},".encode(errors="replace"))
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        (array,) = host_leaves(value)
        write(array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False).tobytes())


def differs_at_draws(request: Request, recording: Recording) -> str | None:
    """Evaluate the model as it is now at the stored states and last draws, and say what differs."""
    kernel, arguments = request.kernel, request.arguments
    first: ChainState = moving_part(recording.states[0])
    # A Gibbs kernel's log-density depends on sites that are not in the position.
    if first is not recording.states[0]:
        return None
    points: list[tuple[PyTree, float, dict[str, np.ndarray]]] = []
    if not recording.states_lost:
        states = unstack(first, request.batch_size) if request.batch_size else recording.states
        points += [
            (state.z, -float(state.potential_energy), {}) for state in states[:_PROBED_DRAWS]
        ]
    rows, sites = recording.tables["sampling"].rows(0), list(named_leaves(recording.states[0].z))
    if set(sites) <= rows.get("positions", {}).keys():
        structure = jax.tree.structure(recording.states[0].z)
        for i in spaced(range(len(rows["stats"]["lp"])), _PROBED_DRAWS):
            z = jax.tree.unflatten(structure, [rows["positions"][site][i] for site in sites])
            points.append((z, rows["stats"]["lp"][i], {k: x[i] for k, x in rows["draws"].items()}))

    @jax.jit
    def now(z: PyTree, data: PyTree) -> tuple[jax.Array, dict[str, jax.Array]]:
        given = arguments.given(data)
        postprocess = request.fields.postprocess or kernel.postprocess_fn(*given)
        return -private.potential_of(kernel, *given)(z), named_leaves(postprocess(z))

    for z, stored, draw in points:
        lp, values = jax.device_get(now(z, arguments.data))
        if not np.isclose(lp, stored, _LP_RELATIVE, _LP_ABSOLUTE, equal_nan=True):
            return f"the log-density at a stored draw was {stored:.6g} and is now {lp:.6g}"
        for site, old in draw.items():
            room = _DRAW_TOLERANCE * np.nanmax(np.abs(old, dtype=float), initial=1e-3)
            new = values.get(site, np.zeros(0))
            if new.shape != old.shape or not np.allclose(new, old, 0, room, equal_nan=True):
                return f"site {site!r} differs at a stored draw"
    return None
