"""What the rest of an unfinished run will cost, and which factor of that to work on."""

from typing import NamedTuple

import numpy as np

from leapwatch._geometry.run import Run
from leapwatch._record.attributes import read_timing
from leapwatch._record.record import Record
from leapwatch._report.phrases import rounded
from leapwatch._report.report import Bottleneck
from leapwatch._report.text import duration

_LONG_TREES = 100
_COSTLY_GRADIENT = 100e-6


class Outlook(NamedTuple):
    """From a run's latest iterations.

    Attributes:
        left: The iterations to go, over all chains.
        wait: The seconds that they will take.
        seconds: The time of one iteration.
        gradients: How many one takes, if they are counted.
    """

    left: int
    wait: float
    seconds: float
    gradients: float | None

    @classmethod
    def of(cls, record: Record, run: Run) -> "Outlook | None":
        phase, thinning = (record, run.thinning) if run.length else (record.warmup, 1)
        left = run.settings.get("iterations_left")
        stats = phase.block(groups=["stats"]).get("stats", {}) if phase else {}
        if left is None or not np.size(stats.get("perf_counter_diff", ())):
            return None

        def latest(name: str) -> float:
            """Trees change with adaptation, so only the latest tenth is a guide."""
            return float(stats[name][:, -max(stats[name].shape[1] // 10, 20) :].mean()) / thinning

        seconds = latest("perf_counter_diff")
        gradients = latest("n_gradients") if "n_gradients" in stats else None
        # Chains that ran at once will go on doing so.
        whole, chains = read_timing(run.settings)
        wall, *own = (t.warmup_seconds + t.sampling_seconds for t in (whole, *chains))
        return cls(
            int(left), left * seconds * (wall / sum(own) if sum(own) else 1), seconds, gradients
        )

    def __str__(self) -> str:
        cost = duration(self.seconds)
        if self.gradients:
            each = duration(self.seconds / self.gradients)
            cost = f"{each} per gradient × {rounded(self.gradients)} gradients"
        return (
            f"At this rate the rest needs about {duration(self.wait)}: {self.left:,} iterations, "
            f"at {cost} each."
        )

    def bottleneck(self, has_findings: bool) -> tuple[Bottleneck, str]:
        long = (self.gradients or 0) >= _LONG_TREES
        costly = self.seconds / (self.gradients or 1) >= _COSTLY_GRADIENT
        reasons = ["Trees are long."] if long else []
        if has_findings:
            reasons.append("The findings are provisional.")
        elif long:
            reasons.append("The cause is unknown.")
        if costly:
            how = "also costly" if reasons else "costly"
            reasons.append(f"Each gradient is {how}: lw.benchmark(model) shows where that goes.")
        found: Bottleneck = "geometry" if long or has_findings else "code" if costly else None
        return found, " ".join(reasons) or "Each iteration is quick: there are just many of them."
