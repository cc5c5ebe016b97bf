"""Sentences and tables, laid out for a terminal or as HTML."""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator

from leapwatch._report.text import html_text, printable

WIDTH = 100

# A table's first row is its header. Each section is a run of sentences and tables.
Rows = list[tuple[str, ...]]
Section = Iterable[str | Rows]


def sections_as_text(sections: Iterable[Section]) -> str:
    return "\n\n".join(
        "\n".join(line for part in section for line in _lines(part)) for section in sections
    )


def sections_as_html(sections: Iterable[Section]) -> str:
    return "<br>".join("".join(map(_markup, section)) for section in sections)


def element(tag: str, text: object) -> str:
    return f"<{tag}>{html_text(text)}</{tag}>"


def _lines(part: str | Rows) -> Iterator[str]:
    if isinstance(part, str):
        yield from textwrap.wrap(printable(part), WIDTH, subsequent_indent="   ")
        return
    table = [[printable(cell) for cell in row] for row in part]
    widths = [max(map(_columns, column)) for column in zip(*table, strict=True)]
    for row in table:
        pads = [" " * (width - _columns(cell)) for cell, width in zip(row, widths, strict=True)]
        figures = (pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True))
        yield "   ".join([row[0] + pads[0], *figures]).rstrip()


def _columns(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def _markup(part: str | Rows) -> str:
    if isinstance(part, str):
        return element("div", part)
    header = "".join(element("th", cell) for cell in part[0])
    rows = ("".join(element("td", cell) for cell in row) for row in part[1:])
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
