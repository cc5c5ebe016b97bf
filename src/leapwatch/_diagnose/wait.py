"""The largest part of a run's wait, and the cure where that is start-up."""

from typing import NamedTuple

import jax

from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import code, percent, sentences
from leapwatch._report.text import duration
from leapwatch._timing.timing import Timing, stage_seconds

START_UP, _RUNNING = "start-up", "running"
# A shorter part is still named, but is no bottleneck.
_NOTABLE_SECONDS = 2
_KEPT = (
    "A tuned run keeps what it compiles: the next fit of this model skips that, with new data of "
    "the same shapes or edited numbers too."
)
_LOADED = "Its compiled loop was reused, so the time went to tracing and loading."
_AS_ARGUMENTS = "With jit_model_args=True, new data of the same shapes reuse the loop."
_CACHE = "JAX's cache keeps compiled programs for the next process: " + code(
    "import jax",
    'jax.config.update("jax_compilation_cache_dir", "jax-cache")',
    'jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)',
)


class Wait(NamedTuple):
    """A run's seconds. ``running`` is warmup and sampling, and ``others`` is by stage."""

    initialising: float
    compiling: float
    running: float
    others: dict[str, float]

    @classmethod
    def of(cls, timing: Timing) -> "Wait":
        stages = stage_seconds(timing)
        running = stages.pop("warmup") + stages.pop("sampling")
        return cls(stages.pop("initialising"), stages.pop("compiling"), running, stages)

    @property
    def start_up(self) -> float:
        return self.initialising + self.compiling

    @property
    def parts(self) -> dict[str, float]:
        return {_RUNNING: self.running, START_UP: self.start_up, **self.others}

    @property
    def largest(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def is_mostly_overhead(self) -> bool:
        """Whether the largest part is not the chains' own work, and is worth cutting."""
        return self.largest != _RUNNING and self.parts[self.largest] >= _NOTABLE_SECONDS

    @property
    def remark(self) -> str | None:
        """Names the largest part, unless that is the chains' own work."""
        if self.largest == _RUNNING:
            return None
        share = percent(self.parts[self.largest] / sum(self.parts.values()))
        if self.largest != START_UP:
            return f"{share} of the wait was {self.largest}."
        stage = "compiling" if self.compiling >= self.initialising else "initialising"
        seconds = duration(max(self.compiling, self.initialising))
        return f"{share} of the wait was start-up, with {seconds} of {stage}."


def cure_of_start_up(run: Run, model: SampledDensity | None) -> str:
    """Empty for another library's sampler, or if the cures are already in use."""
    if run.words.is_foreign:
        return ""
    if run.is_tuned and not run.timing.compilations:
        return _LOADED
    if run.is_tuned:
        return _KEPT if run.settings.get("loop_kept") else ""
    as_arguments = _AS_ARGUMENTS if model and model.compiles_its_data else None
    is_cached = bool(jax.config.jax_compilation_cache_dir)
    return sentences(as_arguments, None if is_cached else _CACHE)
