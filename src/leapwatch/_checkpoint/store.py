"""The checkpoint format: a zarr group with a subgroup for each call of ``run`` or ``warmup``.

A subgroup holds a ``header``, an entry of new ``rows`` for each save, and the last two ``state``s.
Nothing is ever rewritten, so a save costs the same late in a run, and a torn one harms no other.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from leapwatch._checkpoint.entries import (
    Entry,
    Key,
    numbered,
    read_entry,
    remove_entry,
    write_entry,
)
from leapwatch._driver.recording import Recording, Schedule, Tally
from leapwatch._model.trees import host_leaves, rebuild
from leapwatch._timing.storage import phases_to_json, timing_from_json, timing_to_json
from leapwatch._types import Groups, Options

CHECKPOINT_FORMAT = 1
LOCK_NAME = ".lock"
_LOADED = ("tables", "tallies", "running_seconds", "postprocess_seconds")


def list_runs(path: Path) -> list["StoredRun"]:
    """The runs in a checkpoint. There are none if nothing has been written at ``path``."""
    # A crash while the store was being made can leave a lock and a temporary file, and a file
    # manager its own.
    if not path.exists() or (path.is_dir() and all(map(_is_scrap, path.iterdir()))):
        return []
    try:
        is_group = (path / "zarr.json").is_file()
        attrs = zarr.open_group(path, mode="r", zarr_format=3).attrs if is_group else {}
        found = attrs.get("leapwatch_checkpoint")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{path / 'zarr.json'} is damaged. If this is a checkpoint, copy that file from any "
            "other checkpoint, as it is the same in all. Otherwise choose another path."
        ) from error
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
    runs = []
    for number in numbered(path, "run"):
        folder = path / f"run_{number}"
        saved = bool(numbered(folder, "rows"))
        if header := read_entry(folder / "header"):
            runs.append(StoredRun(folder, header))
        elif saved:
            raise ValueError(f"The header of {folder} is damaged. Restore it from a backup.")
    return runs


def _is_scrap(entry: Path) -> bool:
    return entry.name in (LOCK_NAME, ".DS_Store", "Thumbs.db") or entry.suffix == ".partial"


class StoredRun:
    """One run's folder in a checkpoint."""

    def __init__(self, folder: Path, header: Entry) -> None:
        self.folder, self.header = folder, header
        self._saves = 0
        self._saved_rows: dict[tuple[str, int], int] = {}

    @classmethod
    def create(
        cls, path: Path, recording: Recording, note: dict[str, Any], observed: Mapping[str, Any]
    ) -> "StoredRun":
        folder = path / f"run_{max(numbered(path, 'run'), default=-1) + 1}"
        if not (path / "zarr.json").exists():
            version = {"leapwatch_checkpoint": CHECKPOINT_FORMAT}
            zarr.create_group(path, zarr_format=3, attributes=version)
        zarr.create_group(folder, zarr_format=3)
        schedule = dataclasses.asdict(recording.schedule)
        arrays: dict[Key, np.ndarray] = {("observed", k): v for k, v in observed.items()}
        for phase, table in recording.tables.items():
            # No rows, but their shapes, so that a store opens before its first save.
            arrays |= _flatten(("layout", phase), table.rows(0, start=table.lengths[0]))
        header = Entry({**note, "schedule": schedule, "sampler": recording.sampler}, arrays)
        write_entry(folder / "header", header)
        return cls(folder, header)

    @property
    def observed(self) -> dict[str, np.ndarray]:
        return {str(key[1]): x for key, x in self.header.arrays.items() if key[0] == "observed"}

    @property
    def schedule(self) -> Schedule:
        return Schedule(**self.header.note["schedule"])

    @property
    def finished(self) -> bool:
        return set(self.last_save()[0]) == {self.schedule.total}

    def last_save(self) -> tuple[list[int], float]:
        """Each chain's iteration at the last whole save, and the Unix time of that save."""
        for number in reversed(numbered(self.folder, "rows")):
            if entry := read_entry(path := self._path("rows", number)):
                return [tally["iteration"] for tally in entry.note["tallies"]], path.stat().st_mtime
        return [0] * self.schedule.chains, (self.folder / "header").stat().st_mtime

    def save(self, recording: Recording) -> None:
        """Append what is new. If this fails, the store is as it was and the next save covers it."""
        number = self._saves + 1
        rows: dict[Key, np.ndarray] = {}
        lengths: dict[tuple[str, int], int] = {}
        for phase, table in recording.tables.items():
            for chain, length in enumerate(table.lengths):
                lengths[phase, chain] = length
                if length > (start := self._saved_rows.get((phase, chain), 0)):
                    rows |= _flatten((phase, chain), table.rows(chain, start))
        state: dict[Key, np.ndarray] = {
            ("leaf", i): leaf for i, leaf in enumerate(host_leaves(recording.states))
        }
        for chain, groups in enumerate(recording.adaptation):
            state |= _flatten(("adaptation", chain), groups)
        reached = {}
        for chain, window in enumerate(recording.windows if recording.is_young else ()):
            if len(window):
                state |= _flatten(("window", chain), window.rows(len(window)))
                reached[str(chain)] = window.iteration
        # The rows go last: a save counts once they are whole. Any that an interrupted save left
        # must go first, or they would count with the new state.
        remove_entry(self._path("rows", number))
        write_entry(self._path("state", number), Entry({"windows": reached}, state))
        write_entry(self._path("rows", number), Entry(_progress_note(recording), rows))
        remove_entry(self._path("state", number - 2))
        self._saves, self._saved_rows = number, lengths

    def read(self) -> tuple[Recording, int]:
        """All that is whole, with the number of saves that had to be left out as damaged."""
        recording = Recording(self.schedule, self.header.note["sampler"])
        for phase, table in recording.tables.items():
            table.append(0, _nest(("layout", phase), self.header.arrays))
        listed = max(numbered(self.folder, "rows"), default=0)
        self._load_rows(recording, listed)
        for chain, tally in enumerate(recording.tallies):
            if not (tally.timing.warmup or tally.timing.sampling):
                recording.total_up(chain, recording.meter(chain))
        # A running writer removes old states as we read, so any whole one will do.
        _, state = next(self._states(), (0, None))
        if state:
            chains = range(recording.schedule.chains)
            recording.adaptation = [_nest(("adaptation", c), state.arrays) for c in chains]
            _fill_windows(recording, state)
        return recording, listed - self._saves

    def resume(self, recording: Recording) -> None:
        """Put the last whole save into a new recording, whose states show the structure."""
        listed = max(numbered(self.folder, "rows"), default=0)
        # A first pass, as only it can tell how many saves are whole.
        whole = Recording(recording.schedule, recording.sampler)
        self._load_rows(whole, listed)
        saves = self._saves
        number, state = next(((n, s) for n, s in self._states() if n <= saves), (0, None))
        if state is None and saves and whole.finished and recording.schedule.samples:
            number, recording.states_lost = saves, True
        if number == saves:
            vars(recording).update({name: getattr(whole, name) for name in _LOADED})
        else:
            del whole
            self._load_rows(recording, number)
        if saves < listed - 1 or (number == 0 and listed > 1):
            raise ValueError(
                f"{self.folder} is damaged before its last save, so the run cannot go on from it. "
                "leapwatch.open_trace still gives the draws up to the damage."
            )
        if state:
            leaves = [array for key, array in state.arrays.items() if key[0] == "leaf"]
            if [x.shape for x in leaves] != [x.shape for x in host_leaves(recording.states)]:
                raise ValueError(f"The sampler's state in {self.folder} is of another shape.")
            recording.states = rebuild(recording.states, leaves)
            _fill_windows(recording, state)

    def _path(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}_{number}"

    def _states(self) -> Iterator[tuple[int, Entry]]:
        for number in reversed(numbered(self.folder, "state")):
            if state := read_entry(self._path("state", number)):
                yield number, state

    def _load_rows(self, recording: Recording, saves: int) -> None:
        self._saves = 0
        while self._saves < saves and (entry := read_entry(self._path("rows", self._saves + 1))):
            pieces: dict[Any, Groups] = {}
            for (phase, chain, group, name), array in entry.arrays.items():
                pieces.setdefault((phase, chain), {}).setdefault(str(group), {})[str(name)] = array
            if not _adds_up(recording, pieces, entry.note):
                break
            for (phase, chain), rows in pieces.items():
                recording.tables[phase].append(chain, rows)
            _apply_progress_note(recording, entry.note)
            self._saves += 1
        self._saved_rows = {
            (phase, chain): length
            for phase, table in recording.tables.items()
            for chain, length in enumerate(table.lengths)
        }


