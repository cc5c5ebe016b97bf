"""The live line of a wrapped function, in a loop whose start and end we cannot see."""

import atexit
import sys
import threading
from typing import Any

from tqdm import tqdm

from leapwatch._display import lines
from leapwatch._display.screens import Screen, Terminal, open_screen
from leapwatch._pickles import stored
from leapwatch._report.text import printable
from leapwatch._timing import clock
from leapwatch._timing.timing import Timing, rate

_REDRAW_SECONDS = 0.1
# Nothing tells us that the loop is over, so a silence this long ends the line.
_IDLE_SECONDS = 1.0
_UP, _ERASE = "\x1b[A", "\x1b[K"
_PHASES = ("warmup", "sample")
_HINT = " (lw.MCMC times it exactly)"


@stored
class WrapperLine:
    """Shows a `Timing` each time that it is called."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._screen: Screen | None = None
        self._stream = sys.stderr
        self._above: float | None = None
        self._was_closed = False
        self._drawn = -float("inf")
        self._timer: threading.Timer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WrapperLine, (self._name,)

    def __call__(self, timing: Timing) -> None:
        found = lines.headline(timing)
        # A first, cold figure says nothing, and is all that a single call would ever show.
        if found is None or found[1].count < 2:
            return
        with self._lock:
            if clock.now() - self._drawn < _REDRAW_SECONDS:
                return
            self._drawn = clock.now()
            cost = found[1]
            hint = _HINT if cost.is_upper_bound else ""
            self._draw(f"{printable(self._name)}: {rate(timing)}, {cost.count} timed{hint}")
            if isinstance(self._screen, Terminal):
                self._close_after(_IDLE_SECONDS + 2 * cost.seconds)

    def close(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            atexit.unregister(self.close)
            if self._screen:
                self._screen.close()
            self._screen = self._timer = None
            self._was_closed = True

    def _draw(self, text: str) -> None:
        if self._stream is not sys.stderr:
            self.close()
            self._stream = sys.stderr
        self._screen = self._screen or open_screen()
        if not isinstance(self._screen, Terminal):
            self._screen.draw([text], "running")
            return
        text = text[: self._screen.width()]
        others = [bar for bar in tqdm._instances if not self._screen.owns(bar)]  # type: ignore[attr-defined]
        if not others:
            self._screen.draw([text], "running")
            return
        # Below another bar our line would be left under the cursor when that bar closes, so it
        # goes above: written once as ordinary text, and from then on rewritten in place.
        self._screen.close()
        newest, title = max((getattr(b, "start_t", 0.0), getattr(b, "desc", "")) for b in others)
        # After a silence, that row may hold the user's own output. Under NumPyro's bar it cannot:
        # the run is still on, and the silence was a compilation.
        is_ours = newest == self._above and (title.startswith(_PHASES) or not self._was_closed)
        self._screen.say(f"{_UP}{text}{_ERASE}" if is_ours else text)
        self._above, self._was_closed = newest, False

    def _close_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        else:
            atexit.register(self.close)
        self._timer = threading.Timer(seconds, self.close)
        self._timer.daemon = True
        self._timer.start()
