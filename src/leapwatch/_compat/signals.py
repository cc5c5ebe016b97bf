"""Tells an exception of the program's own, such as its timeout, from a failure of our work."""

import signal
import traceback


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler raises in whatever code is running, and the program expects to catch that."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
