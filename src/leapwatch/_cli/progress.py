"""How far each chain of an unfinished run is."""

import itertools
import time
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from leapwatch._checkpoint.store import list_runs
from leapwatch._report.text import duration


def progress_lines(path: Path, attrs: Mapping[Hashable, Any]) -> list[str]:
    """Nothing for a finished run, or for a trace that was saved from an unfinished one."""
    if "stop_reason" in attrs and any(path.glob("run_*/header")):
        return _of_checkpoint(path)
    if "iterations_done" not in attrs:
        return []
    done = np.atleast_1d(attrs["iterations_done"]).tolist()
    total = (sum(done) + attrs["iterations_left"]) // len(done)
    return [f"The chains' files show {'; '.join(f'{n:,}' for n in done)} of {total:,} iterations."]


def _of_checkpoint(path: Path) -> list[str]:
    """Chains in a row that are equally far, as vectorized ones are, share a line."""
    stored = list_runs(path)[-1]
    plan, (iterations, saved_at) = stored.schedule, stored.last_save()
    # A network disk's clock may be ahead of ours.
    lines = [f"The checkpoint was last written {duration(max(time.time() - saved_at, 1))} ago."]
    for done, group in itertools.groupby(range(plan.chains), iterations.__getitem__):
        first, *rest = group
        phase = "in warmup" if done < plan.warmup else "sampling"
        phase = {0: "none saved yet", plan.total: "finished"}.get(done, phase)
        chains = f"Chains {first} to {rest[-1]}" if rest else f"Chain {first}"
        lines.append(f"{chains}: {done:,} of {plan.total:,} iterations, {phase}.")
    return lines
