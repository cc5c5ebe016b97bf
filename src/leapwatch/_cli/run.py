"""``leapwatch run``: runs a program as Python would, with every fit in it watched."""

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from leapwatch._cli.program import execute
from leapwatch._cli.runs import Runs
from leapwatch._compat import python
from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._display.stream import say
from leapwatch._watch.block import Block
from leapwatch._watch.patches import inside, opened

_FAILED = 2
_FATAL_SIGNALS = ("SIGTERM", "SIGHUP", "SIGALRM")


def run_program(options: argparse.Namespace) -> int:
    """Gives the exit status. The process belongs to the program, and must exit afterwards."""
    words = options.program[options.program[:1] == ["--"] :]
    save, checkpoint, page = (
        name and Path(name).expanduser().absolute()
        for name in (options.save, options.checkpoint, options.html)
    )
    if problem := _problem(words, options.is_module, page, save, checkpoint):
        say(f"leapwatch: {problem}")
        return _FAILED
    runs, process, stderr = Runs(save), os.getpid(), sys.stderr
    block = Block(runs.add, (), checkpoint, options.tune, saves=bool(save))
    with opened(block):
        status = execute(words, options.is_module)
        # A child that the program forked comes this way too.
        is_child = os.getpid() != process
        if not is_child:
            _finish(runs, page, stderr)
    if status is None:
        # For this exception Python ends by SIGINT, which stops a shell's loop. It has been shown.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    losses = [*block.losses, *runs.losses]
    if losses and not is_child:
        with contextlib.redirect_stderr(stderr):
            say(f"leapwatch: not all that was asked for was written. First, {losses[0]}")
        return status or _FAILED
    return status


def _finish(runs: Runs, page: Path | None, stderr: TextIO) -> None:
    """Take Python's steps to exit, with the report after the last run that a thread can make."""
    try:
        python.wait_for_threads()
        # The program may have closed or replaced either stream.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with inside(), contextlib.redirect_stderr(stderr), _signals_interrupt():
            runs.report(page)
    # By Ctrl-C, or by what a signal handler of the program's raises.
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) and not is_from_signal_handler(error):
            raise
        say("leapwatch: the report was interrupted.")
        if page:
            runs.losses.append(f"writing {page} was interrupted.")
    with contextlib.suppress(KeyboardInterrupt):
        python.end_pools()
    python.run_exit_functions()


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Under Python the program would be done by now, so a signal must not cost it its output."""
    fatal = [number for number in signal.Signals if number.name in _FATAL_SIGNALS]
    unhandled = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def _problem(
    words: list[str], is_module: bool, page: Path | None, save: Path | None, checkpoint: Path | None
) -> str | None:
    """What would otherwise fail only after a long run."""
    if not words:
        return "name a program to run, as in: leapwatch run script.py"
    if not is_module and not os.path.exists(words[0]):
        return f"there is no file {words[0]}."
    if page and (page.suffix.lower() not in (".html", ".htm") or not page.parent.is_dir()):
        return f"--html needs a name that ends in .html, in a folder that exists, not {page}."
    if page and not importlib.util.find_spec("matplotlib"):
        return "--html needs matplotlib. Run: pip install matplotlib"
    for folder in filter(None, [save, checkpoint, page and page.parent]):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A checkpoint of finished runs needs only reading, so each run tests its own.
            if folder is not checkpoint:
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return f"cannot write to the folder {folder}: {error.strerror}."
    return None
