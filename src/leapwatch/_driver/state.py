"""Where a run stands: its schedule, the chains' states and totals, and the record so far."""

import functools
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version

import numpy as np

from leapwatch._model.trees import named_leaves
from leapwatch._record.attributes import TRACE_FORMAT, write_timing
from leapwatch._record.gaps import Loss, loss_attributes
from leapwatch._record.record import FEWEST_FOR_GEOMETRY, FEWEST_ROWS, Record, count_rows
from leapwatch._report.phrases import which_chains
from leapwatch._timing.meter import Meter, find_drift, pool_timings
from leapwatch._timing.timing import Phase, Timing, Unit
from leapwatch._types import ChainState, Groups, Options, PyTree

COUNT_NAMES: dict[Unit, str] = {"gradient": "n_gradients", "value": "n_evaluations"}
PHASES: tuple[Phase, ...] = ("warmup", "sampling")
# Live findings see this many chains, and this many numbers of their draws together.
_WATCHED_CHAINS, _WATCHED_NUMBERS = 8, 1_000_000
_LEAST_WATCHED_ROWS, _MOST_WATCHED_ROWS = 50, 1000
_version = functools.cache(version)


@dataclass(frozen=True)
class Schedule:
    """How many iterations each chain runs, and which are kept. Warmup is never thinned."""

    chains: int
    warmup: int
    samples: int
    thinning: int = 1
    save_warmup: bool = False

    def __post_init__(self) -> None:
        # NumPy's integers overflow, and JSON cannot hold them.
        for name in ("chains", "warmup", "samples", "thinning"):
            object.__setattr__(self, name, int(getattr(self, name)))

    @property
    def total(self) -> int:
        return self.warmup + self.samples

    @property
    def thinning_start(self) -> int:
        """Like NumPyro, we drop the iterations that thinning leaves over from the front."""
        return self.warmup + self.samples % self.thinning

    def rows_after(self, iterations: int) -> dict[Phase, int]:
        """How many rows a chain has stored once it has done this many iterations."""
        kept = max(iterations - self.thinning_start, 0) // self.thinning
        return {"warmup": min(iterations, self.warmup), "sampling": kept}

    def iteration_of(self, draw: int) -> int:
        """The iteration, counted from zero with warmup, that made this kept draw."""
        return self.thinning_start + (draw + 1) * self.thinning - 1


@dataclass
class Tally:
    """One chain's running totals.

    Attributes:
        divergences: How many in the current phase.
        unkept: Evaluations, divergences and seconds since the last draw that thinning kept.
    """

    iteration: int = 0
    divergences: int = 0
    unkept: dict[str, float] = field(default_factory=dict)
    timing: Timing = field(default_factory=Timing)


