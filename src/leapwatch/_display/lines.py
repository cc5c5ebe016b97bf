"""The wording of the bar's lines and sentences."""

from dataclasses import dataclass

from tqdm import tqdm

from leapwatch._report.phrases import rounded, split_code
from leapwatch._report.report import Finding
from leapwatch._report.text import duration, printable
from leapwatch._timing.progress import ESS_PER_CHAIN, EffectiveDraws
from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import Timing, drift_sentence, rate, time_spent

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


def likely_cause(finding: Finding, remaining: float | None) -> str:
    prose, statements = split_code(printable(finding.message))
    # The code belongs to the last sentence, and `diagnose` gives it once it has seen the model.
    prose = prose.rpartition(". ")[0] + "." if statements else prose
    return prose + (
        f" At this rate the run needs about {duration(remaining)} more." if remaining else ""
    )


def ess_note(ess: EffectiveDraws) -> str:
    mark = "≤ " if ess.is_upper_bound else "~"
    return f"least ESS {mark}{rounded(ess.ess)}, {mark}{rounded(ess.per_second)} effective draws/s"


def too_few_draws(ess: EffectiveDraws, chains: int) -> str | None:
    final, needed = ess.ess / ess.done, ESS_PER_CHAIN * chains
    # An early figure is rough, so the run has to be well on its way, and well short.
    if ess.done < 0.2 or final >= needed / 2:
        return None
    return (
        f"Warning: at this rate the run will end with an ESS of about {rounded(final)}, and "
        f"{needed:,} are needed. lw.diagnose(mcmc) may say why, even if you stop it now."
    )


def closing_sentence(timing: Timing, stop_reason: str | None) -> str:
    found = headline(timing)
    cost = f"{found[0]} took {found[1]}" if found else ""
    phases = [headline(part) for part in (timing.warmup, timing.sampling) if part]
    if len(costs := [each[1] for each in phases if each]) == 2:
        cost += f" ({costs[0]} in warmup, {costs[1]} in sampling)"
    sentences = [
        stop_reason and f"Stopped early ({printable(stop_reason)}).",
        f"{f'{cost}; the' if cost else 'The'} run took {time_spent(timing)}.",
        drift_sentence(timing),
    ]
    return " ".join(filter(None, sentences))
