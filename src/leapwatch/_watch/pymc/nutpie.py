"""nutpie, as ``pm.sample`` calls it: it reports progress on a timer, and gives a whole trace."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leapwatch._backends.pymc.evaluate import split_by_site
from leapwatch._backends.pymc.snapshot import Snapshot
from leapwatch._compat.arviz import Datasets, Trace, groups_of, make_trace
from leapwatch._timing.progress import Progress
from leapwatch._timing.timing import Phase, Timing
from leapwatch._trace.foreign_timing import Spent
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._types import Groups, Options
from leapwatch._watch.pymc.fit import Fit
from leapwatch._watch.pymc.follower import Follower
from leapwatch._watch.pymc.statistics import OUR_NAMES

SETTINGS = "inference_library_settings"
_TICK = 1e-3
# Each option that we turn on, and the statistic that it adds. Neither changes the draws.
_VECTORS = {"store_gradient": "gradient", "store_unconstrained": "unconstrained_draw"}
_GROUPS = {"warmup": "warmup_sample_stats", "sampling": "sample_stats"}
_WARMUP = ("warmup_posterior", "warmup_sample_stats")


class _ProgressListener:
    """The ``progress_callback``, which nutpie calls in a thread of its own."""

    def __init__(self, fit: Fit, options: Options) -> None:
        self._theirs = options.get("progress_callback")
        in_order = options.get("cores") == 1
        self.follower = Follower(fit, options["draws"] + (options["tune"] or 0), in_order, _TICK)
        # Each chain's totals, whenever they had grown.
        self._marks = [[Spent(0.0, 0, 0)] for _ in range(fit.chains)]

    def __call__(self, chains: Sequence[Any]) -> None:
        if self._theirs is not None:
            self._theirs(chains)
        for index, (chain, marks) in enumerate(zip(chains, self._marks, strict=True)):
            last = marks[-1]
            if chain.finished_draws == last.iterations:
                continue
            marks.append(
                Spent(chain.runtime_ms * _TICK, chain.finished_draws, chain.total_num_steps)
            )
            phase: Phase = "warmup" if chain.tuning else "sampling"
            stats = {"step_size": np.array([chain.step_size])}
            if not chain.tuning:
                # It counts divergences only after warmup.
                stats["diverging"] = np.zeros(1, bool)
            sizes = (index, phase, chain.finished_draws, chain.total_draws)
            progress = Progress(*sizes, Timing(), stats=stats, divergences=chain.divergences)
            self.follower.show(progress, marks[-1].minus(last))

    def spent(self, chain: int, warmup: Groups) -> dict[str, Spent]:
        """The report that spans the end of warmup is shared out by gradients."""
        marks = self._marks[chain]
        steps = warmup.get("stats", {}).get("n_steps", np.zeros(0))
        if not marks[-1].iterations:
            return dict.fromkeys(_GROUPS, marks[-1])
        seconds, _, gradients = zip(*marks, strict=True)
        at_end = float(np.interp(steps.sum(), gradients, seconds))
        warm = Spent(at_end, len(steps), int(steps.sum()))
        if warm.iterations >= marks[-1].iterations:
            return {"warmup": marks[-1], "sampling": marks[0]}
        return {"warmup": warm, "sampling": marks[-1].minus(warm)}


def follow(fit: Fit, sample: Callable[..., Trace], compiled: object, options: Options) -> Trace:
    """Gives the trace that ``sample`` would have given for these options."""
    ours: Options = {**dict.fromkeys(_VECTORS, True), "save_warmup": True}
    reports = "progress_callback" in inspect.signature(sample).parameters
    if not reports:
        # Such a release tells nothing of its time, so it keeps its own bar.
        ours["progress_bar"], fit.shows_bar = fit.shows_bar, False
    listener = _ProgressListener(fit, options)
    if reports:
        ours["progress_callback"] = listener
    try:
        trace = sample(compiled, **options | ours)
        groups = groups_of(trace)
        phases = {phase: _chains(groups.get(name), fit.chains) for phase, name in _GROUPS.items()}
        spent = [listener.spent(chain, rows) for chain, rows in enumerate(phases["warmup"])]
        lengths = [len(rows["stats"]["diverging"]) if rows else 0 for rows in phases["sampling"]]
        timing = listener.follower.finish(spent, min(lengths) == options["draws"])
    finally:
        listener.follower.close()
    settings = {name: x for name, x in groups["sample_stats"].attrs.items() if name == SETTINGS}

    def run(snapshot: Snapshot, attrs: Options) -> PymcFit | None:
        if not any(lengths):
            return None
        origin = {"inference_library": "nutpie", "sampler": "pymc.nutpie"}
        warmup = max(len(rows["stats"]["diverging"]) if rows else 0 for rows in phases["warmup"])
        attrs = attrs | timing | settings | origin | {"tuning_steps": warmup}
        return PymcFit(snapshot, _by_site(phases, snapshot), attrs)

    fit.deliver(run)
    return make_trace(_as_asked(groups, options), trace.attrs)


def _chains(stats: Any, count: int) -> list[Groups]:
    """Each chain's statistics and flat vectors. One that was stopped is filled up with NaN."""
    if stats is None or not stats.sizes.get("draw"):
        return [{} for _ in range(count)]
    names = {name: ours for name, ours in OUR_NAMES.items() if name in stats}
    chains = []
    for chain, length in enumerate(np.isfinite(stats["step_size"].values).sum(1)):
        rows = {
            "stats": {
                ours: stats[name].values[chain, :length].copy() for name, ours in names.items()
            },
            "flat": {name: stats[name].values[chain, :length] for name in _VECTORS.values()},
        }
        chains.append(rows if length else {})
    return chains


def _by_site(phases: dict[str, list[Groups]], snapshot: Snapshot) -> dict[str, list[Groups]]:
    """Of warmup only the statistics are kept."""
    for rows in filter(None, phases["warmup"]):
        del rows["flat"]
    for rows in filter(None, phases["sampling"]):
        flat = rows.pop("flat")
        rows["positions"] = split_by_site(flat["unconstrained_draw"], snapshot.starts)
        rows["gradients"] = split_by_site(flat["gradient"], snapshot.starts)
    return phases


def _as_asked(groups: Datasets, options: Options) -> Datasets:
    """Without what only we asked for."""
    unasked = [name for name in _VECTORS if not options.get(name)]
    kept = {}
    for name, group in groups.items():
        # nutpie gives warmup's unconstrained values whether or not it is to save warmup.
        if name in _WARMUP and not options.get("save_warmup", True):
            continue
        if name.endswith("unconstrained_posterior") and "store_unconstrained" in unasked:
            continue
        if name in _GROUPS.values():
            group = group.drop_vars([_VECTORS[option] for option in unasked], errors="ignore")
            used = {dim for variable in group.data_vars.values() for dim in variable.dims}
            group = group.drop_dims(set(group.dims) - used)
        kept[name] = with_settings(group, dict.fromkeys(unasked, False))
    return kept


def with_settings(group: Any, changes: Options) -> Any:
    """A group whose record of nutpie's settings, if it has one, holds these."""
    if SETTINGS not in group.attrs:
        return group
    stored = json.loads(group.attrs[SETTINGS])
    stored["settings"] |= changes
    return group.assign_attrs({SETTINGS: json.dumps(stored)})
