"""What the benchmarks share: interleaved pairs, and rows checked against their targets."""

import statistics
import time


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def paired_ratio(top, bottom, pairs=5):
    """The median of top() ÷ bottom(). Who goes first alternates, so drift hits both alike."""
    ratios = []
    for pair in range(pairs):
        if pair % 2:
            below, above = bottom(), top()
        else:
            above, below = top(), bottom()
        ratios.append(above / below)
    return statistics.median(ratios)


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
