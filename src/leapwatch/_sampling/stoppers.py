"""Ready-made callbacks that end a run."""

from dataclasses import dataclass

from leapwatch._pickles import stored
from leapwatch._timing.progress import Progress, StopSampling


@stored
@dataclass(frozen=True)
class TimeLimit:
    """A callback that ends the run after the first chunk to finish past ``seconds``.

    The time counts from the call of ``run``, so it includes initialisation and compilation.
    """

    seconds: float

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError(f"TimeLimit needs zero or more seconds, not {self.seconds!r}.")

    def __call__(self, progress: Progress) -> None:
        if progress.elapsed >= self.seconds:
            raise StopSampling(f"time limit of {self.seconds:g} s reached")


@stored
@dataclass(frozen=True)
class DivergenceLimit:
    """A callback that ends the run once a chain has over ``count`` divergences after warmup."""

    count: int

    def __post_init__(self) -> None:
        if not self.count >= 0:
            raise ValueError(f"DivergenceLimit needs a count of zero or more, not {self.count!r}.")

    def __call__(self, progress: Progress) -> None:
        if progress.phase == "sampling" and progress.divergences > self.count:
            raise StopSampling(
                f"chain {progress.chain} had {progress.divergences} divergences, "
                f"over the limit of {self.count}"
            )
