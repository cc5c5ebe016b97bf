"""Every use of Python's private names: the steps by which it runs a module, and by which it exits.

The command reports between two of those steps: when the program's threads have ended, but thread
pools, which the driver and zarr need, still take jobs.
"""

import atexit
import concurrent.futures.thread as pools
import runpy
import sys
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.02

run_module_as_main: Callable[[str, bool], object] = vars(runpy)["_run_module_as_main"]
# Python calls these, last first, before it waits for threads. Each ends one library's workers.
_exit_hooks: list[Callable[[], object]] = vars(threading)["_threading_atexits"]


def wait_for_threads() -> None:
    """End the main thread, and wait for the others and for the jobs in pools, as Python does."""
    for hook in _exit_hooks[::-1]:
        if not _ends_thread_pools(hook):
            _exit_hooks.remove(hook)
            hook()
    _mark_main_thread_ended()
    # A worker that has just been handed a job looks idle until it wakes, so one look is too few.
    idle_looks = 0
    while idle_looks < 3:
        time.sleep(_POLL_SECONDS)
        is_busy = any(map(_is_busy, threading.enumerate()))
        idle_looks = 0 if is_busy else idle_looks + 1


def end_pools() -> None:
    """Python skips this step of its exit once the main thread has ended."""
    while _exit_hooks:
        _exit_hooks.pop()()


def run_exit_functions() -> None:
    atexit._run_exitfuncs()


def is_exiting() -> bool:
    """Whether thread pools have stopped taking jobs."""
    return pools._shutdown


def _ends_thread_pools(hook: object) -> bool:
    # It is wrapped in a partial before Python 3.12, and in a closure since.
    cells = getattr(hook, "__closure__", ())
    wrapped = [getattr(hook, "func", None), *(cell.cell_contents for cell in cells)]
    return any(function is pools._python_exit for function in wrapped)


def _mark_main_thread_ended() -> None:
    """Other threads may be waiting for that."""
    main = threading.main_thread()
    if sys.version_info >= (3, 14):
        vars(main)["_os_thread_handle"]._set_done()
    elif sys.version_info >= (3, 13):
        vars(main)["_handle"]._set_done()
    else:
        vars(main)["_tstate_lock"].release()
        main._stop()  # type: ignore[attr-defined]


def _is_busy(thread: threading.Thread) -> bool:
    if thread.daemon or thread is threading.main_thread():
        return False
    jobs = pools._threads_queues.get(thread)
    if jobs is None or not jobs.empty():
        return True
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and frame.f_code is not pools._worker.__code__
