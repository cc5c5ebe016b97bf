"""Pytree handling on the host. The same steps in JAX would each compile a small program."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from leapwatch._types import Array, PyTree


def is_key(leaf: Array) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def host_leaves(tree: PyTree) -> list[np.ndarray]:
    """The leaves as NumPy arrays, with PRNG keys as their integers."""
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(tree)]


def rebuild(like: PyTree, leaves: Sequence[np.ndarray]) -> Any:
    """Undo `host_leaves`, taking the structure and the kind of each key from ``like``."""
    olds, structure = jax.tree.flatten(like)
    news = [
        jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new
        for old, new in zip(olds, map(jax.device_put, leaves), strict=True)
    ]
    return jax.tree.unflatten(structure, news)


def unstack(tree: PyTree, count: int) -> list[Any]:
    leaves = host_leaves(tree)
    return [rebuild(tree, [leaf[i] for leaf in leaves]) for i in range(count)]


def stack(trees: Sequence[Any]) -> Any:
    columns = zip(*map(host_leaves, trees), strict=True)
    return rebuild(trees[0], [np.stack(column) for column in columns])


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """A position's leaves under the names that ArviZ would give them."""
    if isinstance(tree, dict) or hasattr(tree, "_asdict"):
        return {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
    return {f"Param:{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree))}


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX on a CPU can share instead of copying."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
