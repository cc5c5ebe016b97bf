"""Runs chunks in worker threads. Everything else, callbacks included, happens in the caller's."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

from leapwatch._driver.chain_group import CHUNK_SECONDS, ChainGroup
from leapwatch._driver.launch import Job
from leapwatch._driver.loop import Chunk, Plan
from leapwatch._driver.placement import agree
from leapwatch._driver.state import RunState
from leapwatch._report.report import Finding
from leapwatch._timing import clock
from leapwatch._timing.pauses import Pauses
from leapwatch._timing.progress import Callback, Progress, StopSampling

_HEARTBEAT_SECONDS = 0.25
INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Hooks:
    """The functions that the driver calls as the run goes.

    Attributes:
        callbacks: Called with each `Progress`.
        waiting: Called with a chain and the seconds for which its chunk has been running.
        save: Called between chunks, when the run's state is consistent.
        began: The clock's reading when the run was called.
        passive: Whether the callbacks are quick and never stop the run, as the bar is.
        limit: The iteration that no chain may pass for now.
        findings: The provisional findings, for each `Progress`.
    """

    callbacks: Sequence[Callback]
    waiting: Callable[[int, float], None]
    save: Callable[[], None]
    began: float
    passive: bool
    limit: Callable[[], int]
    findings: Callable[[], tuple[Finding, ...]]


class _Started(NamedTuple):
    """A chunk that is under way, with the clock and the pauses so far at its start."""

    group: ChainGroup
    plan: Plan
    time: float
    paused: float


class Driver:
    """Advances every chain until all are done, or something asks to stop."""

    def __init__(self, job: Job, run: RunState, *, in_order: bool, max_chunk: int | None) -> None:
        self._job, self._run, self._in_order = job, run, in_order
        self.groups = [ChainGroup(job, i, run, max_chunk) for i in range(len(job.states))]
        self._running: dict[Future[Chunk], _Started] = {}
        self._pauses = Pauses()
        self._reason: str | None = None
        self._error: BaseException | None = None
        self._halted = False
        # Even if another reason to stop came first, or the run went on to finish.
        self.interrupted = False
        # False while a chunk is being stored, and for good if an exception struck meanwhile.
        self.consistent = True
        self._pause: int | None = None
        self._plan_warmup()

    def run(self, hooks: Hooks) -> None:
        """Advance the run. An error is raised only after all finished work is stored."""
        pool = ThreadPoolExecutor(self._job.placement.workers, "leapwatch")
        try:
            with self._deferred_interrupt(), self._pauses, pool:
                while self._turn(pool, hooks):
                    pass
        except BaseException as error:
            self._stop(INTERRUPTED if isinstance(error, KeyboardInterrupt) else _reason(error))
            raise
        finally:
            self._job.free_buffers()
            self._run.stop_reason = None if self._run.finished else self._reason
            self.note_adaptation()
            if not self._run.is_young:
                self._run.forget_latest()
            for group in self.groups:
                group.total_up()
        if self._error:
            raise self._error

    def note_adaptation(self) -> None:
        if not self._run.states_lost:
            self._run.adaptation = [m for group in self.groups for m in group.adaptation()]

    def _turn(self, pool: ThreadPoolExecutor, hooks: Hooks) -> bool:
        self._meet()
        began, paused_before = clock.now(), self._pauses.seconds()
        self._start_chunks(pool, hooks.limit())
        if not self._running:
            return False
        done, _ = wait(self._running, _HEARTBEAT_SECONDS, FIRST_COMPLETED)
        woke, paused = clock.now(), self._pauses.seconds()
        self._run.running_seconds += max(woke - began - (paused - paused_before), 0.0)

        finished = []
        for future in done:
            group, plan, _, paused_then = self._running.pop(future)
            if error := future.exception():
                if not self._error and not self._job.placement.spans_processes:
                    error.add_note(group.failure_note(plan))
                self._fail(error)
                continue
            chunk, pause = future.result(), paused - paused_then
            # The pause is known only roughly, so a chunk that holds one is no measurement.
            timed = not pause or chunk.seconds < pause / 2
            chunk = chunk if timed else chunk._replace(seconds=max(chunk.seconds - pause, 0.0))
            group.move_past(chunk, timed)
            finished.append((group, chunk, plan, timed))
        # With a core to spare, the next chunk runs while we store this one. Only a long chunk may:
        # a short one would end while we hold the interpreter's lock, and be timed too long.
        long = all(chunk.seconds > CHUNK_SECONDS / 4 for _, chunk, _, _ in finished)
        if hooks.passive and long and self._job.placement.leaves_a_core_free:
            self._start_chunks(pool, hooks.limit())
        news = []
        self.consistent = False
        for group, chunk, plan, timed in finished:
            news += group.absorb(chunk, plan, woke - hooks.began, timed)
        self.consistent = True
        hooks.save()
        storing = clock.now() - woke - (self._pauses.seconds() - paused)
        self._run.postprocess_seconds += max(storing, 0.0)
        findings = hooks.findings() if news else ()
        for progress in news:
            self._notify(
                hooks.callbacks, replace(progress, findings=findings) if findings else progress
            )
        for future, started in self._running.items():
            if not future.done():
                seconds = clock.now() - started.time - (paused - started.paused)
                hooks.waiting(started.group.chains[0], seconds)
        return True

    def _meet(self) -> None:
        """Let the chains learn from each other, if all have come to their next meeting."""
        run, pooling = self._run, self._job.sampler.pooling
        if not pooling or self._reason or any(g.iteration != self._pause for g in self.groups):
            return
        began, compiling = clock.now(), self._job.timing.compile_seconds
        before = pooling.compile_seconds()
        states = pooling.update(run.states)
        self._job.note_compiling(pooling.compile_seconds() - before)
        self.consistent = False
        for group, state in zip(self.groups, states, strict=True):
            group.go_on_from(state)
        self._plan_warmup()
        self.consistent = True
        learning = clock.now() - began - (self._job.timing.compile_seconds - compiling)
        run.running_seconds += learning
        for group in self.groups:
            # Every worker stood still for it.
            group.note_meeting(learning * self._job.placement.workers / run.schedule.chains)

    def _plan_warmup(self) -> None:
        run, pooling = self._run, self._job.sampler.pooling
        if pooling and run.schedule.warmup and not run.states_lost:
            run.schedule = replace(run.schedule, warmup=pooling.warmup(run.states[0]))
            pause = int(pooling.pause(run.states[0]))
            self._pause = pause if pause <= run.schedule.warmup else None
            if self._pause is None:
                run.sampler |= pooling.describe(run.states[0])

    def _start_chunks(self, pool: ThreadPoolExecutor, limit: int) -> None:
        limit = limit if self._pause is None else min(limit, self._pause)
        while len(self._running) < self._job.placement.workers and (
            group := self._next_group(limit)
        ):
            started = _Started(group, group.plan(limit), clock.now(), self._pauses.seconds())
            self._running[pool.submit(group.work(started.plan))] = started

    def _next_group(self, limit: int) -> ChainGroup | None:
        busy = [started.group for started in self._running.values()]
        idle = [group for group in self.groups if group.iteration < limit and group not in busy]
        if self._halted or not idle:
            return None
        # The chain furthest behind goes next, so that a stop finds them at about the same length.
        group = idle[0] if self._in_order else min(idle, key=lambda group: group.iteration)
        if self._job.placement.spans_processes:
            group.budget, stopper = agree(group.iteration, group.budget, self._reason is not None)
            self._halted = stopper is not None
            if self._halted:
                self._stop(f"stopped by process {stopper}")
        else:
            self._halted = self._reason is not None
        return None if self._halted else group

    def _notify(self, callbacks: Sequence[Callback], progress: Progress) -> None:
        for callback in callbacks:
            if self._error:
                return
            try:
                callback(progress)
            except StopSampling as stop:
                self._stop(str(stop) or "stopped by a callback")
            except KeyboardInterrupt:
                self._stop(INTERRUPTED)
            except BaseException as error:
                self._fail(error)

    def _stop(self, reason: str) -> None:
        self._reason = self._reason or reason
        self.interrupted |= reason == INTERRUPTED

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop(_reason(error))

    @contextlib.contextmanager
    def _deferred_interrupt(self) -> Iterator[None]:
        """Make a first Ctrl-C a request to stop, so that it cannot strike in mid-bookkeeping."""
        usual = signal.default_int_handler
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def request_stop(*_: object) -> None:
            self._stop(INTERRUPTED)
            signal.signal(signal.SIGINT, usual)

        signal.signal(signal.SIGINT, request_stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
