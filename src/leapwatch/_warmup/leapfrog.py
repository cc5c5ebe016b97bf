"""The leapfrog step in the sampler's variables, and a point's way to and from the model's."""

from collections.abc import Callable

import jax
from numpyro.infer.hmc_util import IntegratorState

from leapwatch._programs.lifting import USERS_NUMBERS
from leapwatch._types import Array
from leapwatch._warmup.state import Transform, TunedPoint
from leapwatch._warmup.transform import Space, carry_gradient, from_standard, stretched, to_standard

# From a step size, an inverse mass matrix and a point, as NumPyro's.
Leapfrog = Callable[[Array, Array, IntegratorState], IntegratorState]


def tuned_leapfrog(space: Space, transform: Transform, forward: bool) -> Leapfrog:
    """With unit masses. The linear map is not differentiated, so it may hold a loop."""
    linear, centring = transform

    def potential(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, volume = space.to_model(centring, y)
        return (space.potential(x) - volume,) * 2

    def leapfrog(step: Array, mass: Array, point: IntegratorState) -> IntegratorState:
        v, momentum, _, slope = point
        momentum = momentum - step / 2 * slope
        v = v + step * momentum
        derive = jax.jacfwd if forward else jax.grad
        y = from_standard(linear, v)
        with jax.named_scope(USERS_NUMBERS):
            slope, value = derive(potential, has_aux=True)(y)
        slope = stretched(linear, slope * linear.scale)
        return IntegratorState(v, momentum - step / 2 * slope, value, slope)

    return leapfrog


def in_model(
    space: Space, transform: Transform, point: TunedPoint
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The point's position, potential and gradient in the model's variables, as flat vectors."""
    linear, centring = transform
    x, volume = space.to_model(centring, from_standard(linear, point.v))
    if centring.conditional:
        # The model's own gradient costs far less than this map's.
        return x, point.potential + volume, jax.grad(space.potential)(x)
    slope = stretched(linear, point.slope, -1) / linear.scale
    if space.recentres(centring):
        slope = carry_gradient(lambda x: space.from_model(centring, x), x, slope, 1)[0]
    return x, point.potential + volume, slope


def in_sampler(
    space: Space, transform: Transform, x: jax.Array, potential: jax.Array, slope: jax.Array
) -> TunedPoint:
    """Undo `in_model`."""
    linear, centring = transform
    y = space.from_model(centring, x).value
    slope, volume = carry_gradient(lambda y: space.to_model(centring, y), y, slope, -1)
    v, slope = to_standard(linear, y, slope)
    return TunedPoint(v, potential - volume, slope)
