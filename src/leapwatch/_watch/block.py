"""What a watch asks for, and what it is told of each run."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from leapwatch._display.stream import say

if TYPE_CHECKING:
    from leapwatch._sampling.mcmc import MCMC
    from leapwatch._timing.progress import Callback
    from leapwatch._trace.pymc_fit import PymcFit

# Later runs show their bar only if they take a while.
_MOST_SHOWN, _QUIET_SECONDS = 10, 3.0


class WatchedRun(NamedTuple):
    """A run that has ended. ``is_timing_shown`` says whether its bar gave its timing."""

    number: int
    mcmc: "MCMC | PymcFit"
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


def next_number(blocks: Sequence[Block]) -> int:
    return max(next(block.numbers) for block in blocks)


def bar_delay(number: int) -> float:
    return _QUIET_SECONDS if number > _MOST_SHOWN else 0.0


def notice(sentence: str) -> None:
    say(f"leapwatch: {sentence}")


def note_loss(blocks: Sequence[Block], loss: str) -> None:
    """The program may catch an exception, and ignore a warning."""
    notice(loss)
    for block in blocks:
        block.losses.append(loss)
