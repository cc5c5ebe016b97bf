"""The base of every object that holds a run."""

from leapwatch._driver.recording import Recording
from leapwatch._timing.timing import Timing


class Results:
    """The timing and outcome of a run, whichever library's sampler made it."""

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


def recording_of(source: object) -> Recording | None:
    """The latest run of an `MCMC` or a `BlackjaxRun`, if our driver made it."""
    return source._recording if isinstance(source, Results) else None
