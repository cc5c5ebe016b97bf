"""What the rest of an unfinished run will cost, and which factor of that to work on."""

from typing import NamedTuple

from leapwatch._compat.arviz import Datasets
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import rounded
from leapwatch._report.report import Bottleneck
from leapwatch._report.text import duration
from leapwatch._trace.attributes import read_timing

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
    def of(cls, groups: Datasets, run: Run) -> "Outlook | None":
        stats = groups.get("warmup_sample_stats")
        thinning, left = 1, run.settings.get("iterations_left")
        if run.length:
            stats, thinning = groups.get("sample_stats"), run.thinning
        if left is None or stats is None or "perf_counter_diff" not in stats:
            return None
        # Trees change with adaptation, so only the latest tenth is a guide.
        latest = stats.isel(draw=slice(-max(stats.sizes["draw"] // 10, 20), None))
        if not latest.sizes["draw"]:
            return None
        seconds = float(latest["perf_counter_diff"].mean()) / thinning
        gradients = (
            float(latest["n_gradients"].mean()) / thinning if "n_gradients" in stats else None
        )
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
        reasons = ["Trees are long."] * long
        if long or has_findings:
            reasons += [
                "The findings are provisional." if has_findings else "The cause is unknown."
            ]
        if costly:
            also = "also " * bool(reasons)
            reasons += [
                f"Each gradient is {also}costly: lw.benchmark(model) shows where that goes."
            ]
        found: Bottleneck = "geometry" if long or has_findings else "code" if costly else None
        return found, " ".join(reasons) or "Each iteration is quick: there are just many of them."
