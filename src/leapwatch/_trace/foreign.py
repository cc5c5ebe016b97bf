"""Puts a trace that another library made into the names and attributes of our own."""

from collections.abc import Callable

import numpy as np

from leapwatch._record.gaps import without_padding
from leapwatch._record.record import Record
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
_OTHER_STEPS = {"scaling", "nstep_in"}
_OVER_STEPS: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("diverging", "n_divergences", "n_steps"), np.sum),
    **dict.fromkeys(("tree_depth", "reached_max_treedepth"), np.max),
}


def in_our_terms(record: Record) -> Record:
    """Change a record that was just read from a trace. The trace's arrays are left as they are."""
    if is_nutpie(record) and "leapwatch_timing" not in record.attrs:
        read_nutpie(record)
    else:
        record = without_padding(record)
        record.warmup = record.warmup and without_padding(record.warmup)
    if "sampler" not in record.attrs:
        record.attrs |= _origin(record)
    for phase in filter(None, (record, record.warmup)):
        phase.arrays["stats"] = _statistics(phase.arrays.get("stats", {}), record.attrs)
    return record


def _origin(record: Record) -> Options:
    """No sampler is named without a sign of one: these libraries make variational draws too."""
    attrs, stats = record.attrs, record.arrays.get("stats", {})
    library = attrs.get("inference_library")
    if library in _STAN or "stan_version_major" in attrs:
        nuts = {"sampler": "cmdstan.nuts", "moves_jointly": 1} if "diverging" in stats else {}
        return nuts | {"model_library": "stan"}
    if library == "emcee":
        return {"sampler": "emcee"}
    # ArviZ's own converters do not know how long a run took, and pm.sample does.
    if library in ("numpyro", "blackjax") and "sampling_time" in attrs:
        return {"sampler": f"pymc.{library}", "model_library": "pymc", "moves_jointly": 1}
    if library != "pymc":
        return {}
    found: Options = {"model_library": "pymc"}
    if stats.keys() & {"diverging", "energy", "tree_depth"}:
        found["sampler"] = "pymc.nuts" if "tree_depth" in stats else "pymc.hmc"
        # PyMC gives a statistic one more dimension where several steps report it.
        is_alone = not stats.keys() & _OTHER_STEPS and all(x.ndim == 2 for x in stats.values())
        found["moves_jointly"] = int(is_alone)
    elif "tuning_steps" in attrs:
        found["sampler"] = "pymc.step"
    return found | _pymc_timing(record)


def _pymc_timing(record: Record) -> Options:
    """PyMC's NUTS clocks each of its own iterations."""
    phases = {}
    for phase, own in (("warmup", record.warmup), ("sampling", record)):
        if own is None:
            continue
        stats = own.arrays.get("stats", {})
        if all(key in stats and stats[key].ndim == 2 for key in ("perf_counter_diff", "n_steps")):
            seconds, steps = (np.nansum(stats[k], axis=1) for k in ("perf_counter_diff", "n_steps"))
            totals = zip(seconds, own.lengths, steps, strict=True)
            phases[phase] = [Spent(float(s), length, int(n)) for s, length, n in totals]
    if "sampling" not in phases:
        return {}
    chains = [dict(zip(phases, each, strict=True)) for each in zip(*phases.values(), strict=False)]
    # Its own sampling_time is the wall time, which is worth more than our sum.
    return {k: v for k, v in timing_attributes(chains).items() if k not in record.attrs}


def _statistics(given: dict[str, np.ndarray], attrs: Options) -> dict[str, np.ndarray]:
    """Under our names, with the several steps of one iteration taken together."""
    stats = dict(given)
    for theirs, ours in _ALIASES.items():
        if theirs in stats and ours not in stats:
            stats[ours] = stats.pop(theirs)
    for name in stats.keys() & {"diverging", "n_divergences"}:
        drawn = stats[name]
        if "stop_reason" in attrs:
            drawn = np.nan_to_num(drawn)
        # A count that cannot be read is no evidence that there were none.
        if not (np.isfinite(drawn) & (drawn >= 0)).all():
            del stats[name]
        elif drawn.dtype.kind == "f":
            stats[name] = np.ceil(drawn).astype(int)
    for name in stats.keys() & _OVER_STEPS.keys():
        if (depth := stats[name].ndim) > 2:
            stats[name] = _OVER_STEPS[name](stats[name], axis=tuple(range(2, depth)))
    if "reached_max_treedepth" not in stats and "tree_depth" in stats and "max_tree_depth" in attrs:
        stats["reached_max_treedepth"] = stats["tree_depth"] >= attrs["max_tree_depth"]
    return stats
