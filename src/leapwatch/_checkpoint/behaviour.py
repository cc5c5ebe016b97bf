"""Recognises the user's functions by what they compute, to within rounding error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.barker import BarkerMHState
from numpyro.infer.hmc import HMCState
from numpyro.infer.mcmc import MCMCKernel

from leapwatch._backends.numpyro.kernels import moving_part
from leapwatch._backends.numpyro.start import Request
from leapwatch._checkpoint.program import digests
from leapwatch._compat import numpyro as private
from leapwatch._driver.launch import Job
from leapwatch._driver.loop import Plan
from leapwatch._driver.state import RunState
from leapwatch._model.layout import spaced
from leapwatch._model.program import compile_quickly
from leapwatch._model.trees import host_leaves, named_leaves, unstack
from leapwatch._types import ChainState, Options, PyTree

_PROBED_DRAWS, _NUDGES = 4, 4
# A sum of many terms is good to about this many of its floats.
_ROUNDINGS = 32


def project(arrays: list[Any]) -> list[list[float]]:
    """For each array its size, a weighted sum and its norm, to compare despite rounding."""
    found = []
    for array in arrays:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            from jax.experimental.multihost_utils import process_allgather

            array = process_allgather(array, tiled=True)
        flat = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0.0, neginf=0.0)
        weights = np.cos(np.arange(flat.size))
        found.append([flat.size, float(flat @ weights), float(np.linalg.norm(flat))])
    return found


def are_close(then: list[list[float]], now: list[list[float]]) -> bool:
    """Of two results of `project`."""
    old, new = np.array(then).reshape(-1, 3), np.array(now).reshape(-1, 3)
    tolerance = 1e-9 if jnp.result_type(float) == jnp.float64 else 1e-5
    same = old.shape == new.shape and np.array_equal(old[:, 0], new[:, 0])
    return same and bool(np.all(np.abs(old - new)[:, 1:] <= tolerance * old[:, 2:]))


def first_step(kernel: MCMCKernel, job: Job) -> Options | None:
    """For a kernel with code of the user's in it, its program and where its first step leads."""
    if not private.has_own_step(kernel):
        return None
    loop, state, data = job.loops[0], job.states[0], job.data[0]
    chunk = loop.advance(state, data, loop.take_buffers(), Plan(1))
    loop.return_buffers(chunk.buffers)
    floats = [x for x in host_leaves(chunk.state) if x.dtype.kind == "f"]
    return {"program": digests(job.sampler.step, state, data).program, "state": project(floats)}


def differs_at_draws(request: Request, run: RunState) -> str | None:
    """Evaluate the model as it is now at the stored states and draws, and say what differs."""
    kernel, arguments = request.kernel, request.arguments
    first: ChainState = moving_part(run.states[0])
    # A Gibbs kernel's log-density depends on sites that are not in the position.
    if first is not run.states[0]:
        return None
    forward = private.kernel_settings(kernel).get("forward_mode_differentiation")

    @compile_quickly
    def evaluate(z: PyTree, data: PyTree) -> dict[str, jax.Array]:
        given = arguments.given(data)
        postprocess = request.fields.postprocess or kernel.postprocess_fn(*given)
        potential = private.potential_of(kernel, *given)
        found = {f"site {site!r}": x for site, x in named_leaves(postprocess(z)).items()}
        if hasattr(first, "z_grad"):
            slope = (jax.jacfwd if forward else jax.grad)(potential)(z)
            found["the gradient"] = ravel_pytree(slope)[0]
        return found | {"the log-density": -potential(z)}

    rng = np.random.default_rng(0)

    def nudged(x: np.ndarray) -> np.ndarray:
        return (x + _ROUNDINGS * np.spacing(np.abs(x) + 1) * rng.choice([-1, 1], x.shape)).astype(
            x.dtype
        )

    for z, stored in _stored_points(request, run):
        now = jax.device_get(evaluate(z, arguments.data))
        # Moving the position by its own rounding shows how far rounding can move each result.
        near = jax.device_get(
            [evaluate(jax.tree.map(nudged, z), arguments.data) for _ in range(_NUDGES)]
        )
        for name, old in stored.items():
            new = np.asarray(now.get(name, ()), float)
            if new.shape != np.shape(old):
                return f"{name} differs at a stored draw"
            floats = np.finfo(now["the log-density"].dtype).eps * _ROUNDINGS
            noise = np.nanmax(np.abs([each[name] - new for each in near]), initial=0)
            room = 4 * noise + floats * (np.nanmax(np.abs(new), initial=0) + 1)
            if not np.allclose(new, old, 0, room, equal_nan=True):
                change = f" was {old:.8g} and is now {new:.8g}" if not new.ndim else " differs"
                return f"{name}{change} at a stored draw"
    return None


def _stored_points(request: Request, run: RunState) -> list[tuple[PyTree, Options]]:
    points, first = [], run.states[0]
    if not run.states_lost:
        states = unstack(first, request.batch_size) if request.batch_size else run.states
        for state in states[:_PROBED_DRAWS]:
            known = {"the log-density": -np.asarray(state.potential_energy)}
            if isinstance(state, HMCState | BarkerMHState):
                known["the gradient"] = np.concatenate(
                    list(map(np.ravel, host_leaves(state.z_grad)))
                )
            points.append((jax.device_get(state.z), known))
    record, sites = run.rows["sampling"], list(named_leaves(first.z))
    arrays = record.arrays
    lost = [range(*loss["box"][1]) for loss in run.lost if loss["phase"] == "sampling"]
    intact = [i for i in range(record.lengths[0]) if not any(i in rows for rows in lost)]
    if set(sites) <= arrays.get("positions", {}).keys():
        for i in spaced(intact, _PROBED_DRAWS):
            z = jax.tree.unflatten(
                jax.tree.structure(first.z), [arrays["positions"][s][0, i] for s in sites]
            )
            draw = {f"site {site!r}": x[0, i] for site, x in arrays["draws"].items()}
            points.append((z, {"the log-density": arrays["stats"]["lp"][0, i], **draw}))
    return points