@dataclass
class RunState:
    """All that a run needs to go on, and to give its `Record`.

    Attributes:
        sampler: The sampler's name and the settings that a diagnosis needs, as trace attributes.
        states: One for each chain, or a single one for vectorized chains.
        adaptation: For each chain, its inverse mass matrix.
        running_seconds: Wall time during which at least one chain was at work.
        earlier: The separate warmup that this run went on from, if any.
        states_lost: Whether a finished checkpoint had no state, so that ``states`` are the first.
        save_failure: Why the checkpoint's latest save failed, if it did.
        lost: What damage to a checkpoint has taken from the rows, which hold NaN there.
        rows: Each phase's rows so far.
        latest: The last rows of the first few chains, whether or not the run keeps them.
    """

    schedule: Schedule
    sampler: Options
    states: list[ChainState] = field(default_factory=list)
    adaptation: list[Groups] = field(default_factory=list)
    running_seconds: float = 0.0
    postprocess_seconds: float = 0.0
    stop_reason: str | None = None
    earlier: "RunState | None" = None
    states_lost: bool = False
    save_failure: str | None = None
    lost: list[Loss] = field(default_factory=list)

    def __post_init__(self) -> None:
        chains = self.schedule.chains
        self.tallies = [Tally() for _ in range(chains)]
        self.rows = {phase: Record({}, [0] * chains) for phase in PHASES}
        self.forget_latest()

    @property
    def finished(self) -> bool:
        return all(tally.iteration == self.schedule.total for tally in self.tallies)

    @property
    def is_young(self) -> bool:
        """Whether the run is unfinished, with too few draws to be judged by them."""
        return not self.finished and min(self.rows["sampling"].lengths) < FEWEST_FOR_GEOMETRY

    @property
    def chain_timings(self) -> list[Timing]:
        return [tally.timing for tally in self.tallies]

    @property
    def timing(self) -> Timing:
        return pool_timings(self.chain_timings, self.running_seconds, self.postprocess_seconds)

    def note_parameters(self, position: PyTree) -> None:
        """Name the sites that the sampler moves, as opposed to those derived from them."""
        self.sampler["parameters"] = json.dumps(list(named_leaves(position)))

    def keep(self, chain: int, phase: Phase, rows: Groups) -> None:
        """Add to a phase's rows. Of warmup only the statistics stay, unless it is to be saved."""
        plan = self.schedule
        kept = rows if phase == "sampling" or plan.save_warmup else {"stats": rows["stats"]}
        self.rows[phase].append(chain, kept, plan.rows_after(plan.total)[phase])

    def record(self) -> Record:
        """The run as it stands now. The arrays are shared, and not copied."""
        sampled, warm = self.rows["sampling"], (self.earlier or self).rows["warmup"]
        fields = self._record_fields(sampled.chains)
        return Record(
            sampled.arrays,
            list(sampled.lengths),
            warmup=Record(warm.arrays, list(warm.lengths), **fields),
            recent=self.recent() if self.is_young else None,
            **fields,
        )

    def _record_fields(self, chains: Sequence[int]) -> Options:
        """What each of the run's records has besides its rows."""

        def stacked(kind: str) -> dict[str, np.ndarray]:
            names = self.adaptation[0].get(kind, {}) if self.adaptation else {}
            return {k: np.stack([self.adaptation[c][kind][k] for c in chains]) for k in names}

        lost = [loss for loss in (self.earlier or self).lost if loss["phase"] == "warmup"]
        lost += [loss for loss in self.lost if loss["phase"] == "sampling"]
        attrs = {
            "leapwatch_format": TRACE_FORMAT,
            "leapwatch_version": _version("leapwatch"),
            **write_timing(self.timing, self.chain_timings),
            "tuning_steps": (self.earlier or self).schedule.warmup,
            "thinning": self.schedule.thinning,
            **loss_attributes(lost),
            **self.sampler,
        }
        if not self.finished:
            attrs["stop_reason"] = self.stop_reason or "not finished"
            attrs["iterations_done"] = [tally.iteration for tally in self.tallies]
            attrs["iterations_left"] = sum(self.schedule.total - t.iteration for t in self.tallies)
        dense = {tuple(json.loads(sites)): block for sites, block in stacked("dense").items()}
        return {"attrs": attrs, "chains": chains, "masses": stacked("diagonal"), "dense": dense}

    def results(self, chain: int | None = None, groups: Collection[str] | None = None) -> Groups:
        """The rows that ``get_samples`` gives: of one chain, or of all that have begun.

        For a run of warmup alone these are warmup's rows, if they were saved, thinned like draws.
        """
        plan = self.schedule
        of_warmup = plan.samples == 0 and plan.save_warmup
        record = self.rows["warmup" if of_warmup else "sampling"]
        rows = record.block(groups=groups) if chain is None else record.rows(chain, groups=groups)
        every = plan.thinning if of_warmup else 1
        kept = slice(plan.warmup % every + every - 1, None, every)
        index = (slice(None), kept) if chain is None else kept
        return {g: {k: np.asarray(x)[index] for k, x in rows[g].items()} for g in rows}

    def unequal_note(self) -> str | None:
        """A sentence on what a stop has left out of the results, if anything."""
        record = self.rows["sampling"]
        if len(set(record.lengths)) == 1:
            return None
        shortest = min(record.lengths[chain] for chain in record.begun)
        lacking = f", and nothing of {which_chains(record.missing)}" if record.missing else ""
        return (
            f"The chains have {record.lengths} draws. Results hold the first {shortest} of "
            f"each{lacking}; get_samples(chain=i) gives all of one chain's."
        )

    def watch(self, chain: int, rows: Groups) -> None:
        """Note a chain's newest rows, for live findings."""
        latest = self.latest
        if chain >= len(latest.lengths):
            return
        most = self._most_watched(_width(rows, 1))
        rows = {g: {k: x[-most:] for k, x in rows[g].items()} for g in rows if g != "extra"}
        # With room for twice as many, old rows make way only now and then.
        if (length := latest.lengths[chain]) + count_rows(rows) > 2 * most:
            kept, latest.lengths[chain] = latest.rows(chain, length - most), 0
            latest.append(chain, kept, 2 * most)
        latest.append(chain, rows, 2 * most)

    def forget_latest(self) -> None:
        self.latest = Record({}, [0] * min(self.schedule.chains, _WATCHED_CHAINS))

    def latest_rows(self) -> list[Groups]:
        """For each watched chain, at most the later half of its work: it starts far away."""
        latest, most = self.latest, self._most_watched(_width(self.latest.arrays, 2))
        return [
            latest.rows(chain, max(length - min(most, self.tallies[chain].iteration // 2), 0))
            for chain, length in enumerate(latest.lengths)
        ]

    def recent(self) -> Record | None:
        """A copy of the latest rows of the chains that have enough, as many of each."""
        each = self.latest_rows()
        counts = list(map(count_rows, each))
        chains = [i for i, n in enumerate(counts) if n >= max(FEWEST_ROWS, max(counts) // 2)]
        if not chains:
            return None
        count = min(counts[chain] for chain in chains)
        rows = [
            {g: {k: x[-count:] for k, x in arrays.items()} for g, arrays in each[chain].items()}
            for chain in chains
        ]
        reached = min(self.tallies[chain].iteration for chain in chains)
        numbers = np.arange(reached - count, reached)
        return Record.of_chains(rows, draw_numbers=numbers, **self._record_fields(chains))

    @property
    def recent_numbers(self) -> int:
        """About how many numbers an analysis of `recent` has to look at."""
        return sum(map(count_rows, self.latest_rows())) * _width(self.latest.arrays, 2)

    def _most_watched(self, width: int) -> int:
        room = _WATCHED_NUMBERS // len(self.latest.lengths) // max(width, 1)
        return min(max(room, _LEAST_WATCHED_ROWS), _MOST_WATCHED_ROWS)

    def meter(self, chain: int) -> Meter:
        """A meter that has counted what this chain's rows hold so far."""
        timing = self.tallies[chain].timing
        unit, costs = self._costs(chain)
        meter = Meter(unit)
        meter.seconds = {"warmup": timing.warmup_seconds, "sampling": timing.sampling_seconds}
        bound = bool(timing.iteration and timing.iteration.is_upper_bound)
        for phase, (seconds, counts) in costs.items():
            done = len(counts)
            if phase == "sampling" and done:
                done = self.schedule.iteration_of(done - 1) + 1 - self.schedule.warmup
            meter.add_earlier(phase, done, int(counts.sum()), float(seconds.sum()), bound)
        return meter

    def total_up(self, chain: int, meter: Meter) -> None:
        """Put totals in place of the figures that followed the last second."""
        tally = self.tallies[chain]
        seconds, counts = map(np.concatenate, zip(*self._costs(chain)[1].values(), strict=True))
        tally.timing = replace(meter.totals(tally.timing), drift=find_drift(seconds, counts))

    def _costs(self, chain: int) -> tuple[Unit | None, dict[Phase, tuple[np.ndarray, np.ndarray]]]:
        """What is counted, and in each phase every row's seconds and count."""
        unit, costs = None, {}
        for phase, record in self.rows.items():
            stats, own = record.arrays.get("stats", {}), (chain, slice(record.lengths[chain]))
            seconds = stats["perf_counter_diff"][own] if stats else np.zeros(0)
            counts = np.full(len(seconds), self.schedule.thinning if phase == "sampling" else 1)
            for each, name in COUNT_NAMES.items():
                unit, counts = (each, stats[name][own]) if name in stats else (unit, counts)
            is_known = ~np.isnan(seconds + counts)
            costs[phase] = seconds[is_known], counts[is_known]
        return unit, costs


def _width(rows: Groups, lead: int) -> int:
    """How many numbers one draw has. The arrays have ``lead`` axes before those."""
    sites = rows.get("positions") or rows.get("draws", {})
    return sum(math.prod(array.shape[lead:]) for array in sites.values())
