"""One call of ``run`` or ``warmup`` in a checkpoint: its record as a trace, and its state.

A save writes the new rows, then an entry with the state that follows them, and then shows the rows
to other readers. It counts once that entry is whole.
"""

import copy
import dataclasses
import json
import os
import time
import warnings
from pathlib import Path

import numpy as np

from leapwatch._checkpoint import saves
from leapwatch._checkpoint.durable import replace_file
from leapwatch._checkpoint.entries import Entry, Key, flatten, read_entry, remove_entry, write_entry
from leapwatch._checkpoint.files import TraceFiles, group_node, to_json
from leapwatch._checkpoint.stored_rows import StoredRows
from leapwatch._driver.state import RunState, Schedule
from leapwatch._record import layout
from leapwatch._record.gaps import Loss
from leapwatch._record.record import Record
from leapwatch._report.phrases import listed, which_chains
from leapwatch._timing.timing import Phase
from leapwatch._types import Options

CHECKPOINT_FORMAT = 2
STATE = "sampler_state"


class StoredRun:
    def __init__(self, folder: Path, header: Entry) -> None:
        self.folder, self.header = folder, header
        self._stamp = self._header_file.read_bytes()
        # Read first, since a running writer shows a save only after it has written the state.
        self._shown = self._shown_progress()
        self._saves, state = next(saves.whole_states(folder / STATE), (0, None))
        self._stand_at(state)

    def _stand_at(self, state: Entry | None) -> None:
        self._state = state
        self._progress = state.note if state else self._shown
        self.schedule = Schedule(**(self._progress or self.header.note)["schedule"])
        self.saved_at = self._progress.get("saved_at") or self._header_file.stat().st_mtime
        self._lay_out(saves.empty_run(self.header, self.schedule))

    @classmethod
    def create(cls, folder: Path, run: RunState, note: Options, observed: Options) -> "StoredRun":
        """``note`` has its ``number``, ``dims``, ``coords`` and ``lane``: the chains in step."""
        arrays: dict[Key, np.ndarray] = {}
        for phase, record in run.rows.items():
            arrays |= flatten(("layout", phase), record.rows(0, start=record.lengths[0]))
        replace_file(folder / STATE / "zarr.json", to_json(group_node({})))
        note = note | {
            "schedule": dataclasses.asdict(run.schedule),
            "sampler": run.sampler,
            "observed": {site: (x.shape, x.dtype.name) for site, x in observed.items()},
            "ignores case": (folder / STATE / "ZARR.JSON").exists(),
            "avoids devices": os.name == "nt",
        }
        write_entry(folder / STATE / "header", header := Entry(note, arrays))
        stored = cls(folder, header)
        stored.store_observed(observed)
        return stored

    @property
    def finished(self) -> bool:
        return {t["iteration"] for t in self._progress.get("tallies", ())} == {self.schedule.total}

    @property
    def is_shown(self) -> bool:
        """Whether other readers see the last save. A crash can come just before that."""
        return self._progress == self._shown

    @property
    def observed(self) -> dict[str, np.ndarray]:
        observed = {}
        for site, path in self._observed.items() if self._progress else ():
            try:
                observed[site] = np.asarray(self._files.array(path)[...])
            except (FileNotFoundError, ValueError):
                message = f"{self.folder / path} is damaged or missing, so those data are left out."
                warnings.warn(message, stacklevel=2)
        return observed

    def store_observed(self, observed: Options) -> None:
        if not self._progress:
            for site, path in self._observed.items():
                self._files.fill(path, observed[site])

    def as_finished(self, samples: int) -> "StoredRun | None":
        """The run as it was when it had finished with so many, if it was lengthened after that."""
        state = read_entry(self._finished_path(samples))
        if state is None:
            return None
        earlier = copy.copy(self)
        earlier._shown = state.note
        earlier._stand_at(state)
        return earlier

    def read(self, samples: int | None = None) -> RunState:
        """The last save. With ``samples`` it is to go on to so many, and needs the folder no more.

        What a damaged chunk held is NaN, and a warning names the file.
        """
        progress, state = self._progress, self._state
        if _iterations(self._shown) > _iterations(progress):
            path = self._state_path(self._saves + 1)
            message = f"{path} is damaged or missing. The run can go on from the save before it."
            warnings.warn(message, stacklevel=2)
            if samples is None:
                progress, state = self._shown, None
        plan = Schedule(**(progress or self.header.note)["schedule"])
        plan = dataclasses.replace(plan, samples=samples or plan.samples)
        run = saves.empty_run(self.header, plan)
        self._lay_out(run)
        if progress:
            saves.apply_progress(run, progress)
        if state:
            saves.apply_state(run, state)
        for phase, record in run.rows.items():
            lengths = [plan.rows_after(tally.iteration)[phase] for tally in run.tallies]
            known = progress.get("lost", [])
            run.lost += self._rows[phase].load(record, lengths, known, copies=samples is not None)
        if run.lost:
            warnings.warn(self._describe(run.lost), stacklevel=2)
        return run

    def unsaved_bytes(self, run: RunState) -> int:
        return sum(self._rows[phase].unsaved_bytes(record) for phase, record in run.rows.items())

    def save(self, run: RunState) -> None:
        """Add what is new. If this fails, the last save stands and the next one covers it."""
        try:
            self._write(run)
        finally:
            for phase, record in run.rows.items():
                self._rows[phase].free_memory(record)

    def _write(self, run: RunState) -> None:
        if not self._header_file.exists() or self._header_file.read_bytes() != self._stamp:
            raise FileNotFoundError("it has been moved, deleted or replaced")
        if self._state and self.finished and run.schedule.samples > self.schedule.samples:
            write_entry(self._finished_path(self.schedule.samples), self._state)
        for phase, record in run.rows.items():
            self._rows[phase].write(record)
        self._files.write_filled()
        progress = saves.progress_of(run) | {"saved_at": time.time()}
        if lost := [loss for loss in run.lost if self._rows[loss["phase"]].writes_over(loss)]:
            progress["lost"] = lost
        if run.states and not run.states_lost:
            number = self._saves + 1
            write_entry(self._state_path(number), Entry(progress, saves.state_arrays(run)))
            self._saves = number
        self._show(run, progress)
        remove_entry(self._state_path(self._saves - 2))
        self._progress, self._shown, self._state = progress, progress, None
        for phase, record in run.rows.items():
            self._rows[phase].saved = list(record.lengths)

    def _describe(self, lost: list[Loss]) -> str:
        first, files = lost[0], [self.folder / loss["file"] for loss in lost]
        chains, (start, stop) = first["box"][:2]
        return (
            f"Damaged or missing: {listed(files)}. The values there read as NaN, starting with "
            f"{first['name']!r} in {which_chains(range(*chains))}, draws {start:,} to "
            f"{stop - 1:,}. All else is intact."
        )

    def labelled(self, record: Record) -> Record:
        note = self.header.note
        shapes = {
            site: np.broadcast_to(np.zeros((), kind), shape)
            for site, (shape, kind) in note["observed"].items()
        }
        return dataclasses.replace(
            record, dims=note["dims"], coords=note["coords"], observed=shapes
        )

    def _lay_out(self, run: RunState) -> None:
        plan, note = run.schedule, self.header.note
        self._files = TraceFiles(
            self.folder, note["ignores case"], note.get("avoids devices", False)
        )
        self._rows: dict[Phase, StoredRows] = {}
        self._has_masses = False
        for phase, rows in plan.rows_after(plan.total).items():
            record = self.labelled(run.rows[phase])
            self._rows[phase] = StoredRows(self._files, phase, record, rows, note["lane"])
        found = zip(record.observed, layout.observed_variables(record), strict=True)
        self._observed = {site: self._files.declare(v, x.shape, x.dtype) for site, (v, x) in found}

    def _show(self, run: RunState, progress: Options) -> None:
        record = self.labelled(run.record())
        if not self._has_masses and min(t.iteration for t in run.tallies) >= run.schedule.warmup:
            for variable, values in layout.mass_variables(record):
                self._files.fill(self._files.declare(variable, values.shape, values.dtype), values)
            self._has_masses = bool(record.masses)
        draws, groups = (
            {phase: min(own.lengths) for phase, own in run.rows.items()},
            self._files.groups,
        )
        attrs = {group: layout.group_attributes(record, group) for group in groups}
        ours = {
            "leapwatch_checkpoint": CHECKPOINT_FORMAT,
            "leapwatch_progress": json.dumps(progress),
        }
        self._files.show(
            {g: draws["warmup" if g.startswith("warmup_") else "sampling"] for g in groups},
            attrs | {STATE: {}, "": layout.trace_attributes(record) | ours},
        )

    def _shown_progress(self) -> Options:
        """It is also kept with the trace, for when the states have been deleted."""
        try:
            attrs = json.loads((self.folder / "zarr.json").read_bytes())["attributes"]
            return json.loads(attrs["leapwatch_progress"])
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return {}

    def _state_path(self, number: int) -> Path:
        return self.folder / STATE / f"state_{number}"

    def _finished_path(self, samples: int) -> Path:
        return self.folder / STATE / f"finished_{samples}"

    @property
    def _header_file(self) -> Path:
        return self.folder / STATE / "header" / "zarr.json"


def _iterations(progress: Options) -> int:
    return sum(tally["iteration"] for tally in progress.get("tallies", ()))
