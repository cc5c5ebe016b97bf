"""The one place that knows of two ArviZ versions: 0.x has InferenceData, 1.x has DataTree."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeGuard

import arviz as az
import numpy as np
import xarray as xr

_HAS_DATATREE = not az.__version__.startswith("0.")

# An InferenceData under ArviZ 0.x, which has the same groups as attributes.
Trace: TypeAlias = xr.DataTree
Datasets: TypeAlias = dict[str, xr.Dataset]


def make_trace(groups: Datasets, attrs: Mapping[Any, object]) -> Trace:
    """The installed ArviZ's own type."""
    if _HAS_DATATREE:
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
    trace = az.InferenceData(attrs=attrs)
    for name, group in groups.items():
        # The constructor and add_groups drop empty and warmup groups, or warn of ours.
        setattr(trace, name, group)
        (trace._groups_warmup if name.startswith("warmup_") else trace._groups).append(name)
    return trace


def is_trace(value: object) -> TypeGuard[Trace]:
    return isinstance(value, xr.DataTree if _HAS_DATATREE else (xr.DataTree, az.InferenceData))


def groups_of(trace: Trace) -> Datasets:
    """The groups of either kind of trace."""
    if isinstance(trace, xr.DataTree):
        return {name: node.to_dataset() for name, node in trace.children.items()}
    return {name: trace[name] for name in trace.groups()}


def ess_of_each_column(columns: np.ndarray, **options: object) -> np.ndarray:
    """``arviz.ess`` of an array of shape (column, chain, draw)."""
    if _HAS_DATATREE:
        # A Dataset would stay in a cycle with ArviZ's accessor, and its memory with it.
        return az.ess(columns, chain_axis=1, draw_axis=2, **options)
    dataset = xr.Dataset({"x": (("column", "chain", "draw"), columns)})
    return az.ess(dataset, **options)["x"].values


def constant_dataset(arrays: dict[str, Any], dims: dict[str, list[str]]) -> xr.Dataset:
    """Arrays that have neither chains nor draws."""
    no_sample_dims: dict[str, Any] = {"sample_dims" if _HAS_DATATREE else "default_dims": []}
    return az.dict_to_dataset(arrays, dims=dims, **no_sample_dims)
