"""Reads checkpoint format 1, in which each run's folder holds an entry of rows for each save."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from leapwatch._checkpoint import saves
from leapwatch._checkpoint.entries import Entry, numbered, read_entry
from leapwatch._driver.state import RunState, Schedule
from leapwatch._record.record import count_rows
from leapwatch._types import Groups


class OldRun:
    """It reads as a `StoredRun` does."""

    def __init__(self, folder: Path, header: Entry) -> None:
        self.folder, self.header = folder, header
        self.schedule, self.saved_at = Schedule(**header.note["schedule"]), folder.stat().st_mtime

    @property
    def finished(self) -> bool:
        return self._read(None)[0].finished

    @property
    def observed(self) -> dict[str, np.ndarray]:
        return {str(key[1]): x for key, x in self.header.arrays.items() if key[0] == "observed"}

    def read(self, samples: int | None = None) -> RunState:
        run, damaged = self._read(samples)
        if damaged and samples is not None:
            raise ValueError(
                f"{damaged} is damaged or missing, so the run cannot go on. "
                "leapwatch.open_trace still gives the draws up to the damage."
            )
        if damaged:
            message = f"{damaged} is damaged or missing: the draws from there on are left out."
            warnings.warn(message, stacklevel=2)
            run.stop_reason = "damaged"
        return run

    def _read(self, samples: int | None) -> tuple[RunState, Path | None]:
        """The run, and the entry whose damage has cut it short."""
        listed = max(numbered(self.folder, "rows"), default=0)
        run, whole = self._rows(listed)
        number, state = next(
            (s for s in saves.whole_states(self.folder) if s[0] <= whole), (0, None)
        )
        if samples is not None and number < whole and (state or not run.finished):
            # To go on, the rows must end where the state does.
            run = self._rows(number)[0]
        if state:
            saves.apply_state(run, state)
        # The very last save may simply be half written.
        if whole < listed - 1:
            return run, self.folder / f"rows_{whole + 1}"
        if samples is not None and listed > 1 and not state and not run.finished:
            return run, self.folder / f"state_{whole}"
        return run, None

    def _rows(self, most: int) -> tuple[RunState, int]:
        """The run as far as its saves are whole, and how many those are."""
        run, done = saves.empty_run(self.header, self.schedule), 0
        while done < most and (entry := read_entry(self.folder / f"rows_{done + 1}")):
            pieces: dict[Any, Groups] = {}
            for (phase, chain, group, name), array in entry.arrays.items():
                pieces.setdefault((phase, chain), {}).setdefault(str(group), {})[str(name)] = array
            if any(
                run.rows[phase].lengths[chain] + count_rows(pieces.get((phase, chain), {})) != rows
                for chain, tally in enumerate(entry.note["tallies"])
                for phase, rows in self.schedule.rows_after(tally["iteration"]).items()
            ):
                break
            for (phase, chain), own in pieces.items():
                run.keep(chain, phase, own)
            saves.apply_progress(run, entry.note)
            done += 1
        return run, done
