"""Turns an ArviZ trace, ours or anyone's, into a `Run`."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from leapwatch._backends.dialects import dialect_of
from leapwatch._geometry.run import Run
from leapwatch._model.layout import Layout
from leapwatch._trace.attributes import read_timing
from leapwatch._trace.names import Names

# What ArviZ's own converters call the statistics.
_ALIASES = {"reached_max_tree_depth": "reached_max_treedepth", "num_steps": "n_steps"}
_ROUNDING = 1e-5


def read_run(groups: Mapping[str, xr.Dataset]) -> Run:
    if "posterior" not in groups:
        raise ValueError(
            f"This trace has no posterior group, only {list(groups)}. Pass one that holds draws."
        )
    posterior = groups["posterior"]
    attrs = {**posterior.attrs, **getattr(groups.get("sample_stats"), "attrs", {})}

    names = Names.read(attrs)

    def arrays(group: str, *lead: str) -> dict[str, np.ndarray]:
        found = _arrays(groups.get(group), posterior, lead)
        return {names.site(name): array for name, array in found.items()}

    draws, positions, gradients, stats = (
        arrays(group, "chain", "draw")
        for group in ("posterior", "unconstrained_posterior", "gradients", "sample_stats")
    )
    if posterior.data_vars and not {"chain", "draw"} <= set(posterior.dims):
        raise ValueError(
            f"The posterior has dimensions {list(posterior.dims)}, and a diagnosis needs chain and "
            "draw. To choose one chain, keep the dimension: sel(chain=[0])."
        )
    masses = arrays("inverse_mass_matrix", "chain")
    paired = {
        s: positions[s]
        for s, g in gradients.items()
        if s in positions and positions[s].shape == g.shape
    }
    # Where HMC moves every latent site, any other site is a deterministic one.
    all_known = masses and attrs.get("sampler") in ("NUTS", "HMC", "BarkerMH")
    if all_known and masses.keys() <= draws.keys() | paired.keys():
        rest = {site: draws[site] for site in masses if site not in paired}
    else:
        rest = {site: array for site, array in draws.items() if site not in paired}
    sites = paired | rest

    lead = next((a.shape[:2] for a in (*sites.values(), *stats.values())), (1, 0))
    layout = Layout({site: array.shape[2:] for site, array in sites.items()})
    x = _columns(list(sites.values()), lead)
    g = _columns([gradients[site] for site in paired], lead)
    watched, discrete = np.ones(layout.size, bool), np.zeros(layout.size, bool)
    epsilon = np.zeros(layout.size)
    for site, array in sites.items():
        span = layout.spans[site]
        if array.dtype.kind == "f":
            epsilon[span] = np.finfo(array.dtype).eps
        if site in rest and lead[1]:
            discrete[span] = array.dtype.kind != "f" or _is_count(array)
            watched[span] = ~_is_fixed(x[..., span], discrete[span])
    chains = posterior["chain"].values if "chain" in posterior.dims else np.arange(lead[0])
    return Run(
        layout,
        x,
        g,
        watched,
        discrete,
        epsilon,
        chains=tuple(chains.tolist() if chains.dtype.kind in "iu" else range(lead[0])),
        stats={_ALIASES.get(name, name): a for name, a in stats.items() if a.ndim == 2},
        inverse_mass={site: a.reshape(len(a), -1).astype(float) for site, a in masses.items()},
        dense=_dense_blocks(groups.get("dense_inverse_mass_matrix"), posterior, attrs),
        settings=attrs,
        timing=read_timing(attrs)[0],
        draws=draws,
        flat_order=_leaf_order(list(masses or paired), str(attrs.get("sampler", ""))),
    )


def _arrays(group: xr.Dataset | None, posterior: xr.Dataset, lead: tuple[str, ...]) -> dict:
    """A group's numeric variables, for the chains and draws that the posterior has."""
    if group is None or not set(lead) <= set(group.dims) & set(posterior.dims):
        return {}
    for dim in lead:
        if not np.array_equal(group[dim], posterior[dim]):
            if not np.isin(posterior[dim], group[dim]).all():
                return {}
            group = group.sel({dim: posterior[dim].values})
    return {
        str(name): variable.transpose(*lead, ...).values
        for name, variable in group.data_vars.items()
        if set(lead) <= set(variable.dims)
        and variable.dtype.kind in "biuf"
        and all(size for dim, size in variable.sizes.items() if dim not in lead)
    }


def _columns(arrays: list[np.ndarray], lead: tuple[int, ...]) -> np.ndarray:
    flat = [array.reshape(*lead, math.prod(array.shape[2:])) for array in arrays]
    if len(flat) == 1 and flat[0].dtype.kind == "f":
        return flat[0]
    return np.concatenate([np.empty((*lead, 0), np.float32), *flat], axis=2)


def _is_count(array: np.ndarray) -> bool:
    """A large float is whole because it has no digits left, and that is no count."""
    return bool((array == np.round(array)).all() and np.abs(array).max() < 1e6)


def _is_fixed(x: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Constants by design: a certain discrete value, or a constrained matrix's zeros and ones."""
    low, high = x.min((0, 1)), x.max((0, 1))
    ones = (low > 1 - _ROUNDING) & (high < 1 + _ROUNDING)
    return ones | ((low == high) & (discrete | (low == 0)))


def _dense_blocks(
    group: xr.Dataset | None, posterior: xr.Dataset, attrs: Mapping[str, Any]
) -> dict[tuple[str, ...], np.ndarray]:
    if group is None:
        return {}
    return {
        tuple(
            Names.read(attrs).site(site) for site in json.loads(group[name].attrs["sites"])
        ): block
        for name, block in _arrays(group, posterior, ("chain",)).items()
    }


def _leaf_order(sites: list[str], sampler: str) -> tuple[str, ...] | None:
    """ArviZ calls the leaves of a position that has no names Param:0, Param:1 and so on."""
    if not dialect_of(sampler).has_blocks:
        return tuple(sites)
    unnamed = tuple(f"Param:{i}" for i in range(len(sites)))
    return unnamed if sites and set(sites) == set(unnamed) else None
