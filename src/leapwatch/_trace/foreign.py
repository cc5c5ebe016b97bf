"""Puts a trace that another library made into the names and attributes of our own."""

import xarray as xr

from leapwatch._compat.arviz import Datasets
from leapwatch._trace.foreign_timing import Spent, timing_attributes
from leapwatch._trace.nutpie import is_nutpie, read_nutpie
from leapwatch._types import Options

_ALIASES = {
    "reached_max_tree_depth": "reached_max_treedepth",
    "maxdepth_reached": "reached_max_treedepth",
    "num_steps": "n_steps",
    "depth": "tree_depth",
    "logp": "lp",
    "mean_tree_accept": "acceptance_rate",
}
_STAN = ("cmdstan", "cmdstanpy", "pystan", "stan")


def in_our_terms(groups: Datasets, trace_attrs: Options) -> Datasets:
    """The caller's groups are left as they were."""
    if not {"chain", "draw"} <= set(groups.get("posterior", xr.Dataset()).dims):
        return groups
    stats = groups.get("sample_stats", xr.Dataset())
    attrs = {**trace_attrs, **groups["posterior"].attrs, **stats.attrs}
    if "leapwatch_timing" in attrs and "." not in str(attrs.get("sampler", "")):
        return groups
    found: Options = {}
    if is_nutpie(stats, attrs) and "sample_stats" in groups:
        groups, found = read_nutpie(groups, attrs)
    elif "sampler" not in attrs:
        found = _origin(groups, attrs)
    attrs |= found
    groups = {
        name: _renamed(group, attrs) if name.endswith("sample_stats") else group
        for name, group in groups.items()
    }
    labelled = groups.keys() & {"posterior", "sample_stats"}
    return groups | {name: groups[name].assign_attrs(attrs) for name in labelled}


def _origin(groups: Datasets, attrs: Options) -> Options:
    library, stats = attrs.get("inference_library"), groups.get("sample_stats", xr.Dataset())
    if library in _STAN or "stan_version_major" in attrs:
        return {"sampler": "cmdstan.nuts", "model_library": "stan"}
    if library == "pymc":
        kind = "nuts" if "tree_depth" in stats else "hmc" if "diverging" in stats else "step"
        return {"sampler": f"pymc.{kind}", "model_library": "pymc"} | _pymc_timing(groups, attrs)
    # ArviZ's own converters do not know how long a run took, and pm.sample does.
    if library in ("numpyro", "blackjax") and "sampling_time" in attrs:
        return {"sampler": f"pymc.{library}", "model_library": "pymc"}
    return {}


def _pymc_timing(groups: Datasets, attrs: Options) -> Options:
    """PyMC's NUTS clocks each of its own iterations."""
    phases = {}
    for phase, name in (("warmup", "warmup_sample_stats"), ("sampling", "sample_stats")):
        stats = groups.get(name, xr.Dataset())
        if all(key in stats and stats[key].ndim == 2 for key in ("perf_counter_diff", "n_steps")):
            seconds, steps = (stats[k].sum("draw").values for k in ("perf_counter_diff", "n_steps"))
            length = stats.sizes["draw"]
            phases[phase] = [
                Spent(float(s), length, int(n)) for s, n in zip(seconds, steps, strict=True)
            ]
    if "sampling" not in phases:
        return {}
    chains = [dict(zip(phases, each, strict=True)) for each in zip(*phases.values(), strict=False)]
    # Its own sampling_time is the wall time, which is worth more than our sum.
    return {k: v for k, v in timing_attributes(chains).items() if k not in attrs}


def _renamed(stats: xr.Dataset, attrs: Options) -> xr.Dataset:
    for theirs, ours in _ALIASES.items():
        if theirs in stats.data_vars and ours not in stats:
            stats = stats.rename_vars({theirs: ours})
    if "reached_max_treedepth" not in stats and "tree_depth" in stats and "max_tree_depth" in attrs:
        limit = attrs["max_tree_depth"]
        stats = stats.assign(reached_max_treedepth=stats["tree_depth"] >= limit)
    return stats
