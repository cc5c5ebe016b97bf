"""PyMC's own samplers, which report each draw to a callback and keep it in a trace."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from leapwatch._backends.pymc.evaluate import OwnDensity, value_names
from leapwatch._backends.pymc.snapshot import Snapshot
from leapwatch._timing import clock
from leapwatch._timing.progress import Progress
from leapwatch._timing.timing import Phase, Timing
from leapwatch._trace.foreign_timing import Spent
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._types import Groups, Options
from leapwatch._watch.pymc.fit import Fit
from leapwatch._watch.pymc.follower import Follower
from leapwatch._watch.pymc.statistics import OUR_NAMES, their_statistics

if TYPE_CHECKING:
    from leapwatch._record.record import Record

_CHUNK_SECONDS = 0.1
_PHASES: tuple[Phase, ...] = ("warmup", "sampling")
_FLAGS = ("diverging", "reached_max_treedepth")


class _Chunks:
    """Gathers one chain's draws into chunks."""

    def __init__(self) -> None:
        self.chunks: dict[Phase, list[Groups]] = {phase: [] for phase in _PHASES}
        self.spent = {str(phase): Spent(0.0, 0, 0) for phase in _PHASES}
        self.iteration = self.divergences = 0
        self.phase: Phase = "warmup"
        self.pending: list[tuple[Options, Options]] = []
        self.chunk_began = self.last_heard = 0.0

    def rows(self, phase: Phase) -> Groups:
        chunks = self.chunks[phase]
        if not chunks:
            return {}
        return {
            group: {name: np.concatenate([c[group][name] for c in chunks]) for name in arrays}
            for group, arrays in chunks[0].items()
        }


class _DrawListener:
    """The callback that PyMC is given."""

    def __init__(self, fit: Fit, loop: Options, in_order: bool) -> None:
        self._total, self._tune, self._step = loop["draws"], loop["tune"], loop["step"]
        self._theirs = loop.get("callback")
        self._names = value_names(fit.model)
        self._density = OwnDensity.of(self._step, fit.model)
        self._chains = [_Chunks() for _ in range(fit.chains)]
        self._has_begun = False
        self.follower = Follower(fit, self._total, in_order)

    def __call__(self, trace: object, draw: Any) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.follower.note_first_draw()
        chain, now = self._chains[draw.chain], clock.now()
        point = {site: np.array(draw.point[name]) for site, name in self._names.items()}
        chain.pending.append((point, self._statistics(draw.stats)))
        chain.iteration, chain.last_heard = chain.iteration + 1, now
        ends_phase = chain.iteration in (1, self._tune, self._total)
        if ends_phase or now - chain.chunk_began >= _CHUNK_SECONDS:
            self._end_chunk(draw.chain)
        if self._theirs is not None:
            self._theirs(trace=trace, draw=draw)

    def finish(self) -> Options:
        for index, chain in enumerate(self._chains):
            if chain.pending:
                self._end_chunk(index)
        is_complete = all(chain.iteration == self._total for chain in self._chains)
        return self.follower.finish([chain.spent for chain in self._chains], is_complete)

    def run(self, snapshot: Snapshot, attrs: Options) -> PymcFit | None:
        phases = {str(phase): [chain.rows(phase) for chain in self._chains] for phase in _PHASES}
        if not any(phases["sampling"]):
            return None
        attrs = attrs | {"tuning_steps": self._tune} | self._settings()
        return PymcFit(snapshot, phases, attrs, self._density)

    def _settings(self) -> Options:
        step = self._step
        if not self._density:
            return {"sampler": "pymc.step", "moves_jointly": 0}
        found = {"sampler": "pymc.hmc", "moves_jointly": 1}
        if hasattr(step, "max_treedepth"):
            found |= {"sampler": "pymc.nuts", "max_tree_depth": step.max_treedepth}
        return found | {"target_accept_prob": step.target_accept}

    def _statistics(self, steps: Sequence[Options]) -> Options:
        if self._density:
            return {ours: steps[0][name] for name, ours in OUR_NAMES.items() if name in steps[0]}
        # The other statistics are each about a part of the iteration.
        flags = {name: [own[name] for own in steps if name in own] for name in _FLAGS}
        return {name: any(each) for name, each in flags.items() if each}

    def _end_chunk(self, index: int) -> None:
        chain = self._chains[index]
        phase: Phase = "warmup" if chain.iteration <= self._tune else "sampling"
        points, stats = (_stacked(each) for each in zip(*chain.pending, strict=True))
        count, chain.pending = len(chain.pending), []
        rows = {"stats": stats} if phase == "warmup" else {"stats": stats, "positions": points}
        chain.chunks[phase].append(rows)
        if phase != chain.phase:
            chain.phase, chain.divergences = phase, 0
        chain.divergences += int(np.sum(stats.get("diverging", 0)))
        if self._density:
            spent = Spent(
                float(stats["perf_counter_diff"].sum()), count, int(stats["n_steps"].sum())
            )
        else:
            spent = Spent(chain.last_heard - chain.chunk_began, count, 0)
        chain.chunk_began = chain.last_heard
        # A process may compile in its first iteration.
        if chain.iteration == 1:
            spent = Spent(0.0, 0, 0)
        chain.spent[phase] = chain.spent[phase].plus(spent)
        sizes = (index, phase, chain.iteration, self._total)
        progress = Progress(*sizes, Timing(), points, stats=stats, divergences=chain.divergences)
        self.follower.show(progress, spent)


def _stacked(rows: Sequence[Options]) -> dict[str, np.ndarray]:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def follow(fit: Fit, run_chains: Callable[..., None], loop: Options) -> None:
    """``loop`` holds the arguments of ``run_chains``, which is one of PyMC's loops."""
    listener = _DrawListener(fit, loop, in_order="mp_ctx" not in loop)
    try:
        with contextlib.ExitStack() as stack:
            if fit.was_to_tune:
                stack.enter_context(warnings.catch_warnings())
                # Our attempt has started JAX, which PyMC's child processes do not use.
                warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
            run_chains(**loop | {"callback": listener, "progressbar": False})
        timing = listener.finish()
    finally:
        listener.follower.close()
    fit.deliver(lambda snapshot, attrs: listener.run(snapshot, attrs | timing))


def fill_traces(fit: Fit, record: "Record", loop: Options) -> None:
    """Store a tuned run as PyMC's NUTS stores its own. PyMC computes what is to be kept."""
    sites = {name: site for site, name in value_names(fit.model).items()}
    like = loop["start"][0]
    dtypes = {name: dtype for name, (dtype, _) in loop["step"].stats_dtypes_shapes.items()}

    def store(trace: Any, rows: Groups, in_warmup: bool) -> None:
        positions = {
            name: rows["positions"][sites[name]].astype(x.dtype) for name, x in like.items()
        }
        stats = their_statistics(rows["stats"], dtypes, in_warmup)
        for row in range(len(rows["stats"]["lp"])):
            point = {name: x[row, ...] for name, x in positions.items()}
            trace.record(point, [{name: x[row] for name, x in stats.items()}], in_warmup=in_warmup)

    assert record.warmup
    for chain, trace in enumerate(loop["traces"]):
        if record.lengths[chain]:
            rows, warmup = record.rows(chain), record.warmup.rows(chain)
            if "positions" not in warmup:
                # PyMC was told to discard these rows, but counts on their being there.
                first = np.zeros(record.warmup.lengths[chain], int)
                warmup["positions"] = {site: x[first] for site, x in rows["positions"].items()}
            store(trace, warmup, in_warmup=True)
            store(trace, rows, in_warmup=False)
        trace.close()
