"""A checkpoint's folder: the runs in it, and the migration from format 1.

The folder itself is the trace of the first run that makes draws. Any other call of ``warmup`` or
``run`` has a subfolder ``call_N`` of the same form.
"""

import dataclasses
import json
import shutil
from pathlib import Path

from leapwatch._checkpoint.durable import replace_file
from leapwatch._checkpoint.entries import numbered, read_entry
from leapwatch._checkpoint.files import group_node, to_json
from leapwatch._checkpoint.format_1 import OldRun
from leapwatch._checkpoint.stored_run import CHECKPOINT_FORMAT, STATE, StoredRun
from leapwatch._driver.state import RunState
from leapwatch._record.record import Record
from leapwatch._report.phrases import listed
from leapwatch._types import Options

LOCK_NAME = ".lock"
Stored = StoredRun | OldRun


def list_runs(path: Path) -> list[Stored]:
    """The runs in a checkpoint, in order. There are none if nothing has been written there."""
    # A crash while the store was being made can leave a lock and a temporary file, and a file
    # manager its own.
    if not path.exists() or (path.is_dir() and all(map(_is_scrap, path.iterdir()))):
        return []
    is_old = _format(path) == 1
    if is_old:
        folders = {path / f"run_{n}": path / f"run_{n}" for n in numbered(path, "run")}
    else:
        folders = {
            f: f / STATE for f in (path, *(path / f"call_{n}" for n in numbered(path, "call")))
        }
    runs: list[Stored] = []
    for folder, entries in folders.items():
        if header := read_entry(entries / "header"):
            runs.append(OldRun(folder, header) if is_old else StoredRun(folder, header))
        elif numbered(entries, "rows" if is_old else "state") or (folder / "posterior").exists():
            message = f"{entries / 'header'} is damaged or missing. Restore it from a backup."
            if not is_old:
                message += " The draws still open with xarray.open_datatree."
            raise ValueError(message)
    return sorted(runs, key=lambda run: run.header.note.get("number", 0))


def _format(path: Path) -> int:
    found = None
    try:
        if (path / "zarr.json").is_file():
            found = json.loads((path / "zarr.json").read_bytes())["attributes"].get(
                "leapwatch_checkpoint"
            )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if not is_checkpoint(path):
            raise ValueError(f"{path / 'zarr.json'} is damaged. Choose another path.") from error
        # All that it held is kept with the states too.
        return 1 if numbered(path, "run") else CHECKPOINT_FORMAT
    if not isinstance(found, int):
        raise ValueError(
            f"{path} exists and is not a leapwatch checkpoint. Give a checkpoint a path of its "
            "own; a netCDF trace opens with arviz.from_netcdf."
        )
    if found > CHECKPOINT_FORMAT:
        raise ValueError(
            f"{path} has checkpoint format {found}, but this leapwatch reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade leapwatch."
        )
    return found


def _is_scrap(entry: Path) -> bool:
    return entry.name in (LOCK_NAME, ".DS_Store", "Thumbs.db") or entry.suffix == ".partial"


def is_checkpoint(path: Path) -> bool:
    return any(any(path.glob(f"{where}/header")) for where in (STATE, f"call_*/{STATE}", "run_*"))


def add_run(path: Path, run: RunState, note: Options, observed: Options) -> StoredRun:
    if not (path / "zarr.json").exists():
        _mark(path)
    runs = list_runs(path)
    number = max((other.header.note["number"] for other in runs), default=-1) + 1
    is_main = run.schedule.samples and all(other.folder != path for other in runs)
    folder = path if is_main else path / f"call_{number}"
    return StoredRun.create(folder, run, note | {"number": number}, observed)


def migrate(path: Path, runs: list[Stored], lane: int) -> None:
    """Write format 2 beside format 1. Replacing one file then switches from the old to the new."""
    main = next((run for run in runs if run.schedule.samples), None)
    for leftover in (path / STATE, *path.glob("call_*")):
        shutil.rmtree(leftover, ignore_errors=True)
    # Saving the main run is what replaces that file.
    for number, old in sorted(enumerate(runs), key=lambda pair: pair[1] is main):
        run, folder = resumable(old, old.schedule.samples), path / f"call_{number}"
        note = old.header.note | {"number": number, "coords": {}, "lane": lane}
        StoredRun.create(path if old is main else folder, run, note, old.observed).save(run)
    if not main:
        _mark(path)
    for old in runs:
        shutil.rmtree(old.folder)


def _mark(path: Path) -> None:
    replace_file(
        path / "zarr.json", to_json(group_node({"leapwatch_checkpoint": CHECKPOINT_FORMAT}))
    )


def resumable(stored: Stored, samples: int) -> RunState:
    run = stored.read(samples)
    if not run.states and not run.finished and any(tally.iteration for tally in run.tallies):
        raise ValueError(
            f"The sampler's states in {stored.folder / STATE} are damaged or missing, so the run "
            "cannot go on. leapwatch.open_trace still gives its draws."
        )
    return run


def open_record(path: Path, run: int = -1) -> Record:
    runs = list_runs(path)
    if not runs:
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. A run makes one once it has compiled."
        )
    if not -len(runs) <= run < len(runs):
        raise IndexError(f"run={run}, but the checkpoint at {path} holds {len(runs)}.")
    stored = runs[run]
    state = stored.read()
    for chain, tally in enumerate(state.tallies):
        if not (tally.timing.warmup or tally.timing.sampling):
            state.total_up(chain, state.meter(chain))
    if not state.schedule.warmup and stored is not runs[0]:
        state.earlier = runs[0].read()
    record, note = state.record(), stored.header.note
    record.attrs |= {"checkpointed": 1, "saved_at": stored.saved_at}
    if others := [i for i, r in enumerate(runs) if r is not stored and r.schedule.samples]:
        calls = listed([f"run={i}" for i in others])
        record.note_skipped(f"the checkpoint's other runs (lw.open_trace gives {calls})")
    labels = {"observed": stored.observed, "dims": note["dims"], "coords": note.get("coords", {})}
    return dataclasses.replace(record, **labels)
