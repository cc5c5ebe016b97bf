"""What a folder holds: CmdStan's files, or stored runs. None that may be a chain is overlooked."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from leapwatch._checkpoint.store import is_checkpoint
from leapwatch._report.phrases import listed
from leapwatch._trace.stan_csv import mentions_stan_columns, starts_as_stan_csv

# What a chain's file becomes when it is packed, or saved again by another program.
_TABLES = {
    ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".feather", ".rds",
    ".gz", ".bz2", ".xz", ".zst", ".zip",
}  # fmt: skip
# These are more often logs, so they count only if they look like a chain.
_TEXTS = {".txt", ".dat", ".out"}


class Contents(NamedTuple):
    """``chains`` are to be read as CmdStan's, and ``others`` are to be named as not read."""

    chains: list[Path]
    others: list[Path]


def cmdstan_contents(folder: Path) -> Contents:
    """A file that looks at all like a chain is among the chains, where it is read or refused."""
    entries = sorted(folder.iterdir())
    chains = [path for path in entries if _may_be_chain(path)]
    tables = [path for path in entries if _is_table(path) and path not in chains]
    # Whatever it holds, output_2.xlsx beside output_1.csv is most likely the second chain.
    stems = set(map(_stem, chains))
    patterns = set(map(_pattern, chains))
    chains += [path for path in tables if _pattern(path) in patterns and _stem(path) not in stems]
    others = [path for path in entries if path not in chains and _may_hold_draws(path)]
    return Contents(chains, others)


def stored_runs(path: Path) -> list[Path]:
    """The traces and checkpoints in a folder that is neither one itself, nor holds chains."""
    if not path.is_dir() or is_stored_run(path):
        return []
    runs = [entry for entry in sorted(path.iterdir()) if is_stored_run(entry)]
    return runs if runs and not cmdstan_contents(path).chains else []


def only_run(path: Path) -> Path:
    """The path itself, or the one run in a folder such as ``leapwatch run`` writes."""
    runs = stored_runs(path)
    if len(runs) > 1:
        names = listed([run.name for run in runs])
        raise ValueError(f"{path} holds {len(runs)} runs: {names}. Pass one, such as {runs[-1]}.")
    return runs[0] if runs else path


def is_stored_run(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() == ".nc" and not path.name.startswith(".")
    return (path / "zarr.json").exists() or is_zarr_trace(path) or is_checkpoint(path)


def is_zarr_trace(folder: Path) -> bool:
    marks = ("posterior/zarr.json", "posterior/.zgroup", "sample_stats/.zgroup", ".zgroup")
    return any((folder / mark).exists() for mark in marks)


def _is_table(path: Path) -> bool:
    return not path.is_dir() and not _TABLES.isdisjoint(map(str.lower, path.suffixes))


def _may_be_chain(path: Path) -> bool:
    if _is_table(path):
        return mentions_stan_columns(path)
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    # A script may mention the columns too.
    if path.suffix.lower() in _TEXTS and path.stat().st_size:
        return mentions_stan_columns(path)
    return starts_as_stan_csv(path)


def _may_hold_draws(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    return _is_table(path) or is_stored_run(path) or (path.is_dir() and any(path.glob("*.csv*")))


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def _pattern(path: Path) -> str:
    return re.sub(r"\d+", "#", _stem(path))
