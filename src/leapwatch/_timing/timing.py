"""The timing of one chain, or of a whole run."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from leapwatch._pickles import stored
from leapwatch._report.text import duration
from leapwatch._timing.running import Estimate, RunningEstimate, pool

Unit = Literal["gradient", "value"]
Phase = Literal["warmup", "sampling"]


@stored
@dataclass(frozen=True)
class Timing:
    """What a run costs. The five ``*_seconds`` fields do not overlap.

    Attributes:
        gradient: Seconds per gradient inside the run, the sampler's own work included.
            `benchmark` times the model alone.
        value: Seconds per evaluation of the density without its gradient.
        iteration: Seconds per iteration. Each of these three is ``None`` if it was not measured.
        gradients_per_iteration: The recent mean, or ``None`` where gradients are not counted.
        compilations: How often the sampling loop was compiled.
        init_seconds: Finding a starting point, less any part done while the loop compiled.
        compile_seconds: Tracing and compiling the loop.
        warmup_seconds: Warmup iterations.
        sampling_seconds: Iterations after warmup.
        postprocess_seconds: Storing draws and writing checkpoints. Callbacks count nowhere.
        lockstep_waste: For vectorized chains, the least share of gradients that were computed
            only to be thrown away while a chain waited for the others.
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


class Meter:
    """Turns one chain's timed chunks into a `Timing`."""

    def __init__(self, unit: Unit | None) -> None:
        self._unit = unit
        self._evaluation = RunningEstimate()
        self._iteration = RunningEstimate()
        self.seconds: dict[Phase, float] = {"warmup": 0.0, "sampling": 0.0}

    def add(
        self, phase: Phase, iterations: int, evaluations: int, seconds: float, overhead: float
    ) -> None:
        self.seconds[phase] += seconds
        self._iteration.add(iterations, seconds, overhead)
        self._evaluation.add(evaluations, seconds, overhead)

    def timing(self, setup: Timing, lockstep_waste: float | None = None) -> Timing:
        """This chain's figures, with the costs in ``setup`` that all chains share."""
        evaluation, iteration = self._evaluation.estimate, self._iteration.estimate
        gradient = evaluation if self._unit == "gradient" else None
        per_iteration = None
        if gradient and iteration and gradient.seconds:
            # Both estimates weigh the same rounds alike, so their ratio is the mean count.
            per_iteration = iteration.seconds / gradient.seconds
        return Timing(
            gradient=gradient,
            value=evaluation if self._unit == "value" else None,
            iteration=iteration,
            gradients_per_iteration=per_iteration,
            compilations=setup.compilations,
            init_seconds=setup.init_seconds,
            compile_seconds=setup.compile_seconds,
            warmup_seconds=self.seconds["warmup"],
            sampling_seconds=self.seconds["sampling"],
            lockstep_waste=lockstep_waste,
        )


def pool_timings(chains: Sequence[Timing], running: float, postprocess: float) -> Timing:
    """Join the chains of a run, during ``running`` seconds of which at least one was at work."""
    warmup = sum(t.warmup_seconds for t in chains)
    sampling = sum(t.sampling_seconds for t in chains)
    # Chains overlap in time and in phase, so the wall time is shared out by their own seconds.
    scale = min(running / (warmup + sampling), 1.0) if warmup + sampling else 0.0
    counted = [
        (t.gradients_per_iteration, t.iteration.count)
        for t in chains
        if t.gradients_per_iteration is not None and t.iteration
    ]
    wastes = [t.lockstep_waste for t in chains if t.lockstep_waste is not None]
    return Timing(
        gradient=pool(t.gradient for t in chains),
        value=pool(t.value for t in chains),
        iteration=pool(t.iteration for t in chains),
        gradients_per_iteration=(
            sum(mean * n for mean, n in counted) / sum(n for _, n in counted) if counted else None
        ),
        compilations=chains[0].compilations,
        init_seconds=chains[0].init_seconds,
        compile_seconds=chains[0].compile_seconds,
        warmup_seconds=warmup * scale,
        sampling_seconds=sampling * scale,
        postprocess_seconds=postprocess,
        lockstep_waste=sum(wastes) / len(wastes) if wastes else None,
    )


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


def timing_to_json(timing: Timing) -> str:
    return json.dumps(dataclasses.asdict(timing))


def timing_from_json(text: str) -> Timing:
    fields = json.loads(text)
    estimates = {k: Estimate(**v) for k, v in fields.items() if isinstance(v, dict)}
    return Timing(**(fields | estimates))
