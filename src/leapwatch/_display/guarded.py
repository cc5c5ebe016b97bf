"""The bar as a run opens it."""

import warnings
from collections.abc import Callable

from leapwatch._display.bar import Bar
from leapwatch._display.screens import Delayed, open_screen
from leapwatch._timing.progress import Progress


class GuardedBar:
    """A bar whose failure is reported once, and does not cost the user the run."""

    def __init__(self, chains: int, total: int, in_order: bool, delay: float) -> None:
        self._bar = Bar(Delayed(open_screen(), delay), chains, total, in_order)  # type: ignore[arg-type]
        self._failed = False

    def __call__(self, progress: Progress) -> None:
        self.__getattr__("__call__")(progress)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*args: object) -> None:
            try:
                if not self._failed or name == "close":
                    getattr(self._bar, name)(*args)
            except Exception as error:
                self._failed = True
                message = f"The progress bar failed with {error!r}. The run goes on without it."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

        return call
