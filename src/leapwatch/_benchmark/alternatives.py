"""Time variants against the first row, so that one that fails costs only its own row."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from leapwatch._benchmark.agreement import disagreement, probe_points, same_parameters
from leapwatch._benchmark.passes import Passes
from leapwatch._benchmark.programs import Repeats
from leapwatch._benchmark.rounds import Budget, Work, time_in_turns
from leapwatch._benchmark.subject import Subject
from leapwatch._benchmark.variants import Variant
from leapwatch._pickles import stored
from leapwatch._report.text import duration
from leapwatch._timing import clock
from leapwatch._timing.running import Estimate

# Below this ratio of arithmetic, the compiler's count says too little about the time.
_FAR_MORE_WORK = 20
_NOTE_LENGTH = 200


@stored
@dataclass(frozen=True)
class Alternative:
    """One row of a comparison.

    Attributes:
        name: What it changes.
        setting: How to get that change.
        status: ``"ok"`` if it agrees with the first row; else ``"differs"``, ``"unchecked"``
            (it has other parameters), ``"over budget"`` or ``"failed"``.
        gradient: Seconds per gradient, or ``None`` if it did not run.
        compile_seconds: Tracing and compiling its loop, or ``None`` if that failed.
        note: The evidence for a status other than ``"ok"``.
    """

    name: str
    setting: str
    status: Literal["ok", "differs", "unchecked", "over budget", "failed"] = "ok"
    gradient: Estimate | None = None
    compile_seconds: float | None = None
    note: str = ""


class _Row:
    """A row, as it is filled in."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.row = Alternative(variant.name, variant.setting)
        self.loop: Repeats | None = None

    @contextmanager
    def contained(self) -> Iterator[None]:
        try:
            with self.variant.context():
                yield
        except Exception as error:
            note = " ".join(f"{type(error).__name__}: {error}".split())
            note = note if len(note) <= _NOTE_LENGTH else note[: _NOTE_LENGTH - 1] + "…"
            if self.variant.dtype:
                note += " Only arrays in model_args or model_kwargs are cast: pass all data there."
            self.row, self.loop = replace(self.row, status="failed", note=note), None

    def prepare(self, first: Subject, passes: Passes, budget: Budget) -> None:
        """Compile, and check the results. ``loop`` is set only if the row is worth timing."""
        points = probe_points(first.position)
        expected = [passes.loop.at(point) for point in points]
        with self.contained():
            subject = self.variant.build()
            comparable = same_parameters(first.position, subject.position)
            if comparable and self.variant.dtype is None:
                # A version's own start may differ, and the cost of an ODE depends on the point.
                subject = replace(subject, position=first.position)
            loop = Repeats(subject.density, subject.position, self.variant.mode)
            self.row = replace(self.row, compile_seconds=loop.trace_seconds + loop.compile_seconds)
            if not self._within_budget(loop, passes, budget):
                return
            self.loop = loop
            if not comparable:
                note = "has other parameters than the first row"
                self.row = replace(self.row, status="unchecked", note=note)
                return
            results = [loop.at(point) for point in probe_points(subject.position)]
            if self.variant.dtype not in (None, got := str(results[0][0].dtype)):
                raise TypeError(f"the log-density came out in {got}.")
            if problem := disagreement(expected, results):
                self.row = replace(self.row, status="differs", note=problem)

    def _within_budget(self, loop: Repeats, passes: Passes, budget: Budget) -> bool:
        # Compiled code cannot be interrupted, and forward mode in 10,000 dimensions can take all
        # of the memory, so a row whose rounds have no hope of fitting must not start.
        work = loop.flops / passes.loop.flops if passes.loop.flops else 0.0
        expected = budget.least_rounds * work * passes.gradient.estimate.seconds
        if work > _FAR_MORE_WORK and expected > budget.seconds:
            note = f"not run: {work:.0f}× the first row's arithmetic; raise seconds to try it"
            self.row = replace(self.row, status="over budget", note=note)
            return False
        loop.run(0)
        start = clock.now()
        loop.run(1)
        seconds = clock.now() - start
        if seconds > budget.seconds:
            bound = Estimate(seconds, math.inf, 1, settled=False, is_upper_bound=True)
            note = f"one gradient outlasts the budget of {duration(budget.seconds)}; raise seconds"
            self.row = replace(self.row, status="over budget", gradient=bound, note=note)
        return seconds <= budget.seconds

    def run(self, loop: Repeats, count: int) -> None:
        if self.loop is not None:
            with self.contained():
                loop.run(count)


def time_alternatives(
    first: Subject,
    passes: Passes,
    variants: Sequence[Variant],
    budget: Budget,
    say: Callable[[str], None],
) -> list[Alternative]:
    """The first row, then one for each variant."""
    entries = [_Row(variant) for variant in variants]
    for entry in entries:
        say(entry.variant.name)
        entry.prepare(first, passes, budget)
    works: dict[_Row, Work] = {e: partial(e.run, e.loop) for e in entries if e.loop}
    # The first row is timed again, in turns with the others, so that drift cannot pick the winner.
    again, *timings = time_in_turns([passes.loop.run, *works.values()], budget, say)
    for entry, timed in zip(works, timings, strict=True):
        if entry.loop is not None:
            entry.row = replace(entry.row, gradient=timed.estimate)
    compiling = passes.loop.trace_seconds + passes.loop.compile_seconds
    as_given = Alternative("as given", "the model as given", "ok", again.estimate, compiling)
    return [as_given, *(entry.row for entry in entries)]
