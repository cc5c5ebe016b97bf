"""What `compare` returns."""

from collections.abc import Callable, Hashable

import pandas as pd

from leapwatch._pickles import stored
from leapwatch._report.phrases import rounded
from leapwatch._report.tables import Section, sections_as_html, sections_as_text
from leapwatch._report.text import duration, encodable, html_block

_HEADINGS: dict[Hashable, tuple[str, Callable[[float], str]]] = {
    "startup_seconds": ("start-up", duration),
    "warmup_seconds": ("warmup", duration),
    "seconds_per_gradient": ("time/grad", duration),
    "gradients_per_ess": ("grads/ESS", rounded),
    "seconds_per_ess": ("time/ESS", duration),
    "ess": ("ESS", rounded),
    "divergences": ("divergences", "{:,.0f}".format),
    "trustworthy": ("trustworthy", lambda trusted: "yes" if trusted else "NO"),
}
_MAY_BE_BOUNDS = ("seconds_per_gradient", "seconds_per_ess")
_IN_THE_SUMMARY = ("is_upper_bound", "speedup", "speedup_low", "speedup_high", "agrees")


@stored
class Comparison(pd.DataFrame):
    """A ``DataFrame`` with a row for each run, which prints with its conclusions.

    Whatever is derived from it, such as a selection or a copy, is a plain ``DataFrame``.

    Attributes:
        summary: The sentences beneath the table. Their wording may change.
    """

    _metadata = ["summary"]  # noqa: RUF012
    summary: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return encodable(sections_as_text(_sections(self)))

    def _repr_html_(self) -> str:
        return html_block(sections_as_html(_sections(self)))


def _sections(table: Comparison) -> list[Section]:
    shown = [column for column in table.columns if column not in _IN_THE_SUMMARY]
    header = ("", *(_HEADINGS[c][0] if c in _HEADINGS else str(c) for c in shown))
    rows = [(str(name), *(_cell(row, c) for c in shown)) for name, row in table.iterrows()]
    return [[[header, *rows]], table.summary]


def _cell(row: pd.Series, column: Hashable) -> str:
    if column not in _HEADINGS:
        return str(row[column])
    if pd.isna(row[column]):
        return "?"
    is_bound = column in _MAY_BE_BOUNDS and bool(row.get("is_upper_bound"))
    figure = _HEADINGS[column][1](row[column])
    return encodable(f"≤ {figure}" if is_bound else figure)
