"""One run from start to finish: joins the driver to the bar, the callbacks and the checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from leapwatch._display.bar import Bar
from leapwatch._display.screens import open_screen
from leapwatch._display.stream import is_silenced
from leapwatch._driver.driver import Driver, Hooks
from leapwatch._driver.history import History
from leapwatch._driver.launch import Job, Setup, launch
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.recording import Recording
from leapwatch._sampling.stoppers import Converged, ConvergenceChecks, DivergenceLimit, TimeLimit
from leapwatch._sampling.watcher import Watcher
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback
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


def read_callbacks(callbacks: Callback | Iterable[Callback] | None) -> tuple[Callback, ...]:
    given: Any = [callbacks] if callable(callbacks) else () if callbacks is None else callbacks
    if isinstance(given, Iterable) and all(map(callable, given := tuple(given))):
        return tuple(given)
    raise TypeError(f"callbacks must be functions that take a Progress, not {callbacks!r}.")


def run_chains(
    setup: Setup,
    recording: Recording,
    cache: LoopCache,
    options: RunOptions,
    began: float,
    deliver: Callable[[Job, list[History]], None],
) -> None:
    """Fill ``recording``. Once sampling has begun, ``deliver`` is called however it ends."""
    schedule, checkpoint = recording.schedule, options.checkpoint
    with ExitStack() as cleanup:
        bar = None
        if checkpoint:
            cleanup.callback(checkpoint.close)
            # Among several processes, which one writes is known only once the chains are placed.
            if jax.process_count() == 1:
                checkpoint.claim()
        if options.progress_bar and jax.process_index() == 0:
            bar = Bar(open_screen(), schedule.chains, schedule.total, options.in_order)
            cleanup.callback(bar.close)
        with tracing() as wrappers:
            job = launch(setup, cache, bar.stage if bar else lambda name: None, began)
        recording.states = list(job.states)
        if checkpoint:
            shared = job.placement.spans_processes
            checkpoint.attach(recording, writes=not shared or jax.process_index() == 0)
        driver = Driver(job, recording, in_order=options.in_order, max_chunk=options.max_chunk)
        terminated = cleanup.enter_context(_deferred_termination(bool(checkpoint)))
        if checkpoint:
            checkpoint.begin(recording)
        if bar:
            bar.resume(
                [(tally.iteration, tally.timing) for tally in recording.tallies], schedule.warmup
            )

        def save() -> None:
            if checkpoint and driver.consistent:
                driver.note_adaptation()
                checkpoint.save(recording)

        def between_chunks() -> None:
            if terminated.is_set():
                # Chunks under way are not waited for: one may be stuck, and a kill will follow.
                recording.stop_reason = None if recording.finished else "terminated"
                save()
                cleanup.close()
            elif checkpoint and checkpoint.due:
                save()

        callbacks = [
            ConvergenceChecks(c, recording) if isinstance(c, Converged) else c
            for c in options.callbacks
        ]
        checks = [callback for callback in callbacks if isinstance(callback, ConvergenceChecks)]
        is_read = any(
            type(c) not in (Converged, DivergenceLimit, TimeLimit) for c in options.callbacks
        )
        watcher = Watcher(recording, driver.note_adaptation, bar.note_ess if bar else None)
        hooks = Hooks(
            callbacks=(bar, *callbacks) if bar else callbacks,
            limit=lambda: min([schedule.total, *(check.limit for check in checks)]),
            findings=watcher if is_read or (bar and not is_silenced()) else tuple,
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
                recording.postprocess_seconds += clock.now() - ended
                for wrapper in wrappers:
                    wrapper.adopt(recording.timing)
            finally:
                save()
        if bar:
            bar.finish(recording.timing, recording.stop_reason, recording.chain_timings)
            if note := recording.unequal_note():
                bar.say(note)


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
