"""All that differs between the releases of BlackJAX that we support."""

import inspect
from collections.abc import Callable

import jax

from leapwatch._types import PyTree


def start_mass_adaptation(init: Callable[..., PyTree], inverse_mass_matrix: jax.Array) -> PyTree:
    """Early releases cannot be given a matrix to start from."""
    size = len(inverse_mass_matrix)
    if len(inspect.signature(init).parameters) > 1:
        return init(size, inverse_mass_matrix)
    return init(size)._replace(inverse_mass_matrix=inverse_mass_matrix)
