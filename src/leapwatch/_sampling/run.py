"""One run from start to finish: joins the driver to the bar, the callbacks and the checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from leapwatch._display import stream
from leapwatch._display.guarded import GuardedBar
from leapwatch._driver.driver import Driver, Hooks
from leapwatch._driver.history import History
from leapwatch._driver.launch import Job, Setup, launch
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.state import RunState
from leapwatch._report.text import printable
from leapwatch._sampling.collapse import Collapse
from leapwatch._sampling.stoppers import Converged, ConvergenceChecks, DivergenceLimit, TimeLimit
from leapwatch._sampling.watcher import Watcher
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback
from leapwatch._types import ChainState, PyTree
from leapwatch._warmup.words import tuning_lines
from leapwatch._wrapper.wrapper import tracing

if TYPE_CHECKING:
    from leapwatch._checkpoint.checkpoint import Checkpoint


@dataclass(frozen=True)
class RunOptions:
    """What the user asked for, whichever library the sampler is from."""

    callbacks: tuple[Callback, ...]
    progress_bar: bool
    max_chunk: int | None = None
    in_order: bool = False
    checkpoint: "Checkpoint | None" = None
    bar_delay: float = 0.0
    collapse: Collapse | None = None


def read_callbacks(callbacks: Callback | Iterable[Callback] | None) -> tuple[Callback, ...]:
    given: Any = [callbacks] if callable(callbacks) else () if callbacks is None else callbacks
    if isinstance(given, Iterable) and all(map(callable, given := tuple(given))):
        return tuple(given)
    raise TypeError(f"callbacks must be functions that take a Progress, not {callbacks!r}.")


def run_chains(
    setup: Setup,
    run: RunState,
    cache: LoopCache,
    options: RunOptions,
    began: float,
    deliver: Callable[[Job, list[History]], None],
    position: Callable[[ChainState], PyTree],
) -> None:
    """Advance ``run``. Once sampling has begun, ``deliver`` is called however it ends."""
    schedule, checkpoint = run.schedule, options.checkpoint
    with ExitStack() as cleanup:
        bar: Any = None
        if checkpoint:
            cleanup.callback(checkpoint.close)
            # Among several processes, which one writes is known only once the chains are placed.
            if jax.process_count() == 1:
                checkpoint.claim()
        if options.progress_bar and jax.process_index() == 0:
            bar = GuardedBar(schedule.chains, schedule.total, options.in_order, options.bar_delay)
            cleanup.callback(bar.close)

        def say(sentence: str) -> None:
            """What the user must hear, with a bar or without."""
            if bar:
                bar.say(printable(sentence))
            elif jax.process_index() == 0:
                stream.say(sentence)

        with tracing() as wrappers:
            job = launch(setup, cache, bar.stage if bar else lambda name: None, began)
        run.states = list(job.states)
        run.note_parameters(position(job.states[0]))
        if cache.is_on_disk:
            run.sampler["loop_kept"] = 1
        if checkpoint:
            run.sampler["checkpointed"] = 1
            shared = job.placement.spans_processes
            news = checkpoint.attach(run, job, writes=not shared or jax.process_index() == 0)
            if bar:
                say(news)
        driver = Driver(job, run, in_order=options.in_order, max_chunk=options.max_chunk)
        terminated = cleanup.enter_context(_deferred_termination(bool(checkpoint)))
        if checkpoint:
            driver.note_adaptation()
            checkpoint.begin(run)
        if bar:
            bar.resume(
                [(tally.iteration, tally.timing) for tally in run.tallies], run.schedule.warmup
            )

        def save() -> None:
            if checkpoint and driver.consistent:
                driver.note_adaptation()
                checkpoint.save(run)

        def between_chunks() -> None:
            if terminated.is_set():
                # Chunks under way are not waited for: one may be stuck, and a kill will follow.
                run.stop_reason = None if run.finished else "terminated"
                save()
                cleanup.close()
            elif checkpoint and checkpoint.is_due(run):
                save()

        callbacks = [
            ConvergenceChecks(c, run, driver.note_adaptation) if isinstance(c, Converged) else c
            for c in options.callbacks
        ]
        checks = [callback for callback in callbacks if isinstance(callback, ConvergenceChecks)]
        is_read = any(
            type(c) not in (Converged, DivergenceLimit, TimeLimit) for c in options.callbacks
        )
        watcher = Watcher(run, driver.note_adaptation, bar.note_ess if bar else None)
        hooks = Hooks(
            callbacks=[*filter(None, [bar, options.collapse]), *callbacks],
            limit=lambda: min([run.schedule.total, *(check.limit for check in checks)]),
            findings=watcher if is_read or (bar and not stream.is_silenced()) else tuple,
            waiting=bar.waiting if bar else lambda chain, seconds: None,
            save=between_chunks,
            began=began,
            passive=not options.callbacks and not job.placement.spans_processes,
        )
        try:
            driver.run(hooks)
        finally:
            ended = clock.now()
            try:
                deliver(job, [group.history for group in driver.groups])
                run.postprocess_seconds += clock.now() - ended
                for wrapper in wrappers:
                    wrapper.adopt(run.timing)
            finally:
                save()
        if options.collapse and options.collapse.has_ended(run) and not driver.interrupted:
            say(f"The run begins again without tuning, because {options.collapse.reason}.")
            return
        if bar:
            bar.finish(run.timing, run.stop_reason, run.chain_timings)
            for line in tuning_lines(run.sampler | {"tuning_steps": run.schedule.warmup}):
                say(line)
        if driver.interrupted:
            say(_interrupted_line(run, options))
            raise KeyboardInterrupt
        if note := run.unequal_note():
            say(note)


def _interrupted_line(run: RunState, options: RunOptions) -> str:
    plan, checkpoint = run.schedule, options.checkpoint
    planned = plan.chains * (plan.samples // plan.thinning)
    line = f"Interrupted with {sum(run.rows['sampling'].lengths):,} of {planned:,} draws. "
    line += run.unequal_note() or "get_samples() gives them."
    return line + (f" Run this again to resume from {checkpoint.path}." if checkpoint else "")


@contextlib.contextmanager
def _deferred_termination(wanted: bool) -> Iterator[threading.Event]:
    """Hold back a SIGTERM that has no handler until the block is left, and then die of it."""
    terminated = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    if not (wanted and main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL):
        yield terminated
        return

    def note(*_: object) -> None:
        terminated.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, note)
    try:
        yield terminated
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated.is_set():
            signal.raise_signal(signal.SIGTERM)
            # A container's first process is spared a signal that it does not handle.
            raise SystemExit(128 + signal.SIGTERM)
