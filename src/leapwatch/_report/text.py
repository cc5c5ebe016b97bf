"""Durations, and users' text made inert for a terminal, HTML or a plot."""

import html
import math
import sys

_SYMBOLS = {"≤": "<=", "µ": "u", "×": "x", "÷": "/", "−": "-", "±": "+/-", "…": "...", "→": "->"}
# The gauge's blocks become those of tqdm's ASCII gauge.
_ASCII = str.maketrans(_SYMBOLS | dict(zip("▏▎▍▌▋▊▉█", "1245689#", strict=True)))


def duration(seconds: float) -> str:
    """Write a duration to two or three figures: ``1.2 µs``, ``51 µs``, ``4.5 min``."""
    if not math.isfinite(seconds):
        return "?"
    if seconds == 0:
        return "0 s"
    units = ((1e-9, "ns", 999.5), (1e-6, "µs", 999.5), (1e-3, "ms", 999.5), (1, "s", 119.5))
    for size, unit, limit in (*units, (60, "min", 119.5)):
        if abs(seconds) / size < limit:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 3600)} h"


def number(value: float) -> str:
    """Write a number with one decimal below ten, and none above."""
    return f"{value:.1f}" if abs(value) < 9.95 else f"{value:.0f}"


def printable(text: object) -> str:
    """Spell out control characters, so that a site's name cannot move a terminal's cursor."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def html_text(text: object) -> str:
    # A notebook would typeset what stands between two bare dollar signs.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def html_block(body: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def plot_text(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return printable(text).replace("$", r"\$")


def encodable(text: str, stream: object = None) -> str:
    """The text as a stream can take it, by default standard output.

    Outside Unicode our symbols become ASCII, and whatever else does not fit is escaped.
    """
    encoding = getattr(stream or sys.stdout, "encoding", None)
    if not isinstance(encoding, str) or encoding.lower().startswith("utf"):
        return text
    return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
