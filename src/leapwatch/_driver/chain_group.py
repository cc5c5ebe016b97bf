"""The chains that share one state: sizes their chunks, and turns each into `Progress`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from leapwatch._driver.history import History
from leapwatch._driver.launch import Job
from leapwatch._driver.loop import UNLIMITED, Chunk, Plan
from leapwatch._driver.state import COUNT_NAMES, RunState, Tally
from leapwatch._report.phrases import figures, which_chains
from leapwatch._report.text import printable
from leapwatch._timing.progress import Progress
from leapwatch._timing.timing import Phase
from leapwatch._types import ChainState, Groups
from leapwatch._wrapper.wrapper import tracing

# Long enough to make the host's share negligible, short enough for a live bar and a quick stop.
CHUNK_SECONDS = 0.1
# The host's work grows with the number of vectorized chains, so their chunks do too.
_SECONDS_PER_CHAIN = 0.004
_MAX_CHUNK_SECONDS = 0.5
# Early evaluations can be unusually cheap, as when a solver gives up, so budgets grow by steps.
_GROWTH = 8
_SITES_SHOWN = 8


class ChainGroup:
    """One chain, or all the chains of a vectorized run."""

    def __init__(self, job: Job, index: int, run: RunState, max_chunk: int | None) -> None:
        self._job, self._index, self._run = job, index, run
        self._loop, self._data = job.loop_for(index, run.states[index]), job.data[index]
        self._max_chunk = max_chunk or UNLIMITED
        size = job.sampler.batch_size
        self.chains = [index] if size is None else list(range(size))
        self._target = min(CHUNK_SECONDS + _SECONDS_PER_CHAIN * (size or 0), _MAX_CHUNK_SECONDS)
        self.budget = 1
        self._useful = self._computed = 0
        for tally in self._tallies:
            tally.timing = dataclasses.replace(
                tally.timing,
                compilations=job.timing.compilations,
                init_seconds=job.timing.init_seconds,
                compile_seconds=job.timing.compile_seconds,
            )
        self.history = History(job.states[index])
        # Where the next chunk starts. The run's state is one chunk behind until `absorb`.
        self._state = run.states[index] = self._loop.admit(run.states[index])
        self.iteration = self._tallies[0].iteration
        self._first_iteration = self.iteration
        if not run.states_lost:
            self.history.pin(self.iteration, self._state)
        self._warm_up()
        self._meters = [run.meter(chain) for chain in self.chains]

    @property
    def _tallies(self) -> list[Tally]:
        return [self._run.tallies[chain] for chain in self.chains]

    def plan(self, limit: int) -> Plan:
        """The next chunk, which goes no further than iteration ``limit``."""
        schedule, done = self._run.schedule, self.iteration
        if done < schedule.warmup:
            return Plan(min(min(schedule.warmup, limit) - done, self._max_chunk), self.budget)
        offset = done - schedule.thinning_start
        return Plan(
            min(limit - done, self._max_chunk),
            self.budget,
            offset if offset < 0 else offset % schedule.thinning,
            schedule.thinning,
        )

    def work(self, plan: Plan) -> Any:
        """A function that runs the chunk. It touches nothing shared, so any thread may call it."""
        state, buffers = self._state, self._loop.take_buffers()
        return lambda: self._loop.advance(state, self._data, buffers, plan)

    def move_past(self, chunk: Chunk, timed: bool) -> None:
        """Take a finished chunk's state, and size the next chunk."""
        self._state, self.iteration = chunk.state, self.iteration + chunk.iterations
        if not timed:
            return
        affordable = chunk.spent * self._target / max(chunk.seconds, 1e-9)
        self.budget = int(max(min(affordable, _GROWTH * max(chunk.spent, 1), UNLIMITED), 1))

    def absorb(self, chunk: Chunk, plan: Plan, elapsed: float, timed: bool) -> list[Progress]:
        """Store the chunk that we have just moved past, and if it was ``timed``, count its cost."""
        schedule = self._run.schedule
        phase: Phase = "warmup" if self.iteration <= schedule.warmup else "sampling"
        parts = self._split_chains(chunk, plan)
        useful = sum(int(stats["count"].sum()) for stats, _ in parts)
        self._useful += useful
        self._computed += chunk.spent * len(parts)
        in_lockstep = len(parts) > 1 and self._job.sampler.unit == "gradient"
        waste = 1 - self._useful / max(self._computed, 1) if in_lockstep else None

        news = []
        for chain, meter, (stats, rows) in zip(self.chains, self._meters, parts, strict=True):
            tally, count = self._run.tallies[chain], int(stats["count"].sum())
            share = count / max(useful, 1)
            rows["stats"] = self._thin(stats, plan, tally, chunk.seconds / max(useful, 1))
            self._run.keep(chain, phase, rows)
            self._run.watch(chain, rows)
            if timed:
                meter.add(
                    phase, chunk.iterations, count, chunk.seconds * share, self._floor * share
                )
            if tally.iteration == schedule.warmup:
                tally.divergences = 0
            tally.divergences += int(np.sum(stats.get("diverging", 0)))
            tally.iteration += chunk.iterations
            tally.timing = meter.timing(self._job.timing, waste)
            news.append(self._progress(chain, phase, tally, rows, elapsed))

        self._run.states[self._index] = chunk.state
        keep = self.history.pin if self.iteration == schedule.warmup else self.history.offer
        keep(self.iteration, chunk.state)
        return news

    def go_on_from(self, state: ChainState) -> None:
        """Take a state that the host has changed, and that running again would not give."""
        self._loop = self._job.loop_for(self._index, state)
        self._state = self._run.states[self._index] = self._loop.admit(state)
        self.history.branch(self.iteration, self._state)

    def note_meeting(self, seconds: float) -> None:
        """It is part of warmup's time, but of no gradient's or iteration's."""
        for meter, tally in zip(self._meters, self._tallies, strict=True):
            meter.seconds["warmup"] += seconds
            tally.timing = meter.timing(self._job.timing, tally.timing.lockstep_waste)

    def total_up(self) -> None:
        for chain, meter, tally in zip(self.chains, self._meters, self._tallies, strict=True):
            # A finished run that was merely loaded keeps the totals that it stored.
            if self.iteration > self._first_iteration or not (
                tally.timing.warmup or tally.timing.sampling
            ):
                self._run.total_up(chain, meter)

    def failure_note(self, plan: Plan) -> str:
        """Where a chunk raised, which we find by running it again one iteration at a time."""
        state, done, spent = self._state, self.iteration, 0
        try:
            while done < self.iteration + plan.iterations and spent < plan.budget:
                chunk = self._loop.advance(state, self._data, self._loop.take_buffers(), Plan(1))
                self._loop.return_buffers(chunk.buffers)
                state, done, spent = chunk.state, done + 1, spent + chunk.spent
            state, done, when = self._state, self.iteration, "in or after"
        except Exception:
            when = "in"
        phase = "warmup" if done < self._run.schedule.warmup else "sampling"
        note = f"This was raised in {which_chains(self.chains)}, {when} iteration {done} ({phase})."
        try:
            with tracing():
                draw = self._loop.draw_at(state, self._data)
        # The model that has just raised may raise anything again.
        except Exception as error:
            return f"{note} Reading the last position raised {type(error).__name__} too."
        sites = sorted(draw, key=lambda site: draw[site].size)[:_SITES_SHOWN]
        values = [f"{site} = {figures(draw[site])}" for site in sites]
        if len(draw) > len(sites):
            values.append("...")
        return printable(f"{note} The last position was {', '.join(values)}.")

    def adaptation(self) -> list[Groups]:
        """The inverse mass matrix of each of these chains, as it is now."""
        groups = self._job.sampler.adaptation(self._run.states[self._index])
        if self._job.sampler.batch_size is None:
            return [groups]
        return [jax.tree.map(lambda x, i=chain: x[i], groups) for chain in self.chains]

    def _warm_up(self) -> None:
        """Run chunks of no iterations, to warm up, time a call and lay out the record."""
        nothing = Plan(0)
        times = []
        for _ in range(3):
            chunk = self.work(nothing)()
            parts = self._split_chains(chunk, nothing)
            times.append(chunk.seconds)
        self._floor = min(times)
        for chain, (stats, rows) in zip(self.chains, parts, strict=True):
            rows["stats"] = self._thin(stats, nothing, Tally(), 0.0)
            for phase in self._run.rows:
                self._run.keep(chain, phase, rows)

    def _split_chains(self, chunk: Chunk, plan: Plan) -> list[tuple[dict[str, Any], Groups]]:
        both = self._loop.collect(chunk, plan)
        if self._job.sampler.batch_size is None:
            return [both]
        return [jax.tree.map(lambda x, i=chain: x[:, i], both) for chain in self.chains]

    def _thin(
        self, stats: dict[str, np.ndarray], plan: Plan, tally: Tally, seconds_each: float
    ) -> dict[str, np.ndarray]:
        """The kept iterations' statistics, with totals that include the iterations between."""
        kept = slice(plan.thinning - 1 - plan.offset, None, plan.thinning)
        rows = {name: values[kept] for name, values in stats.items() if name != "count"}
        summed = {"perf_counter_diff": stats["count"] * seconds_each}
        if self._job.sampler.unit:
            summed[COUNT_NAMES[self._job.sampler.unit]] = stats["count"].astype(np.int64)
        if "diverging" in stats:
            summed["n_divergences"] = stats["diverging"].astype(np.int32)
        for name, values in summed.items():
            if plan.thinning == 1:
                rows[name] = values
                continue
            totals = np.cumsum(np.append(tally.unkept.get(name, 0), values)).astype(values.dtype)
            marks = np.append(values.dtype.type(0), totals[1:][kept])
            rows[name] = np.diff(marks)
            tally.unkept[name] = (totals[-1] - marks[-1]).item()
        return rows

    def _progress(
        self, chain: int, phase: Phase, tally: Tally, rows: Groups, elapsed: float
    ) -> Progress:
        return Progress(
            chain=chain,
            phase=phase,
            iteration=tally.iteration,
            total=self._run.schedule.total,
            timing=tally.timing,
            draws=rows["draws"],
            gradients=rows.get("gradients", {}),
            stats=rows["stats"],
            elapsed=elapsed,
            divergences=tally.divergences,
        )
