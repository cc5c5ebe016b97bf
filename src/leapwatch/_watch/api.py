"""`watch`, and the patch that lasts as long as any block does."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from leapwatch._pickles import import_private

if TYPE_CHECKING:
    from leapwatch._sampling.mcmc import MCMC
    from leapwatch._timing.progress import Callback


class WatchedRun(NamedTuple):
    """A run that has ended. ``is_timing_shown`` says whether its bar gave its timing."""

    number: int
    mcmc: "MCMC"
    is_timing_shown: bool


@dataclass(eq=False)
class Block:
    """What one ``with`` block asks for.

    Attributes:
        on_run: Is given each run as it ends.
        saves: Whether ``on_run`` writes each run to a file, and so must miss none.
        losses: Gains a sentence for each run that did not get the file or checkpoint asked for.
        process: A child that is forked inherits the block, but is not watched by it.
    """

    on_run: Callable[[WatchedRun], None]
    callbacks: tuple["Callback", ...] = ()
    checkpoint: Path | None = None
    tune: bool = False
    saves: bool = False
    losses: list[str] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    process: int = field(default_factory=os.getpid)


_lock = threading.RLock()
_open: list[Block] = []
_own: ContextVar[tuple[Block, ...]] = ContextVar("blocks", default=())
_is_inside: ContextVar[bool] = ContextVar("inside", default=False)
_originals: dict[type, Any] = {}


@contextlib.contextmanager
def watch(
    *,
    tune: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    callbacks: "Callback | Iterable[Callback] | None" = (),
) -> Iterator[list["MCMC"]]:
    """Run every NumPyro ``MCMC`` in the block on leapwatch's driver, whoever makes it.

    The program's own results stay as they are, unless ``tune`` is set. A run that cannot be driven
    goes to NumPyro, with a line on stderr that says why. If it was to have a checkpoint, it raises
    ``RuntimeError`` instead.

    Args:
        tune: As for `MCMC`.
        checkpoint: A folder that gets a checkpoint for each run. The same program started again
            loads the runs that had finished, and resumes the one that had not.
        callbacks: As for `MCMC`.

    Yields:
        A list that gains a `MCMC` for each call of ``run`` or ``warmup``, as it ends.
    """
    import numpyro.infer

    from leapwatch._arguments import local_path
    from leapwatch._sampling.mcmc import MCMC
    from leapwatch._sampling.run import read_callbacks

    runs: list[MCMC] = []
    folder = None if checkpoint is None else local_path(checkpoint).absolute()
    block = Block(lambda run: runs.append(run.mcmc), read_callbacks(callbacks), folder, bool(tune))
    with opened(block):
        patch(numpyro.infer.MCMC, "run")
        patch(MCMC, "run", "warmup")
        yield runs


@contextlib.contextmanager
def opened(block: Block) -> Iterator[None]:
    """The last block to close undoes every patch."""
    with _lock:
        _open.append(block)
    _own.set((*_own.get(), block))
    try:
        yield
    finally:
        _own.set(tuple(other for other in _own.get() if other is not block))
        with _lock:
            _open.remove(block)
            while _originals and not _open:
                cls, methods = _originals.popitem()
                for name, method in methods.items():
                    setattr(cls, name, method)


def patch(cls: type, *names: str) -> None:
    with _lock:
        if _open and cls not in _originals:
            _originals[cls] = {name: getattr(cls, name) for name in names}
            for name, method in _originals[cls].items():
                setattr(cls, name, _watched(method))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(mcmc: Any, /, *args: object, **kwargs: object) -> Any:
        # No lock is taken: in a forked child, it may be held by a thread that is gone.
        here = [block for block in _open.copy() if block.process == os.getpid()]
        # A thread with no block of its own was most likely started within another's.
        blocks = [block for block in _own.get() if block in here] or here
        if not blocks or _is_inside.get():
            return method(mcmc, *args, **kwargs)
        watch_call = import_private("_watch.twin").watch_call
        with inside():
            return watch_call(blocks, mcmc, method, args, kwargs)

    return watched


@contextlib.contextmanager
def inside() -> Iterator[None]:
    """Runs in here are ours, or have been handed back to NumPyro."""
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)
