"""All that a run has produced so far, on the host. Checkpoints and the trace are made from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leapwatch._driver.window import WATCHED_CHAINS, Window
from leapwatch._model.trees import empty_aligned
from leapwatch._pickles import stored
from leapwatch._timing.meter import Meter, find_drift, pool_timings
from leapwatch._timing.timing import Phase, Timing, Unit
from leapwatch._types import ChainState, Groups

COUNT_NAMES: dict[Unit, str] = {"gradient": "n_gradients", "value": "n_evaluations"}
FEWEST_FOR_GEOMETRY = 50
_GROWTH = 8
_LEAST_ROWS = 256


@stored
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


@stored
class Table:
    """The rows of one phase, as arrays of shape (chain, draw, ...) that fill as the run goes."""

    def __init__(self, chains: int, capacity: int) -> None:
        self._shape = (chains, capacity)
        self._groups: Groups = {}
        self.lengths = [0] * chains

    def append(self, chain: int, rows: Groups) -> None:
        start = stop = self.lengths[chain]
        for group, arrays in rows.items():
            stored = self._groups.setdefault(group, {})
            for name, array in arrays.items():
                stop = start + len(array)
                if name not in stored or stop > stored[name].shape[1]:
                    stored[name] = self._grown(stored.get(name), array, stop)
                stored[name][chain, start:stop] = array
        self.lengths[chain] = stop

    def _grown(self, old: np.ndarray | None, like: np.ndarray, needed: int) -> np.ndarray:
        """Room for ``needed`` rows. Sizes divide the capacity, so the last copy is a small one."""
        chains, room = self._shape
        while room // _GROWTH >= max(needed, _LEAST_ROWS):
            room //= _GROWTH
        new = empty_aligned((chains, room, *like.shape[1:]), like.dtype)
        for chain, length in enumerate(self.lengths):
            if old is not None:
                new[chain, :length] = old[chain, :length]
        return new

    def adopt(self, groups: Groups) -> None:
        """Take over arrays that are already full."""
        self._groups, self.lengths = groups, [self._shape[1]] * self._shape[0]

    def rows(self, chain: int, start: int = 0) -> Groups:
        return self._select(chain, slice(start, self.lengths[chain]))

    def common_chains(self) -> list[int]:
        """The chains to export together, when a stop has left them of unequal length.

        These are all that have begun, unless the finished chains alone hold more draws.
        """
        begun = [chain for chain, length in enumerate(self.lengths) if length]
        finished = [chain for chain in begun if self.lengths[chain] == self._shape[1]]
        if not begun:
            return list(range(len(self.lengths)))
        together = len(begun) * min(self.lengths[chain] for chain in begun)
        return finished if len(finished) * self._shape[1] > together else begun

    def block(self, chains: Sequence[int]) -> Groups:
        """These chains, cut to the shortest of them. Of the first so many chains it is a view."""
        draws = slice(min(self.lengths[chain] for chain in chains))
        in_a_row = list(chains) == list(range(len(chains)))
        return self._select(slice(len(chains)) if in_a_row else list(chains), draws)

    def _select(self, chains: Any, draws: slice) -> Groups:
        def view(array: np.ndarray) -> np.ndarray:
            part = array[chains, draws]
            # JAX arrays share this memory, and must never change.
            part.flags.writeable = False
            return part

        return {g: {k: view(v) for k, v in arrays.items()} for g, arrays in self._groups.items()}

    def __getstate__(self) -> Any:
        return self._shape, [self.rows(chain) for chain in range(self._shape[0])]

    def __setstate__(self, state: ChainState) -> None:
        Table.__init__(self, *state[0])
        for chain, rows in enumerate(state[1]):
            self.append(chain, rows)


@stored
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


@stored
@dataclass
class Recording:
    """A run's draws, statistics and timing, and the sampler states from which it can go on.

    Attributes:
        sampler: The sampler's name and the settings that a diagnosis needs, as trace attributes.
        states: One for each chain, or a single one for vectorized chains.
        adaptation: For each chain, its inverse mass matrix.
        running_seconds: Wall time during which at least one chain was at work.
        earlier: The separate warmup that this run went on from, if any.
        states_lost: Whether a finished checkpoint had no state, so that ``states`` are the first.
        windows: The latest rows of the first few chains. A run with draws enough drops them.
    """

    schedule: Schedule
    sampler: dict[str, Any]
    states: list[ChainState] = field(default_factory=list)
    adaptation: list[Groups] = field(default_factory=list)
    running_seconds: float = 0.0
    postprocess_seconds: float = 0.0
    stop_reason: str | None = None
    earlier: "Recording | None" = None
    states_lost: bool = False
    windows: Sequence[Window] = ()

    def __post_init__(self) -> None:
        plan = self.schedule
        self.windows = [Window(plan.chains) for _ in range(min(plan.chains, WATCHED_CHAINS))]
        self.tallies = [Tally() for _ in range(plan.chains)]
        self.tables: dict[Phase, Table] = {
            "warmup": Table(plan.chains, plan.warmup),
            "sampling": Table(plan.chains, plan.samples // plan.thinning),
        }

    @property
    def finished(self) -> bool:
        return all(tally.iteration == self.schedule.total for tally in self.tallies)

    @property
    def is_young(self) -> bool:
        """Whether the run is unfinished, with too few draws to be judged by them."""
        return not self.finished and min(self.tables["sampling"].lengths) < FEWEST_FOR_GEOMETRY

    @property
    def warmup_source(self) -> "Recording":
        return self.earlier or self

    def results(self, chain: int | None = None) -> Groups:
        """The rows that ``get_samples`` gives: of one chain, or of the common chains together.

        For a run of warmup alone these are warmup's rows, if they were saved, thinned like draws.
        """
        plan = self.schedule
        of_warmup = plan.samples == 0 and plan.save_warmup
        table = self.tables["warmup" if of_warmup else "sampling"]
        rows = table.block(table.common_chains()) if chain is None else table.rows(chain)
        if not of_warmup:
            return rows
        kept = slice(plan.warmup % plan.thinning + plan.thinning - 1, None, plan.thinning)
        index = (slice(None), kept) if chain is None else kept
        return {g: {k: x[index] for k, x in arrays.items()} for g, arrays in rows.items()}

    def unequal_note(self) -> str | None:
        """A sentence on what a stop has left out of the results, if anything."""
        table = self.tables["sampling"]
        if len(set(table.lengths)) == 1:
            return None
        chains = table.common_chains()
        return (
            f"The chains have {table.lengths} draws. Results hold the first "
            f"{min(table.lengths[chain] for chain in chains)} of chains {chains}; "
            "get_samples(chain=i) gives all of one chain's."
        )

    def masses(self, chains: Sequence[int]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """These chains' inverse mass matrices, stacked: each site's diagonal, and dense blocks."""

        def stacked(kind: str) -> dict[str, np.ndarray]:
            names = self.adaptation[0].get(kind, {}) if self.adaptation else {}
            return {k: np.stack([self.adaptation[c][kind][k] for c in chains]) for k in names}

        return stacked("diagonal"), stacked("dense")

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
        for phase, table in self.tables.items():
            stats = table.rows(chain).get("stats", {})
            seconds = stats.get("perf_counter_diff", np.zeros(0))
            counts = np.full(len(seconds), self.schedule.thinning if phase == "sampling" else 1)
            for each, name in COUNT_NAMES.items():
                unit, counts = (each, stats[name]) if name in stats else (unit, counts)
            costs[phase] = seconds, counts
        return unit, costs

    @property
    def chain_timings(self) -> list[Timing]:
        return [tally.timing for tally in self.tallies]

    @property
    def timing(self) -> Timing:
        return pool_timings(self.chain_timings, self.running_seconds, self.postprocess_seconds)
