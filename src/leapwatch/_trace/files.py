"""Reads a run from disk. Only a saved trace needs ArviZ, which takes seconds to import."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leapwatch._arguments import local_path
from leapwatch._checkpoint.store import is_checkpoint, open_record
from leapwatch._record.record import Record
from leapwatch._report.phrases import listed
from leapwatch._trace.cmdstan import read_cmdstan
from leapwatch._trace.folders import cmdstan_contents, is_stored_run, is_zarr_trace, only_run
from leapwatch._trace.stan_csv import starts_as_stan_csv
from leapwatch._types import Options

if TYPE_CHECKING:
    from leapwatch._compat.arviz import Trace


def read_files(source: object) -> "Record | Trace":
    """From a path, a list of paths, or a CmdStanPy fit."""
    paths = _paths(source)
    if len(paths) == 1 and not _holds_chains(paths[0]):
        return _read_stored(only_run(paths[0]))
    files, others = [], []
    for path in paths:
        if not _holds_chains(path):
            raise ValueError(
                f"{path} is not CmdStan's output. Only its files can make up one run together: "
                "pass any other by itself."
            )
        chains, beside = cmdstan_contents(path) if path.is_dir() else ([path], [])
        files += chains
        others += [other.name for other in beside]
    record = read_cmdstan(files)
    if others:
        record.note_skipped(f"{listed(others)} (in the folder, but not in CmdStan's format)")
    return record


def _paths(source: object) -> list[Path]:
    # A CmdStanPy fit knows its files; before 2.0, through its runset, with "" for one it lacks.
    fit = getattr(source, "runset", source)
    if outputs := getattr(fit, "csv_files", None):
        source = [*outputs, *filter(None, getattr(fit, "diagnostic_files", None) or ())]
    given: Sequence[object] = source if isinstance(source, list | tuple) else [source]
    paths = []
    for each in given:
        if not isinstance(each, str | os.PathLike):
            kind = type(each).__name__ if each is source else f"a list of {type(each).__name__}"
            raise TypeError(
                "Expected an MCMC that has run, an ArviZ trace, or the path of CmdStan's output, a "
                f"saved trace or a checkpoint, not {kind}."
            )
        paths.append(local_path(each))
        if not paths[-1].exists():
            raise FileNotFoundError(f"There is no netCDF file or checkpoint, nor CSV, at {each}.")
    if not paths:
        raise ValueError("The list of paths is empty. Pass at least one file.")
    return paths


def _holds_chains(path: Path) -> bool:
    if path.is_dir():
        return not is_stored_run(path) and bool(cmdstan_contents(path).chains)
    return path.name.lower().endswith((".csv", ".csv.gz")) or starts_as_stan_csv(path)


def _read_stored(path: Path) -> "Record | Trace":
    if path.is_dir() and (is_checkpoint(path) or not is_zarr_trace(path)):
        if not is_stored_run(path) and (others := cmdstan_contents(path).others):
            raise ValueError(
                f"{path} holds no trace, checkpoint or chain in CmdStan's format, only "
                f"{listed([other.name for other in others])}. Pass the run's own folder or files."
            )
        return open_record(path)
    return _read_trace(path)


def _read_trace(path: Path) -> "Trace":
    import h5py
    import xarray as xr

    from leapwatch._compat.arviz import groups_of, make_trace

    options: Options = {"engine": "zarr", "consolidated": False} if path.is_dir() else {}
    try:
        # If these are damaged, h5netcdf leaves a half-made file that prints a traceback later.
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                dict(file.attrs)
        with xr.open_datatree(path, **options) as tree:
            return make_trace(groups_of(tree.load()), tree.attrs)
    # Which of these a damaged file gives depends on where the damage lies.
    except (OSError, ValueError, KeyError, RuntimeError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"{path} is damaged, or is not a netCDF or zarr trace or CmdStan's CSV: {cause}."
        ) from error
