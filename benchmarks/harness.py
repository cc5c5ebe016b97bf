"""What the benchmarks share: interleaved pairs, rows checked against targets, and a terminal."""

import contextlib
import os
import pty
import statistics
import termios
import threading
import time
from pathlib import Path

DATABASE = Path(__file__).resolve().parents[2] / "shared" / "posteriordb"


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(top, bottom, pairs):
    """Yield (top(), bottom()) for each pair. Who goes first alternates, so drift hits both."""
    for pair in range(pairs):
        if pair % 2:
            below, above = bottom(), top()
        else:
            above, below = top(), bottom()
        yield above, below


def paired_ratio(top, bottom, pairs=5):
    """The median of top() ÷ bottom()."""
    return statistics.median(above / below for above, below in in_turn(top, bottom, pairs))


def markdown(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    markdown(*columns)
    print("|---" * len(columns) + "|")


class Table:
    """Prints Markdown rows as they are measured, and remembers whether any missed its target."""

    def __init__(self):
        self.missed = False
        print("| Figure | Measured | Target | |\n|---|---|---|---|", flush=True)

    def row(self, figure, value, low=None, high=None):
        met = (low is None or value >= low) and (high is None or value <= high)
        self.missed |= not met
        if low is None and high is None:
            target = verdict = ""
        else:
            target = f"≥ {low}" if high is None else f"≤ {high}" if low is None else f"{low}–{high}"
            target, verdict = (low if low == high else target), "met" if met else "**missed**"
        print(f"| {figure} | {value:.3g} | {target} | {verdict} |", flush=True)


@contextlib.contextmanager
def pseudo_terminal():
    """A stream that is a terminal, and a list of what appears on it and when."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 160))
    shown = []

    def watch():
        # Reading fails once the other end is closed.
        with contextlib.suppress(OSError):
            while data := os.read(master, 65536):
                shown.append((time.time(), data.decode(errors="replace")))
        os.close(master)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with open(slave, "w", encoding="utf-8") as stream:
        yield stream, shown
    watcher.join(timeout=1)


@contextlib.contextmanager
def unseen_terminal():
    """Make bars draw as on a terminal, at full cost, but out of sight."""
    # NumPyro hides its bar when this is set.
    os.environ.pop("CI", None)
    with pseudo_terminal() as (stream, _), contextlib.redirect_stderr(stream):
        yield
