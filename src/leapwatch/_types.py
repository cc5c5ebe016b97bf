"""Names for the values that pass between packages."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
Index: TypeAlias = tuple[int, ...]
# Unconstrained values, by site.
Position: TypeAlias = Mapping[str, Array]
# Arrays by group ("draws", "positions", "gradients", "stats", "extra") and then by name.
Groups: TypeAlias = dict[str, dict[str, np.ndarray]]
# The same, while they are being traced.
TracedGroups: TypeAlias = dict[str, dict[str, jax.Array]]

# Arrays in any nest of containers, which a type checker cannot describe.
PyTree: TypeAlias = Any
# All that a sampler carries from one iteration to the next.
ChainState: TypeAlias = PyTree
Program: TypeAlias = Callable[..., PyTree]
Density: TypeAlias = Callable[[PyTree], jax.Array]

ModelFn: TypeAlias = Callable[..., object]
InitStrategy: TypeAlias = Callable[..., PyTree]
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = Mapping[str, object]
# What NumPyro's handlers pass along for one site.
Message: TypeAlias = dict[str, Any]
# Keyword arguments for a library, or attributes, whose types differ from one to the next.
Options: TypeAlias = dict[str, Any]
