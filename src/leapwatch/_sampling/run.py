"""One run from start to finish: joins the driver to the bar, the callbacks and the checkpoint."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from leapwatch._display.bar import Bar
from leapwatch._display.screens import open_screen
from leapwatch._driver.driver import Driver, Hooks
from leapwatch._driver.history import History
from leapwatch._driver.launch import Job, Setup, launch
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.recording import Recording
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback
from leapwatch._wrapper.wrapper import untimed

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
        if options.progress_bar and jax.process_index() == 0:
            bar = Bar(open_screen(), schedule.chains, schedule.total)
            cleanup.callback(bar.close)
        with untimed() as wrappers:
            job = launch(setup, cache, bar.stage if bar else lambda name: None, began)
        recording.states = list(job.states)
        if checkpoint:
            cleanup.callback(checkpoint.close)
            shared = job.placement.spans_processes
            checkpoint.attach(recording, writes=not shared or jax.process_index() == 0)
        driver = Driver(job, recording, in_order=options.in_order, max_chunk=options.max_chunk)
        if checkpoint:
            checkpoint.begin(recording)
        if bar:
            bar.resume(
                [(tally.iteration, tally.timing) for tally in recording.tallies], schedule.warmup
            )

        def save() -> None:
            if checkpoint and checkpoint.due:
                driver.note_adaptation()
                checkpoint.save(recording)

        hooks = Hooks(
            callbacks=(bar, *options.callbacks) if bar else options.callbacks,
            waiting=bar.waiting if bar else lambda chain, seconds: None,
            save=save,
            began=began,
            passive=not options.callbacks and not job.placement.spans_processes,
        )
        try:
            driver.run(hooks)
        finally:
            ended = clock.now()
            deliver(job, [group.history for group in driver.groups])
            recording.postprocess_seconds += clock.now() - ended
            for wrapper in wrappers:
                wrapper.adopt(recording.timing)
            if checkpoint and driver.consistent:
                checkpoint.save(recording)
        if bar:
            bar.finish(recording.timing, recording.stop_reason)
            if note := recording.unequal_note():
                bar.say(note)
