"""What is recorded of any gradient-based sampler, under the trace's names."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._model.trees import host_leaves, named_leaves
from leapwatch._types import Groups, PyTree, TracedGroups

Selection = bool | tuple[str, ...]


def read_selection(gradients: object) -> Selection:
    """The ``gradients`` argument as a flag or a tuple of site names."""
    if isinstance(gradients, bool | np.bool_):
        return bool(gradients)
    if isinstance(gradients, str):
        return (gradients,)
    if isinstance(gradients, Collection) and all(isinstance(name, str) for name in gradients):
        return tuple(sorted(map(str, gradients)))
    raise TypeError(f"gradients must be True, False or a list of site names, not {gradients!r}.")


def select_sites(selection: Selection, available: Collection[str]) -> list[str]:
    if isinstance(selection, bool):
        return list(available) if selection else []
    if unknown := [name for name in selection if name not in available]:
        raise ValueError(
            f"gradients names {unknown}, but only these sites have a gradient: {list(available)}. "
            "Observed, deterministic and discrete sites have none."
        )
    return [name for name in available if name in selection]


def gradient_groups(
    position: PyTree, gradient: PyTree, selection: Selection, dropped: Collection[str] = ()
) -> TracedGroups:
    """The position, the log-density's gradient there, and the norm over all its sites."""
    positions, gradients = named_leaves(position), named_leaves(gradient)
    names = [name for name in select_sites(selection, gradients) if name not in dropped]
    flat = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, gradients.values())])
    return {
        "positions": {name: positions[name] for name in names},
        "gradients": {name: gradients[name] for name in names},
        "stats": {"gradient_norm": jnp.sqrt(jnp.sum(flat**2))},
    }


def all_finite(tree: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in host_leaves(tree))


def tree_depth(n_steps: jax.Array | np.ndarray) -> jax.Array:
    """How many times NUTS doubled its trajectory: the number of binary digits of ``n_steps``."""
    return 32 - jax.lax.clz(jnp.int32(n_steps))


def mass_groups(
    blocks: Mapping[tuple[str, ...], Any], shapes: Mapping[str, Sequence[int]], batch: int
) -> Groups:
    """An inverse mass matrix as each site's diagonal, and as its dense blocks.

    ``blocks`` maps the sites of each block to its vector or matrix. It and ``shapes`` have
    ``batch`` leading axes.
    """
    groups: Groups = {"diagonal": {}, "dense": {}}
    for sites, block in blocks.items():
        diagonal = np.asarray(block)
        if diagonal.ndim - batch == 2:
            groups["dense"][json.dumps(sites)] = diagonal
            diagonal = np.diagonal(diagonal, axis1=-2, axis2=-1)
        start = 0
        for site in sites:
            stop = start + math.prod(shapes[site][batch:])
            groups["diagonal"][site] = diagonal[..., start:stop].reshape(shapes[site])
            start = stop
    return groups
