"""The timing of one chain, or of a whole run."""

from dataclasses import dataclass
from typing import Literal

from leapwatch._pickles import stored
from leapwatch._report.text import duration, encodable, number
from leapwatch._timing.running import Estimate

Unit = Literal["gradient", "value"]
Phase = Literal["warmup", "sampling"]


@stored
@dataclass(frozen=True, repr=False)
class Timing:
    """What a run costs. The five ``*_seconds`` fields do not overlap.

    After a run its figures are totals: all seconds ÷ all gradients. In a `Progress` they follow
    about the last second.

    Attributes:
        gradient: Seconds per gradient inside the run, the sampler's own work included.
            `benchmark` times the model alone.
        value: Seconds per evaluation of the density without its gradient.
        iteration: Seconds per iteration. Each of these three is ``None`` if it was not measured.
        gradients_per_iteration: The mean, or ``None`` where gradients are not counted.
        compilations: How often the sampling loop was compiled. One from a cache does not count.
        init_seconds: Finding a starting point, less any part done while the loop compiled.
        compile_seconds: Tracing the loop, and compiling it or loading it from a cache.
        warmup_seconds: Warmup's iterations, and fitting a tuned run's transform between them.
        sampling_seconds: Iterations after warmup.
        postprocess_seconds: Storing draws and writing checkpoints. Callbacks count nowhere.
        lockstep_waste: For vectorized chains, the least share of gradients that were computed
            only to be thrown away while a chain waited for the others.
        warmup: After a run, the first four figures for warmup alone, as a `Timing`.
        sampling: The same for the iterations after warmup.
        drift: If the cost of a gradient varied threefold during the run, its least and its most.
    """

    gradient: Estimate | None = None
    value: Estimate | None = None
    iteration: Estimate | None = None
    gradients_per_iteration: float | None = None
    compilations: int = 0
    init_seconds: float = 0.0
    compile_seconds: float = 0.0
    warmup_seconds: float = 0.0
    sampling_seconds: float = 0.0
    postprocess_seconds: float = 0.0
    lockstep_waste: float | None = None
    warmup: "Timing | None" = None
    sampling: "Timing | None" = None
    drift: tuple[float, float] | None = None

    def __repr__(self) -> str:
        phases = {"Overall": self, "Warmup": self.warmup, "Sampling": self.sampling}
        lines = [f"{name}: {rate(part)}" for name, part in phases.items() if part and rate(part)]
        lines += filter(None, [drift_sentence(self)])
        if any(stage_seconds(self).values()):
            lines.append(f"{time_spent(self)}.")
        if self.lockstep_waste:
            lines.append(f"Vectorized chains threw away {self.lockstep_waste:.0%} of gradients.")
        return encodable("\n".join(lines) or "Nothing has been timed.")


def stage_seconds(timing: Timing) -> dict[str, float]:
    """The stages of a run, under the names that the bar, the report and the plot all use."""
    return {
        "initialising": timing.init_seconds,
        "compiling": timing.compile_seconds,
        "warmup": timing.warmup_seconds,
        "sampling": timing.sampling_seconds,
        "storing": timing.postprocess_seconds,
    }


def time_spent(timing: Timing) -> str:
    """``9.1 s in all: initialising 1.2 s, compiling 7.9 s, ...``."""
    stages = stage_seconds(timing)
    parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in stages.items() if seconds)
    return f"{duration(sum(stages.values()))} in all: {parts}"


def rate(timing: Timing) -> str:
    """For example ``51 µs/grad × 31 = 1.6 ms/it``, or as much of that as was measured."""
    each = timing.gradient or timing.value
    first = f"{each}/{'grad' if timing.gradient else 'eval'}" if each else ""
    if timing.iteration is None:
        return first
    if each is None:
        return f"{timing.iteration}/it"
    count = timing.iteration.seconds / each.seconds if each.seconds else 0.0
    return f"{first} × {number(count).removesuffix('.0')} = {duration(timing.iteration.seconds)}/it"


def drift_sentence(timing: Timing) -> str | None:
    if timing.drift is None:
        return None
    least, most = map(duration, timing.drift)
    return f"The cost drifted during the run, between {least} and {most}."
