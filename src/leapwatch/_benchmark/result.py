"""What `benchmark` returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from leapwatch._benchmark import table as benchmark_table
from leapwatch._benchmark.alternatives import Alternative
from leapwatch._benchmark.operations import OperationCost
from leapwatch._benchmark.rounds import difference
from leapwatch._benchmark.sites import SiteCost
from leapwatch._benchmark.verdicts import pick_winner
from leapwatch._pickles import stored
from leapwatch._report.report import Finding
from leapwatch._report.strict_json import strict_json
from leapwatch._report.text import encodable
from leapwatch._timing.running import Estimate
from leapwatch._types import Options

FORMAT_VERSION = 1


@stored
@dataclass(frozen=True, repr=False)
class Benchmark:
    """What a model costs on its own. It prints as a table and renders in a notebook.

    Attributes:
        value: Seconds per evaluation of the log-density, in a compiled loop.
        gradient: Seconds per evaluation of the log-density with its gradient, as a sampler needs.
        call: Seconds per jitted gradient called from Python, which is what ``timeit`` reports.
        spread: The standard deviation between rounds of each of these three, by name.
        trace_seconds: Tracing and lowering the gradient.
        compile_seconds: Compiling the gradient.
        peak_bytes: The gradient's working memory, without the data, if the compiler gives it.
        dimension: The number of unconstrained parameters.
        dtype: The precision of the log-density.
        mode: ``"reverse"`` or ``"forward"``.
        is_finite: Whether the value and the gradient are finite at the point that was timed.
        environment: The device and the libraries' versions.
        sites: The cost by site, costliest first.
        alternatives: The rows of the comparison, led by the model as given.
        findings: Any ``slow-backward`` and ``slow-operation`` findings.
        operations: The lines whose heavy operations cost most, if the gradient takes over 50 µs.
    """

    value: Estimate
    gradient: Estimate
    call: Estimate
    spread: Mapping[str, float]
    trace_seconds: float
    compile_seconds: float
    peak_bytes: int | None
    dimension: int
    dtype: str
    mode: str
    is_finite: bool
    environment: Mapping[str, str]
    sites: tuple[SiteCost, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    findings: tuple[Finding, ...] = ()
    operations: tuple[OperationCost, ...] = ()

    @property
    def backward(self) -> Estimate:
        """What the gradient adds to the value."""
        return difference(self.gradient, self.value)

    @property
    def dispatch(self) -> Estimate:
        """What a call from Python adds to the gradient."""
        return difference(self.call, self.gradient)

    @property
    def ratio(self) -> float:
        """The gradient's cost ÷ the value's."""
        return self.gradient.seconds / self.value.seconds

    @property
    def winner(self) -> Alternative | None:
        """The fastest alternative that agrees with the first row, if it is so beyond the noise."""
        return pick_winner(self.alternatives)[0]

    def to_json(self) -> str:
        """All of the above as strict JSON, in which an unknown error or spread is ``null``."""
        derived = {
            "backward": asdict(self.backward),
            "dispatch": asdict(self.dispatch),
            "ratio": self.ratio,
            "winner": self.winner and self.winner.name,
        }
        document: Options = {"format_version": FORMAT_VERSION, **asdict(self), **derived}
        # Format 1 has these fields only where they hold something.
        for part, name in [
            (document, "operations"),
            *((f, "reparam") for f in document["findings"]),
        ]:
            if not part[name]:
                del part[name]
        return strict_json(document)

    def __repr__(self) -> str:
        return encodable(benchmark_table.as_text(self))

    def _repr_html_(self) -> str:
        return benchmark_table.as_html(self)
