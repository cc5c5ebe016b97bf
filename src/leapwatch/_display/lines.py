"""The wording of the bar's lines and sentences."""

from dataclasses import dataclass

from tqdm import tqdm

from leapwatch._report.text import duration, number, printable
from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import Timing, time_spent

_MAX_GAUGE = 20
_MIN_GAUGE = 3


@dataclass(frozen=True)
class Row:
    """What one line says. ``alarm`` goes before the timing, and ``notes`` after it."""

    label: str
    done: int
    total: int
    elapsed: float
    remaining: float | None
    timing: Timing
    notes: tuple[str, ...] = ()
    alarm: str = ""

    def room(self, width: int) -> int:
        """The columns that are left for a gauge."""
        return width - len(self.fit(None)) - len("||")

    def fit(self, width: int | None, gauge_width: int = _MAX_GAUGE) -> str:
        """The fullest form of the line that fits. Without a width it has no gauge."""
        remaining = "?" if self.remaining is None else tqdm.format_interval(self.remaining)
        percent = f"{self.label} {100 * self.done // max(self.total, 1):3d}%"
        count = f"{self.done}/{self.total}"
        clock = f"[{tqdm.format_interval(self.elapsed)}<{remaining}]"
        cost = " ".join(filter(None, (self.alarm, rate(self.timing))))
        tail = ", ".join(filter(None, (cost, *self.notes)))
        if width is None:
            return f"{percent} {count} {clock} {tail}".rstrip()
        room = min(self.room(width), gauge_width)
        if room >= _MIN_GAUGE:
            gauge = tqdm.format_meter(self.done, self.total or 1, 0, room, bar_format="{bar}")
            return f"{percent}|{gauge}| {count} {clock} {tail}".rstrip()
        shorter = (
            f"{percent} {count} {clock} {tail}",
            f"{percent} {clock} {tail}",
            f"{percent} {tail}",
            f"{percent} {cost}",
        )
        return next((line for line in shorter if len(line) <= width), cost[:width])


def aligned(rows: list[Row], width: int | None) -> list[str]:
    """The rows' lines, with gauges of one width."""
    rooms = [row.room(width) for row in rows] if width else []
    shared = min([_MAX_GAUGE, *(room for room in rooms if room >= _MIN_GAUGE)])
    return [row.fit(width, shared) for row in rows]


def rate(timing: Timing) -> str:
    """For example ``51 µs/grad × 31 = 1.6 ms/it``, or as much of that as was measured."""
    each = timing.gradient or timing.value
    first = f"{each}/{'grad' if timing.gradient else 'eval'}" if each else ""
    if timing.iteration is None:
        return first
    if each is None:
        return f"{timing.iteration}/it"
    count = timing.iteration.seconds / each.seconds if each.seconds else 0.0
    return f"{first} × {number(count).removesuffix('.0')} = {duration(timing.iteration.seconds)}/it"


def headline(timing: Timing) -> tuple[str, Estimate] | None:
    """The finest thing that was timed, and its cost."""
    found = {
        "A gradient": timing.gradient,
        "A density evaluation": timing.value,
        "An iteration": timing.iteration,
    }
    return next(((what, cost) for what, cost in found.items() if cost), None)


def settled_sentence(timing: Timing) -> str | None:
    found = headline(timing)
    if found is None or not found[1].settled:
        return None
    return f"{found[0]} takes {found[1]}, the sampler's own work included."


def closing_sentence(timing: Timing, stop_reason: str | None) -> str:
    found = headline(timing)
    cost = f"{found[0]} took {found[1]}; the" if found else "The"
    stopped = f"Stopped early ({printable(stop_reason)}). " if stop_reason else ""
    return f"{stopped}{cost} run took {time_spent(timing)}."
