"""One run from start to finish: joins the driver to the bar, the callbacks and the checkpoint."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import jax

from leapwatch._estimate import clock
from leapwatch._estimate.progress import Callback
from leapwatch._estimate.timing import Timing
from leapwatch._measure.driver import Driver, Hooks
from leapwatch._measure.history import History
from leapwatch._measure.launch import Job, Recipe, launch
from leapwatch._measure.loop_cache import LoopCache
from leapwatch._measure.recording import Recording
from leapwatch._measure.wrapper import untimed
from leapwatch._show.bar import Bar
from leapwatch._show.screens import open_screen

if TYPE_CHECKING:
    from leapwatch._trace.checkpoint import Checkpoint


@dataclass(frozen=True)
class Options:
    """What the user asked for, whichever library the sampler is from."""

    callbacks: tuple[Callback, ...]
    progress_bar: bool
    max_chunk: int | None = None
    in_order: bool = False
    checkpoint: "Checkpoint | None" = None


class Results:
    """What every kind of run tells of itself."""

    _recording: Recording | None

    @property
    def timing(self) -> Timing:
        """The latest run's timing, over all chains."""
        return self._recording.timing if self._recording else Timing()

    @property
    def chain_timings(self) -> list[Timing]:
        """The latest run's timing, for each chain."""
        return self._recording.chain_timings if self._recording else []

    @property
    def stop_reason(self) -> str | None:
        """Why the latest run was cut short, or ``None``. After Ctrl-C it is ``"interrupted"``."""
        return self._recording.stop_reason if self._recording else None


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not (isinstance(count, Integral) and int(count) >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")


def read_callbacks(callbacks: Callback | Iterable[Callback] | None) -> tuple[Callback, ...]:
    given: Any = [callbacks] if callable(callbacks) else () if callbacks is None else callbacks
    if isinstance(given, Iterable) and all(map(callable, given := tuple(given))):
        return tuple(given)
    raise TypeError(f"callbacks must be functions that take a Progress, not {callbacks!r}.")


def conduct(
    recipe: Recipe,
    recording: Recording,
    cache: LoopCache,
    options: Options,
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
            job = launch(recipe, cache, bar.stage if bar else lambda name: None, began)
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
            deliver(job, [team.history for team in driver.teams])
            recording.postprocess_seconds += clock.now() - ended
            for wrapper in wrappers:
                wrapper.adopt(recording.timing)
            if checkpoint and driver.consistent:
                checkpoint.save(recording)
        if bar:
            bar.finish(recording.timing, recording.stop_reason)
            if note := recording.unequal_note():
                bar.say(note)
