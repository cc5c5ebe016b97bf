"""Names for the values that pass between packages."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from jax import Array as _JaxArray
    from numpy import ndarray as _NumpyArray
else:
    # A watched program may set these libraries' environment variables before it imports them.
    _JaxArray = _NumpyArray = Any

Array: TypeAlias = _JaxArray | _NumpyArray
Index: TypeAlias = tuple[int, ...]
# Unconstrained values, by site.
Position: TypeAlias = Mapping[str, Array]
# Arrays by group ("draws", "positions", "gradients", "stats", "extra") and then by name.
Groups: TypeAlias = dict[str, dict[str, _NumpyArray]]
# The same, while they are being traced.
TracedGroups: TypeAlias = dict[str, dict[str, _JaxArray]]

# Arrays in any nest of containers, which a type checker cannot describe.
PyTree: TypeAlias = Any
# All that a sampler carries from one iteration to the next.
ChainState: TypeAlias = PyTree
Program: TypeAlias = Callable[..., PyTree]
Density: TypeAlias = Callable[[PyTree], _JaxArray]

ModelFn: TypeAlias = Callable[..., object]
InitStrategy: TypeAlias = Callable[..., PyTree]
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = Mapping[str, object]
# What NumPyro's handlers pass along for one site.
Message: TypeAlias = dict[str, Any]
# Keyword arguments for a library, or attributes, whose types differ from one to the next.
Options: TypeAlias = dict[str, Any]
