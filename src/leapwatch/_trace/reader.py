"""The one reader of runs: every source that a user may pass, as the groups of a trace."""

import os
import warnings
from pathlib import Path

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
from leapwatch._trace.export import build_trace, names_of, plain_groups
from leapwatch._trace.from_numpyro import model_sites
from leapwatch._trace.labels import fitting_dims
from leapwatch._types import Options


def read_groups(source: object) -> Datasets:
    """An ``MCMC`` of ours or NumPyro's, a `BlackjaxRun`, a trace, or the path of a stored one."""
    if isinstance(source, numpyro.infer.MCMC | Results):
        source = _export(source)
    return groups_of(read_trace(source))


def read_trace(source: object) -> Trace:
    """A trace as it is, or from a checkpoint, a netCDF file or a zarr folder."""
    if is_trace(source):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "Expected an MCMC that has run, an ArviZ trace, or the path of a saved trace or a "
            f"checkpoint, not {type(source).__name__}."
        )
    path = local_path(source)
    if not path.exists():
        raise FileNotFoundError(f"There is no netCDF file or checkpoint at {source}.")
    if path.is_dir() and not is_zarr_trace(path):
        return read_checkpoint(path)
    options: Options = {"engine": "zarr", "consolidated": False} if path.is_dir() else {}
    with xr.open_datatree(path, **options) as tree:
        return make_trace(groups_of(tree.load()), tree.attrs)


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
    return _labelled(recording, {}, {name: site.dims for name, site in model_sites(source).items()})


def _labelled(
    recording: Recording, observed: dict[str, np.ndarray], dims: dict[str, list[str]]
) -> Trace:
    table = recording.tables["sampling"]
    draws = table.block(table.common_chains()).get("draws", {})
    shapes = {k: x.shape[2:] for k, x in draws.items()} | {k: x.shape for k, x in observed.items()}
    names = names_of(recording, dims)
    groups = plain_groups(draws, observed, names, dims=fitting_dims(dims, shapes))
    return build_trace(recording, groups, names)
