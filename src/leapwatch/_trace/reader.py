"""The one reader of runs: every source that a user may pass, as the groups of a trace."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import numpyro.infer
import xarray as xr

from leapwatch._arguments import local_path
from leapwatch._backends.numpyro.stock import record_stock_run
from leapwatch._checkpoint.store import list_runs
from leapwatch._compat import numpyro as private
from leapwatch._compat.arviz import Datasets, Trace, groups_of, is_trace, make_trace
from leapwatch._driver.observations import Selection
from leapwatch._driver.recording import Recording
from leapwatch._driver.results import Results, recording_of
from leapwatch._trace.cmdstan import csv_files, read_cmdstan
from leapwatch._trace.export import build_trace, names_of, plain_groups
from leapwatch._trace.foreign import in_our_terms
from leapwatch._trace.from_numpyro import model_coords, model_sites
from leapwatch._trace.labels import fitting_dims
from leapwatch._trace.stan_csv import is_stan_csv
from leapwatch._types import Options


def read_groups(source: object) -> Datasets:
    """An ``MCMC`` of ours or NumPyro's, a `BlackjaxRun`, or whatever `read_trace` takes.

    Whichever sampler made it, the groups, statistics and attributes have our names.
    """
    if isinstance(source, numpyro.infer.MCMC | Results):
        return groups_of(_export(source))
    trace = read_trace(source)
    return in_our_terms(groups_of(trace), {str(k): v for k, v in trace.attrs.items()})


def read_trace(source: object) -> Trace:
    """A trace as it is, or from a checkpoint, a netCDF file, a zarr folder or CmdStan's files."""
    if is_trace(source):
        return source
    paths = _paths(source)
    files = [f for p in paths for f in (csv_files(p) if p.is_dir() else [p] * _is_csv(p))]
    if len(paths) == 1 and not files:
        return _read_stored(paths[0])
    if odd := [p for p in paths if p not in files and not (p.is_dir() and csv_files(p))]:
        raise ValueError(
            f"{odd[0]} is not CmdStan's output. Only its files can make up one run together: pass "
            "any other by itself."
        )
    return read_cmdstan(files)


def _paths(source: object) -> list[Path]:
    # A CmdStanPy fit knows its files; before 2.0, through its runset, with "" for one it lacks.
    fit = getattr(source, "runset", source)
    if outputs := getattr(fit, "csv_files", None):
        source = [*outputs, *filter(None, getattr(fit, "diagnostic_files", None) or ())]
    given: Sequence[object] = source if isinstance(source, list | tuple) else [source]
    paths = []
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(
                "Expected an MCMC that has run, an ArviZ trace, or the path of CmdStan's output, a "
                f"saved trace or a checkpoint, not {'a list of ' * (each is not source)}"
                f"{type(each).__name__}."
            )
        paths.append(local_path(each))
        if not paths[-1].exists():
            raise FileNotFoundError(f"There is no netCDF file or checkpoint, nor CSV, at {each}.")
    if not paths:
        raise ValueError("The list of paths is empty. Pass at least one file.")
    return paths


def _is_csv(file: Path) -> bool:
    return file.suffix.lower() == ".csv" or is_stan_csv(file)


def _read_stored(path: Path) -> Trace:
    if path.is_dir() and not is_zarr_trace(path):
        if not (path / "zarr.json").exists() and any(path.glob("*.csv")):
            raise ValueError(f"None of the CSV files in {path} is a chain from CmdStan.")
        return read_checkpoint(path)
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


def is_zarr_trace(folder: Path) -> bool:
    return any(folder.glob("*/.zgroup")) or (folder / "posterior" / "zarr.json").exists()


def read_checkpoint(path: Path, run: int = -1) -> Trace:
    runs = list_runs(path)
    if not runs:
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. A run makes one once it has compiled."
        )
    if not -len(runs) <= run < len(runs):
        raise IndexError(f"run={run}, but the checkpoint at {path} holds {len(runs)}.")
    stored = runs[run]
    recording, left_out = stored.read()
    # The very last save may simply be half written.
    if left_out > 1:
        warnings.warn(f"{path} is damaged: its last {left_out} saves are left out.", stacklevel=3)
    if not recording.schedule.warmup and stored is not runs[0]:
        recording.earlier = runs[0].read()[0]
    return _labelled(recording, stored.observed, stored.header.note["dims"])


def read_recording(source: object, selection: Selection) -> Recording:
    """Our record of a run, or one made now from a run that NumPyro drove."""
    if recording := recording_of(source):
        return recording
    if not isinstance(source, numpyro.infer.MCMC) or not private.has_run(source):
        raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
    return record_stock_run(source, selection)


def _export(source: numpyro.infer.MCMC | Results) -> Trace:
    """Unlike `to_arviz`, this does not evaluate the model to find its observed data."""
    try:
        recording = read_recording(source, True)
    except ValueError:  # NumPyro's own MCMC does not always keep enough to recover the gradients.
        recording = read_recording(source, False)
    dims = {name: site.dims for name, site in model_sites(source).items()}
    return _labelled(recording, {}, dims, model_coords(source))


def _labelled(
    recording: Recording,
    observed: dict[str, np.ndarray],
    dims: dict[str, list[str]],
    coords: Options | None = None,
) -> Trace:
    table = recording.tables["sampling"]
    draws = table.block(table.common_chains()).get("draws", {})
    shapes = {k: x.shape[2:] for k, x in draws.items()} | {k: x.shape for k, x in observed.items()}
    names = names_of(recording, dims)
    groups = plain_groups(draws, observed, names, dims=fitting_dims(dims, shapes), coords=coords)
    return build_trace(recording, groups, names)
