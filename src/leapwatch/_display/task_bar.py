"""Progress through a few stages of work whose lengths are not known beforehand."""

import contextlib
import threading
from typing import Any, Self

from tqdm import tqdm

from leapwatch._display.stream import Stream, is_silenced
from leapwatch._report.text import duration, printable
from leapwatch._timing import clock
from leapwatch._types import Options

# A log gets a line only when the work has been silent for this long.
_LOG_SECONDS = 5.0
_DETAIL_LENGTH = 40


class TaskBar:
    """On a terminal, one line that is cleared at the end. Elsewhere, an occasional plain line."""

    def __init__(self, title: str, stages: int, enabled: bool = True, delay: float = 0.0) -> None:
        """With a ``delay``, nothing shows until then, and then the stage at hand does."""
        self._title, self._stages, self._enabled = title, stages, enabled and not is_silenced()
        self._stream: Any = Stream()
        self._number, self._stage = 0, ""
        self._start = self._last_line = clock.now()
        self._bar: tqdm | None = None
        self._timer = threading.Timer(delay, self._show_late) if delay else None

    def __enter__(self) -> Self:
        if self._timer:
            self._timer.start()
        else:
            self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._bar is not None:
            self._bar.close()

    def _open(self) -> None:
        if self._enabled and self._stream.isatty():
            layout = self._title + " |{bar:12}| {elapsed} {desc}"
            look: Options = {"bar_format": layout, "ncols": self._stream.columns() - 1}
            with contextlib.suppress(Exception):
                self._bar = tqdm(
                    total=self._stages, file=self._stream, leave=False, ascii=False, **look
                )

    def _show_late(self) -> None:
        self._open()
        self._last_line = -float("inf")
        self.say("")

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
            self._stream.write(f"{self._title} [{elapsed}] {text}\n")
