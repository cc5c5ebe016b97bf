"""A latent block in units of its posterior given the other parameters.

With m the block's conditional mode and L Lᵀ the Hessian there, the sampler moves v, where
x = m + L⁻ᵀ v. If the block is normal given the rest, v is standard normal and independent of it,
which is as good as integrating the block out. See Osmundsen, Kleppe and Liesenfeld,
arXiv:1812.07929. Both come from the density's own derivatives, so it does not matter how the block
was written.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from leapwatch._types import Array, Density
from leapwatch._warmup.wires import LatentWires

# Newton's method stops once it can lower the potential by no more than half of this. One more step
# follows, which squares the error.
_TOLERANCE = 0.01
_MOST_STEPS, _MOST_HALVINGS = 40, 20


def conditional_map(
    given: Callable[[jax.Array], Density],
    wires: LatentWires,
    origin: Array,
    flat: jax.Array,
    back: bool,
) -> tuple[jax.Array, jax.Array]:
    """To the model's variables, or ``back``, and the logarithm of the Jacobian of the first.

    ``given`` takes a position, and gives the potential of the block with the rest held as there.
    """
    start = jnp.asarray(origin)[wires.columns]
    with jax.default_matmul_precision("highest"):
        if wires.is_normal:
            slope, hessian = _derivatives(given(flat), start)
            root = _cholesky(hessian)
            mode = start - cho_solve((root, True), slope)
        else:
            # At the mode, the derivative of one more step is that of the whole search.
            near = _search(given(jax.lax.stop_gradient(flat)), start)
            mode = near.at - cho_solve((near.root, True), jax.grad(given(flat))(near.at))
            root = _cholesky(_derivatives(given(flat), mode)[1])
        block = flat[wires.columns]
        if back:
            made = (block - mode) @ root
        else:
            made = mode + solve_triangular(root, block, trans=1, lower=True)
    changed = flat.at[wires.columns].set(made, unique_indices=True, indices_are_sorted=True)
    return changed, -jnp.sum(jnp.log(jnp.diagonal(root)))


def _derivatives(potential: Density, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    slope, times_hessian = jax.linearize(jax.grad(potential), at)
    return slope, jax.vmap(times_hessian)(jnp.eye(len(at), dtype=at.dtype))


def _cholesky(hessian: jax.Array) -> jax.Array:
    return jax.lax.linalg.cholesky(hessian, symmetrize_input=False)


class _Newton(NamedTuple):
    """``root`` is the Hessian's factor at ``at``. ``move`` is the step to take from there."""

    at: jax.Array
    root: jax.Array
    move: jax.Array
    gain: jax.Array
    taken: jax.Array


def _search(potential: Density, start: jax.Array) -> _Newton:
    """Newton's method. It always starts from the same point, or the map would have a memory."""

    def step(last: _Newton) -> _Newton:
        at = last.at + last.move
        slope, hessian = _derivatives(potential, at)
        root = _cholesky(hessian)
        # Far from the mode the Hessian may not be positive, but a step down its diagonal does.
        diagonal = jnp.diag(jnp.sqrt(jnp.abs(jnp.diagonal(hessian))))
        root = jnp.where(jnp.isfinite(root).all(), root, diagonal)
        move, here = -cho_solve((root, True), slope), potential(at)
        gain = -move @ slope

        def is_too_long(halvings: jax.Array) -> jax.Array:
            is_lower = potential(at + move * 0.5**halvings) < here
            return ~is_lower & (gain > _TOLERANCE) & (halvings < _MOST_HALVINGS)

        halvings = jax.lax.while_loop(is_too_long, lambda n: n + 1, jnp.zeros((), at.dtype))
        return _Newton(at, root, move * 0.5**halvings, gain, last.taken + 1)

    def goes_on(last: _Newton) -> jax.Array:
        return (last.gain > _TOLERANCE) & (last.taken < _MOST_STEPS)

    eye, unknown = jnp.eye(len(start), dtype=start.dtype), jnp.array(jnp.inf, start.dtype)
    first = _Newton(start, eye, jnp.zeros_like(start), unknown, jnp.zeros((), int))
    return jax.lax.while_loop(goes_on, step, first)
