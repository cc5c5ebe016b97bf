"""Lays a `Recording` out as an ArviZ trace."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import arviz as az
import numpy as np
import xarray as xr

from leapwatch._backends.numpyro.stock import STAT_NAMES
from leapwatch._compat.arviz import Datasets, Trace, constant_dataset, make_trace
from leapwatch._driver.recording import Recording
from leapwatch._driver.window import latest_rows
from leapwatch._trace.attributes import write_attributes
from leapwatch._trace.labels import Labels
from leapwatch._trace.names import Names
from leapwatch._types import Groups, Options

_GROUP_NAMES = {
    "draws": "posterior",
    "positions": "unconstrained_posterior",
    "gradients": "gradients",
}
_DIMS_BY_SITE = ("dims", "pred_dims", "extra_event_dims")
_DRAWS_BY_SITE = ("prior", "posterior_predictive", "predictions")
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


def names_of(recording: Recording, others: Iterable[str] = ()) -> Names:
    rows = recording.tables["sampling"].rows(0)
    return Names([*rows.get("draws", ()), *rows.get("positions", ()), *others])


def in_trace_names(options: Options, names: Names) -> Options:
    """ArviZ's options, with our names for the sites and dimensions in them."""
    given = {name: value for name, value in options.items() if value}
    changed: Options = {name: names.dims(given[name]) for name in _DIMS_BY_SITE if name in given}
    changed |= {name: names.keys(given[name]) for name in _DRAWS_BY_SITE if name in given}
    if "coords" in given:
        changed["coords"] = {
            dim if dim in ("chain", "draw") else names.dimension(dim): labels
            for dim, labels in given["coords"].items()
        }
    return options | changed


def plain_groups(
    draws: Mapping[str, np.ndarray], observed: Mapping[str, np.ndarray], names: Names, **labels: Any
) -> Datasets:
    """The posterior and the observed data, where there is no NumPyro run to ask for them."""
    labels = in_trace_names(labels, names)
    with few_draws_allowed():
        groups = {"posterior": az.dict_to_dataset(names.keys(draws), **labels)}
    if observed:
        groups["observed_data"] = constant_dataset(names.keys(observed), labels.get("dims") or {})
    return groups


def build_trace(
    recording: Recording, groups: Datasets, names: Names, sites: list[str] | None = None
) -> Trace:
    """Add our groups to ``groups``, whose posterior lends its dimensions and coordinates.

    With ``sites``, only those keep their gradients.
    """
    table = recording.tables["sampling"]
    chains = table.common_chains()
    sampled = table.block(chains)
    labels = Labels(groups["posterior"], names)
    for name, group in groups.items():
        if (
            "chain" in group.dims
            and not name.startswith("prior")
            and len(chains) < len(table.lengths)
        ):
            groups[name] = group.assign_coords(chain=labels.numbers(chains))
    groups = {**_phase_groups(sampled, chains, labels, sites), **groups}
    arviz_attrs = groups["posterior"].attrs
    groups["sample_stats"] = _stats_group(sampled, chains, labels).assign_attrs(arviz_attrs)
    groups.update(_mass_groups(recording, chains, labels))

    warmup = recording.warmup_source.tables["warmup"]
    if any(warmup.lengths):
        chains = chains if any(table.lengths) else warmup.common_chains()
        warm = warmup.block(chains)
        made = _phase_groups(warm, chains, labels, sites)
        made["sample_stats"] = _stats_group(warm, chains, labels)
        groups.update({f"warmup_{name}": group for name, group in made.items()})

    if recording.is_young and (latest := latest_rows(recording.windows)):
        chains, recent, reached = latest
        made = _phase_groups(recent, chains, labels, sites)
        made["sample_stats"] = _stats_group(recent, chains, labels)
        draws = np.arange(reached - made["sample_stats"].sizes["draw"], reached)
        groups.update({f"recent_{k}": v.assign_coords(draw=draws) for k, v in made.items()})

    attrs = write_attributes(recording, names)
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
        groups["gradients"].attrs.update(labels.names.attributes())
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


def _mass_groups(recording: Recording, chains: list[int], labels: Labels) -> Datasets:
    groups, (diagonal, dense) = {}, recording.masses(chains)
    if diagonal:
        groups["inverse_mass_matrix"] = labels.dataset(diagonal, chains, ("chain",), "site")
    if dense:
        blocks = {f"block_{i}": matrix for i, matrix in enumerate(dense.values())}
        group = labels.dataset(blocks, chains, ("chain",), "stat")
        for name, sites in zip(blocks, dense, strict=True):
            group[name].attrs["sites"] = json.dumps(
                list(map(labels.names.variable, json.loads(sites)))
            )
        groups["dense_inverse_mass_matrix"] = group
    return groups