def _adds_up(recording: Recording, pieces: Mapping[Any, Groups], note: Options) -> bool:
    """Whether a save holds all the rows that its iterations made."""
    return all(
        recording.tables[phase].lengths[chain]
        + len(pieces.get((phase, chain), {}).get("stats", {}).get("perf_counter_diff", ()))
        == rows
        for chain, tally in enumerate(note["tallies"])
        for phase, rows in recording.schedule.rows_after(tally["iteration"]).items()
    )


def _fill_windows(recording: Recording, state: Entry) -> None:
    for chain, iteration in state.note.get("windows", {}).items():
        recording.windows[int(chain)].append(_nest(("window", int(chain)), state.arrays), iteration)


def _flatten(prefix: Key, groups: Groups) -> dict[Key, np.ndarray]:
    return {(*prefix, g, name): x for g, arrays in groups.items() for name, x in arrays.items()}


def _nest(prefix: Key, arrays: Mapping[Key, np.ndarray]) -> Groups:
    groups: Groups = {}
    for key, array in arrays.items():
        if key[: len(prefix)] == prefix:
            groups.setdefault(str(key[-2]), {})[str(key[-1])] = array
    return groups


def _progress_note(recording: Recording) -> dict[str, Any]:
    return {
        "tallies": [{**vars(t), "timing": timing_to_json(t.timing)} for t in recording.tallies],
        "phase_timings": [phases_to_json(t.timing) for t in recording.tallies],
        "running_seconds": recording.running_seconds,
        "postprocess_seconds": recording.postprocess_seconds,
        "stop_reason": recording.stop_reason,
    }


def _apply_progress_note(recording: Recording, note: dict[str, Any]) -> None:
    phases = note.get("phase_timings", ["{}"] * len(note["tallies"]))
    recording.tallies = [
        Tally(**{**tally, "timing": timing_from_json(tally["timing"], own)})
        for tally, own in zip(note["tallies"], phases, strict=True)
    ]
    recording.running_seconds = note["running_seconds"]
    recording.postprocess_seconds = note["postprocess_seconds"]
    recording.stop_reason = note["stop_reason"]
