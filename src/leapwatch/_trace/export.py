"""Lays a `Recording` out as an ArviZ trace."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import arviz as az
import numpy as np
import xarray as xr

from leapwatch._backends.numpyro.stock import STAT_NAMES
from leapwatch._compat.arviz import Trace, constant_dataset, make_trace
from leapwatch._driver.recording import Recording
from leapwatch._trace.attributes import renamed, variable_name, write_attributes
from leapwatch._trace.labels import Labels
from leapwatch._types import Groups

_GROUP_NAMES = {
    "draws": "posterior",
    "positions": "unconstrained_posterior",
    "gradients": "gradients",
}
_SINCE_LAST = "since the previous draw, thinned-out iterations included"
_DESCRIPTIONS = {
    "perf_counter_diff": (
        f"Seconds {_SINCE_LAST}. Not clocked draw by draw: "
        "each chunk's time is shared out by gradient count."
    ),
    "n_gradients": f"Gradients {_SINCE_LAST}.",
    "n_evaluations": f"Density evaluations {_SINCE_LAST}.",
    "n_divergences": f"Divergences {_SINCE_LAST}.",
    "gradient_norm": "Euclidean norm of the gradient over all sites, in unconstrained space.",
}


@contextlib.contextmanager
def few_draws_allowed() -> Iterator[None]:
    """Silence ArviZ's guess that more chains than draws means swapped axes. We know the order."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "More chains|Found chain dimension to be longer")
        yield


def plain_groups(
    draws: Mapping[str, np.ndarray], observed: Mapping[str, np.ndarray], **labels: Any
) -> dict[str, xr.Dataset]:
    """The posterior and the observed data, where there is no NumPyro run to ask for them."""
    labels["dims"] = renamed(labels.get("dims") or {})
    with few_draws_allowed():
        groups = {"posterior": az.dict_to_dataset(renamed(draws), **labels)}
    if observed:
        groups["observed_data"] = constant_dataset(renamed(observed), labels["dims"])
    return groups


def build_trace(
    recording: Recording, groups: dict[str, xr.Dataset], sites: list[str] | None = None
) -> Trace:
    """Add our groups to ``groups``, whose posterior lends its dimensions and coordinates.

    With ``sites``, only those keep their gradients.
    """
    table = recording.tables["sampling"]
    chains = table.common_chains()
    sampled = table.block(chains)
    labels = Labels(groups["posterior"])
    for name, group in groups.items():
        if (
            "chain" in group.dims
            and not name.startswith("prior")
            and len(chains) < len(table.lengths)
        ):
            groups[name] = group.assign_coords(chain=labels.numbers(chains))
    groups = {**_phase_groups(sampled, chains, labels, sites), **groups}
    groups["sample_stats"] = _stats_group(sampled, chains, labels)
    groups.update(_mass_groups(recording.adaptation, chains, labels))

    warmup = recording.warmup_source.tables["warmup"]
    if any(warmup.lengths):
        chains = chains if any(table.lengths) else warmup.common_chains()
        warm = warmup.block(chains)
        made = _phase_groups(warm, chains, labels, sites)
        made["sample_stats"] = _stats_group(warm, chains, labels)
        groups.update({f"warmup_{name}": group for name, group in made.items()})

    attrs = write_attributes(recording, sampled.get("draws", ()))
    for name in ("posterior", "sample_stats"):
        groups[name].attrs.update(attrs)
    first = {name: groups[name] for name in ("posterior", "sample_stats")}
    return make_trace(first | groups, attrs)


def _phase_groups(
    rows: Groups, chains: list[int], labels: Labels, sites: list[str] | None
) -> dict[str, xr.Dataset]:
    groups = {}
    for ours, name in _GROUP_NAMES.items():
        arrays = rows.get(ours, {})
        if ours != "draws" and sites is not None:
            arrays = {site: array for site, array in arrays.items() if site in sites}
        if arrays:
            groups[name] = labels.dataset(arrays, chains, ("chain", "draw"), "site")
    if "gradients" in groups:
        groups["gradients"].attrs["description"] = (
            "Gradient of the log-density in unconstrained space, Jacobian term included."
        )
    return groups


def _stats_group(rows: Groups, chains: list[int], labels: Labels) -> xr.Dataset:
    stats = dict(rows.get("stats", {}))
    for name, array in rows.get("extra", {}).items():
        # A field with a slash is one leaf of a nested field, which has no place in a trace.
        if "/" not in name and STAT_NAMES.get(name, name) not in stats:
            stats[name] = array
    group = labels.dataset(stats, chains, ("chain", "draw"), "stat")
    for name in _DESCRIPTIONS.keys() & stats.keys():
        group[name].attrs["description"] = _DESCRIPTIONS[name]
    return group


def _mass_groups(masses: list[Groups], chains: list[int], labels: Labels) -> dict[str, xr.Dataset]:
    def stacked(kind: str) -> dict[str, np.ndarray]:
        names = masses[0].get(kind, {}) if masses else {}
        return {name: np.stack([masses[chain][kind][name] for chain in chains]) for name in names}

    groups = {}
    if diagonal := stacked("diagonal"):
        groups["inverse_mass_matrix"] = labels.dataset(diagonal, chains, ("chain",), "site")
    if dense := stacked("dense"):
        blocks = {f"block_{i}": matrix for i, matrix in enumerate(dense.values())}
        group = labels.dataset(blocks, chains, ("chain",), "stat")
        for name, sites in zip(blocks, dense, strict=True):
            group[name].attrs["sites"] = json.dumps(list(map(variable_name, json.loads(sites))))
        groups["dense_inverse_mass_matrix"] = group
    return groups
