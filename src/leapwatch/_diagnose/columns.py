"""Turns an ArviZ trace, ours or anyone's, into a `Run`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from leapwatch._geometry.columns import build_run
from leapwatch._geometry.run import Run
from leapwatch._trace.attributes import read_timing
from leapwatch._trace.names import Names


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
    lead = next((a.shape[:2] for a in (*draws.values(), *stats.values())), (1, 0))
    chains = posterior["chain"].values if "chain" in posterior.dims else np.arange(lead[0])
    rows = {"draws": draws, "positions": positions, "gradients": gradients, "stats": stats}
    dense = _dense_blocks(groups.get("dense_inverse_mass_matrix"), posterior, attrs)
    numbers = chains.tolist() if chains.dtype.kind in "iu" else range(lead[0])
    return build_run(rows, masses, dense, attrs, numbers, read_timing(attrs)[0])


def read_recent(groups: Mapping[str, xr.Dataset]) -> tuple[Run, int] | None:
    """The latest iterations of a run that ended in warmup or just after, and how far they reach."""
    for prefix in ("recent_", "warmup_"):
        own = {k.removeprefix(prefix): v for k, v in groups.items() if k.startswith(prefix)}
        if "posterior" in own and "sample_stats" in own:
            reached = int(own["posterior"]["draw"][-1]) + 1
            if prefix == "warmup_":
                own = {k: v.isel(draw=slice(reached // 2, None)) for k, v in own.items()}
            own["sample_stats"] = own["sample_stats"].assign_attrs(groups["sample_stats"].attrs)
            return read_run({k: v for k, v in groups.items() if "mass" in k} | own), reached
    return None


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
