"""Progress through a few stages of work whose lengths are not known beforehand."""

import sys
from typing import Self

from tqdm import tqdm

from leapwatch._report.text import duration, printable
from leapwatch._timing import clock

# A log gets a line only when the work has been silent for this long.
_LOG_SECONDS = 5.0
_DETAIL_LENGTH = 40


class TaskBar:
    """On a terminal, one line that is cleared at the end. Elsewhere, an occasional plain line."""

    def __init__(self, title: str, stages: int, enabled: bool = True) -> None:
        self._title, self._stages, self._enabled = title, stages, enabled
        self._number, self._stage = 0, ""
        self._start = self._last_line = clock.now()
        self._bar: tqdm | None = None

    def __enter__(self) -> Self:
        if self._enabled and sys.stderr.isatty():
            layout = self._title + " |{bar:12}| {elapsed} {desc}"
            self._bar = tqdm(total=self._stages, bar_format=layout, leave=False, dynamic_ncols=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def stage(self, name: str) -> None:
        """Begin the next stage."""
        self._number, self._stage = self._number + 1, name
        self.say("")

    def say(self, detail: str) -> None:
        """Show what the current stage is doing."""
        detail = printable(detail)
        if len(detail) > _DETAIL_LENGTH:
            detail = detail[: _DETAIL_LENGTH - 1] + "…"
        text = f"{self._number}/{self._stages} {self._stage}" + (f": {detail}" if detail else "")
        if self._bar is not None:
            self._bar.n = self._number - 1
            self._bar.set_description_str(text)
        elif self._enabled and clock.now() - self._last_line >= _LOG_SECONDS:
            self._last_line = clock.now()
            elapsed = duration(self._last_line - self._start)
            print(f"{self._title} [{elapsed}] {text}", file=sys.stderr, flush=True)
