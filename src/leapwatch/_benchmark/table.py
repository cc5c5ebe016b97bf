"""A benchmark as tables, for a terminal or a notebook."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from leapwatch._benchmark.verdicts import beats, pick_winner
from leapwatch._report.phrases import counted
from leapwatch._report.tables import Rows, Section, sections_as_html, sections_as_text
from leapwatch._report.text import duration, html_block, number
from leapwatch._timing.running import Estimate

if TYPE_CHECKING:
    from leapwatch._benchmark.result import Benchmark


def _passes(result: "Benchmark") -> Section:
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


def _sites(result: "Benchmark") -> Section:
    def label(sites: tuple[str, ...]) -> str:
        many = len(sites) > 2
        return f"{sites[0]} … {sites[-1]} ({len(sites)} sites)" if many else ", ".join(sites)

    rows = [(label(row.sites), str(row.gradient), f"{row.share:.0%}") for row in result.sites]
    yield [("site", "gradient", "share"), *rows]
    yield "Each term is timed alone. Work that several terms need counts in each of them."


def _operations(result: "Benchmark") -> Section:
    rows = [(", ".join(row.operations), row.line, f"{row.share:.0%}") for row in result.operations]
    yield [("operations", "line", "share"), *rows]


def _alternatives(result: "Benchmark") -> Section:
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


def _sections(result: "Benchmark") -> Iterator[Section]:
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


def as_text(result: "Benchmark") -> str:
    return sections_as_text(_sections(result))


def as_html(result: "Benchmark") -> str:
    return html_block(sections_as_html(_sections(result)))
