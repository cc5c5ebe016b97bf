"""`watch`."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from leapwatch._watch.block import Block
from leapwatch._watch.patches import opened

if TYPE_CHECKING:
    from leapwatch._timing.progress import Callback


@contextlib.contextmanager
def watch(
    *,
    tune: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    callbacks: "Callback | Iterable[Callback] | None" = (),
) -> Iterator[list[Any]]:
    """Time and record every NumPyro ``MCMC`` and every ``pm.sample`` in the block.

    NumPyro's runs go on leapwatch's driver, and PyMC's keep their sampler. The program's own
    results stay as they are, unless ``tune`` is set. A run that cannot be driven or tuned goes to
    its own library, with a line on stderr that says why. If it was to have a checkpoint, it raises
    ``RuntimeError`` instead.

    Args:
        tune: As for `MCMC`. ``pm.sample`` then runs leapwatch's sampler in place of its own.
        checkpoint: A folder that gets a checkpoint for each run. The same program started again
            loads the runs that had finished, and resumes the one that had not.
        callbacks: As for `MCMC`. Under PyMC's own samplers, these two options need ``tune``.

    Yields:
        A list that gains each run as it ends. It is a `MCMC`, unless PyMC's own sampler or nutpie
        made it. Either kind has the timing, and goes into `diagnose`, `to_arviz` and the plots.
    """
    from leapwatch._arguments import local_path
    from leapwatch._sampling.run import read_callbacks

    runs: list[Any] = []
    folder = None if checkpoint is None else local_path(checkpoint).absolute()
    block = Block(lambda run: runs.append(run.mcmc), read_callbacks(callbacks), folder, bool(tune))
    with opened(block):
        yield runs
