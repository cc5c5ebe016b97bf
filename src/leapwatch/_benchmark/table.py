"""A benchmark as tables, for a terminal or a notebook."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from leapwatch._benchmark.verdicts import beats, pick_winner
from leapwatch._report.phrases import counted
from leapwatch._report.text import duration, html_block, html_text, number, printable
from leapwatch._timing.running import Estimate

if TYPE_CHECKING:
    from leapwatch._benchmark.result import Benchmark

_WIDTH = 100

# A table's first row is its header. Each section is a run of sentences and tables.
Rows = list[tuple[str, ...]]
Section = Iterator[str | Rows]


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


def _columns(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def as_text(result: "Benchmark") -> str:
    def lines(part: str | Rows) -> Iterator[str]:
        if isinstance(part, str):
            yield from textwrap.wrap(printable(part), _WIDTH, subsequent_indent="   ")
            return
        table = [[printable(cell) for cell in row] for row in part]
        widths = [max(map(_columns, column)) for column in zip(*table, strict=True)]
        for row in table:
            pads = [" " * (width - _columns(cell)) for cell, width in zip(row, widths, strict=True)]
            figures = (pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True))
            yield "   ".join([row[0] + pads[0], *figures])

    return "\n\n".join(
        "\n".join(line for part in section for line in lines(part)) for section in _sections(result)
    )


def as_html(result: "Benchmark") -> str:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{html_text(text)}</{tag}>"

    def render(part: str | Rows) -> str:
        if isinstance(part, str):
            return element("div", part)
        header = "".join(element("th", cell) for cell in part[0])
        rows = ("".join(element("td", cell) for cell in row) for row in part[1:])
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"

    body = "<br>".join("".join(map(render, section)) for section in _sections(result))
    return html_block(body)
