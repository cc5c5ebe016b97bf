"""Numbers and lists as findings write them."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from leapwatch._types import Index

_MOST_LISTED = 4
_STATEMENT_BREAK = r"; (?=from |import |jax\.|\w+(?:, \w+)* = |draws\[|\w+\.Deterministic\()"


def rounded(value: float) -> str:
    """Two or three figures, without an exponent where that reads well."""
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "infinite"
    return f"{value:,.0f}" if 9.95 <= abs(value) < 1e6 else f"{value:.2g}"


def percent(share: float) -> str:
    return f"{rounded(100 * share)}%"


def rhat_text(rhat: float) -> str:
    return f"{rhat:.2f}" if rhat < 10 else rounded(rhat)


def listed(items: Sequence[object]) -> str:
    """``a, b and c``, cut short if there are many."""
    words = list(map(str, items))
    if len(words) > _MOST_LISTED:
        words = [*words[: _MOST_LISTED - 1], f"{len(words) - _MOST_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(sites: Sequence[str]) -> str:
    return listed([f'"{site}"' for site in sites])


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def which_chains(chains: Sequence[int]) -> str:
    return f"chains {listed(chains)}" if len(chains) > 1 else f"chain {listed(chains)}"


def sentences(*parts: str | None) -> str:
    """Those that are not empty, one after another."""
    return " ".join(filter(None, parts))


def subscript(index: Index | None) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def figure(value: ArrayLike) -> str:
    return f"{float(np.asarray(value)):.4g}".replace("nan", "NaN")


def figures(values: ArrayLike) -> str:
    """A number, or a short view of a vector or matrix, on one line."""
    values = np.asarray(values)
    if values.ndim == 0:
        return figure(values)
    return " ".join(np.array2string(values, threshold=6, edgeitems=2, precision=4).split())


def code(*statements: str) -> str:
    """Python to end a sentence with. It starts with an import, or has a PyMC ``Deterministic``."""
    return f"`{'; '.join(statements)}`"


def split_code(text: str) -> tuple[str, list[str]]:
    """Undo `code`: the words before it, and its statements."""
    found = re.search(r" `((?:from|import) .*|[^`]*\.Deterministic\([^`]*)`$", text)
    if not found:
        return text, []
    return text[: found.start()], re.split(_STATEMENT_BREAK, found[1])
