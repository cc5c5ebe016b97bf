"""Time variants against the first row, so that one that fails costs only its own row."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from leapwatch._estimate import clock
from leapwatch._estimate.running import Estimate
from leapwatch._estimate.text import duration
from leapwatch._measure.bench.agreement import disagreement, probe_points, same_parameters
from leapwatch._measure.bench.loop import Loop
from leapwatch._measure.bench.passes import Passes
from leapwatch._measure.bench.rounds import Plan, Work, time_in_turns
from leapwatch._measure.bench.target import Target
from leapwatch._measure.bench.variants import Variant

# Below this ratio of arithmetic, the compiler's count says too little about the time.
_FAR_MORE_WORK = 20
_NOTE_LENGTH = 200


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


class _Entrant:
    """A row, as it is filled in."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.row = Alternative(variant.name, variant.setting)
        self.loop: Loop | None = None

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

    def prepare(self, first: Target, passes: Passes, plan: Plan) -> None:
        """Compile, and check the results. ``loop`` is set only if the row is worth timing."""
        points = probe_points(first.position)
        expected = [passes.loop.at(point) for point in points]
        with self.contained():
            target = self.variant.build()
            comparable = same_parameters(first.position, target.position)
            if comparable and self.variant.dtype is None:
                # A version's own start may differ, and the cost of an ODE depends on the point.
                target = replace(target, position=first.position)
            loop = Loop(target.density, target.position, self.variant.mode)
            self.row = replace(self.row, compile_seconds=loop.trace_seconds + loop.compile_seconds)
            if not self._within_budget(loop, passes, plan):
                return
            self.loop = loop
            if not comparable:
                note = "has other parameters than the first row"
                self.row = replace(self.row, status="unchecked", note=note)
                return
            results = [loop.at(point) for point in probe_points(target.position)]
            if self.variant.dtype not in (None, got := str(results[0][0].dtype)):
                raise TypeError(f"the log-density came out in {got}.")
            if problem := disagreement(expected, results):
                self.row = replace(self.row, status="differs", note=problem)

    def _within_budget(self, loop: Loop, passes: Passes, plan: Plan) -> bool:
        # Compiled code cannot be interrupted, and forward mode in 10,000 dimensions can take all
        # of the memory, so a row whose rounds have no hope of fitting must not start.
        budget = plan.seconds
        work = loop.flops / passes.loop.flops if passes.loop.flops else 0.0
        expected = plan.least_rounds * work * passes.gradient.estimate.seconds
        if work > _FAR_MORE_WORK and expected > budget:
            note = f"not run: {work:.0f}× the first row's arithmetic; raise seconds to try it"
            self.row = replace(self.row, status="over budget", note=note)
            return False
        loop.run(0)
        start = clock.now()
        loop.run(1)
        seconds = clock.now() - start
        if seconds > budget:
            bound = Estimate(seconds, math.inf, 1, settled=False, is_upper_bound=True)
            note = f"one gradient outlasts the budget of {duration(budget)}; raise seconds"
            self.row = replace(self.row, status="over budget", gradient=bound, note=note)
        return seconds <= budget

    def run(self, loop: Loop, count: int) -> None:
        if self.loop is not None:
            with self.contained():
                loop.run(count)


def time_alternatives(
    first: Target,
    passes: Passes,
    variants: Sequence[Variant],
    plan: Plan,
    say: Callable[[str], None],
) -> list[Alternative]:
    """The first row, then one for each variant."""
    entrants = [_Entrant(variant) for variant in variants]
    for entrant in entrants:
        say(entrant.variant.name)
        entrant.prepare(first, passes, plan)
    works: dict[_Entrant, Work] = {e: partial(e.run, e.loop) for e in entrants if e.loop}
    # The first row is timed again, in turns with the others, so that drift cannot pick the winner.
    again, *timings = time_in_turns([passes.loop.run, *works.values()], plan, say)
    for entrant, timed in zip(works, timings, strict=True):
        if entrant.loop is not None:
            entrant.row = replace(entrant.row, gradient=timed.estimate)
    compiling = passes.loop.trace_seconds + passes.loop.compile_seconds
    as_given = Alternative("as given", "the model as given", "ok", again.estimate, compiling)
    return [as_given, *(entrant.row for entrant in entrants)]
