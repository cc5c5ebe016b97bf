"""What `benchmark` returns, and how it prints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from leapwatch._benchmark.alternatives import Alternative
from leapwatch._benchmark.operations import OperationCost
from leapwatch._benchmark.rounds import difference
from leapwatch._benchmark.sites import SiteCost
from leapwatch._benchmark.verdicts import beats, pick_winner
from leapwatch._pickles import stored
from leapwatch._report.phrases import counted
from leapwatch._report.report import Finding
from leapwatch._report.strict_json import strict_json
from leapwatch._report.tables import Rows, Section, sections_as_html, sections_as_text
from leapwatch._report.text import duration, encodable, html_block, number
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
        findings: Those about slow code, such as ``slow-backward`` and ``repeated-rows``.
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
        return encodable(sections_as_text(_sections(self)))

    def _repr_html_(self) -> str:
        return html_block(sections_as_html(_sections(self)))


def _passes(result: Benchmark) -> Section:
    where, spread = result.environment, result.spread
    yield (
        f"{counted(result.dimension, 'parameter')}, {result.dtype}, "
        f"{result.mode} mode, {where['device']}, JAX {where['jax']}, NumPyro {where['numpyro']}"
    )

    def row(name: str, cost: Estimate, deviation: float) -> tuple[str, ...]:
        ratio = number(cost.seconds / result.value.seconds)
        return name, str(cost), f"± {duration(deviation)}", f"{ratio}×"

    added = "backward pass" if result.mode == "reverse" else "forward passes"
    yield [
        ("", "mean", "spread", "÷ value"),
        row("value", result.value, spread["value"]),
        row(added, result.backward, math.hypot(spread["value"], spread["gradient"])),
        row("gradient (both)", result.gradient, spread["gradient"]),
    ]
    memory = "unknown" if result.peak_bytes is None else _size(result.peak_bytes)
    yield (
        f"Tracing {duration(result.trace_seconds)}, compiling {duration(result.compile_seconds)}, "
        f"peak memory {memory} besides the data."
    )
    yield f"Python's dispatch adds {result.dispatch}: timeit would report {result.call}."
    if beats(result.gradient, result.value):
        yield "The value alone compiled to slower code than the gradient, which is what NUTS runs."
    if not result.is_finite:
        yield "The value or gradient is not finite at this point, so its cost may be untypical."


def _sites(result: Benchmark) -> Section:
    def label(sites: tuple[str, ...]) -> str:
        many = len(sites) > 2
        return f"{sites[0]} … {sites[-1]} ({len(sites)} sites)" if many else ", ".join(sites)

    rows = [(label(row.sites), str(row.gradient), f"{row.share:.0%}") for row in result.sites]
    yield [("site", "gradient", "share"), *rows]
    yield "Each term is timed alone. Work that several terms need counts in each of them."


def _operations(result: Benchmark) -> Section:
    rows = [(", ".join(row.operations), row.line, f"{row.share:.0%}") for row in result.operations]
    yield [("operations", "line", "share"), *rows]


def _alternatives(result: Benchmark) -> Section:
    first = result.alternatives[0].gradient
    table: Rows = [("alternative", "gradient", "÷ first", "compiling", "status")]
    for row in result.alternatives:
        cost = ratio = "-"
        if row.gradient and first:
            times = row.gradient.seconds / first.seconds
            cost, ratio = str(row.gradient), f"{times:.2f}×" if times < 10 else f"{times:,.0f}×"
        compiling = "-" if row.compile_seconds is None else duration(row.compile_seconds)
        table.append((row.name, cost, ratio, compiling, row.status))
    yield table
    yield from (f"{row.name}: {row.note}" for row in result.alternatives if row.note)
    yield pick_winner(result.alternatives)[1]


def _sections(result: Benchmark) -> Iterator[Section]:
    yield _passes(result)
    if result.sites:
        yield _sites(result)
    if result.operations:
        yield _operations(result)
    if result.alternatives:
        yield _alternatives(result)
    if result.findings:
        yield (str(finding) for finding in result.findings)


def _size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{number(count / size)} {unit}"
    return f"{count} B"
