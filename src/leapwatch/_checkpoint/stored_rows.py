"""`StoredRows`: moves one phase's rows between a record and a checkpoint."""

import math
import tempfile
import warnings
from typing import Any

import numpy as np

from leapwatch._checkpoint.chunks import Box, chunk_name, read_rows, type_with_nan, write_rows
from leapwatch._checkpoint.files import TraceFiles
from leapwatch._model.trees import empty_aligned
from leapwatch._record import layout
from leapwatch._record.disk import DiskArray
from leapwatch._record.gaps import Loss
from leapwatch._record.record import Record
from leapwatch._timing.timing import Phase

# With more rows than this, a record holds only its statistics in memory.
MOST_HELD_BYTES = 32_000_000
_CHUNK_ROWS = 1024


class StoredRows:
    """The arrays of one phase.

    Attributes:
        saved: How many rows of each chain the last save had.
    """

    def __init__(
        self, files: TraceFiles, phase: Phase, record: Record, rows: int, lane: int
    ) -> None:
        """Declare them for so many ``rows``. ``lane`` is how many chains advance in step."""
        self._files, self._phase, self._lane = files, phase, lane
        self.saved = [0] * len(record.lengths)
        self._has_scratch_room = True
        self._paths: dict[tuple[str, str], str] = {}
        prefix = "warmup_" if phase == "warmup" else ""
        for (group, name), variable in layout.row_variables(record).items():
            like = record.arrays[group][name]
            self._paths[group, name] = files.declare(
                variable._replace(group=prefix + variable.group),
                (len(record.lengths), rows, *like.shape[2:]),
                like.dtype,
                (lane, _CHUNK_ROWS),
            )

    def unsaved_bytes(self, record: Record) -> int:
        return (sum(record.lengths) - sum(self.saved)) * _row_bytes(record)

    def write(self, record: Record) -> None:
        """Write the rows that are not yet saved."""
        for chain in range(0, len(self.saved), self._lane):
            start, stop = self.saved[chain], record.lengths[chain]
            if stop == start:
                continue
            for (group, name), path in self._paths.items():
                stored, lane = (
                    self._files.array(path, writes=True),
                    slice(chain, chain + self._lane),
                )
                write_rows(stored, record.arrays[group][name], lane, start, stop)

    def writes_over(self, loss: Loss) -> bool:
        """Whether new rows go into the damaged chunk, whose checksum then hides the loss."""
        stored = self._files.array(self._paths[loss["group"], loss["name"]])
        return loss["box"][1][1] % stored.chunks[1] != 0

    def free_memory(self, record: Record) -> None:
        """Move the rows of a large record to the scratch file."""
        if sum(record.lengths) * _row_bytes(record) <= MOST_HELD_BYTES:
            return
        for (group, name), path in self._paths.items():
            if group == "stats":
                continue
            array: Any = record.arrays[group][name]
            if not isinstance(array, DiskArray):
                held, array = array, self._in_scratch(path, array.dtype)
                for chain, length in enumerate(record.lengths):
                    array[chain, 0:length] = held[chain, :length]
                record.arrays[group][name] = array
            self._flush(array)

    def load(
        self, record: Record, lengths: list[int], known: list[Loss], copies: bool
    ) -> list[Loss]:
        """Fill an empty record, and give what was lost. ``known`` is what the last save lacked.

        Unless it ``copies`` them, a large record reads its rows from the folder when asked.
        """
        is_large = sum(lengths) * _row_bytes(record) > MOST_HELD_BYTES
        losses = []
        for (group, name), path in self._paths.items():
            stored, dtype = self._files.array(path), record.arrays[group][name].dtype
            own = [loss["box"] for loss in known if loss["file"].rpartition("/")[0] == path]
            lost = [tuple(slice(*bounds) for bounds in box) for box in own]
            on_disk = is_large and group != "stats"
            array: Any
            damaged: list[Box]
            if on_disk and not copies and _is_intact(stored, lengths, lost):
                array, damaged = DiskArray(stored, dtype), []
            else:
                array, damaged = self._copy(path, dtype, on_disk, lengths, lost)
            if damaged and type_with_nan(dtype) != dtype:
                array, damaged = self._copy(path, type_with_nan(dtype), on_disk, lengths, lost)
            record.arrays[group][name] = array
            for box in damaged:
                file, bounds = chunk_name(stored, box), [[part.start, part.stop] for part in box]
                losses.append(
                    Loss(file=file, phase=self._phase, group=group, name=name, box=bounds)
                )
        record.lengths, self.saved = list(lengths), list(lengths)
        return losses

    def _copy(
        self, path: str, dtype: np.dtype, on_disk: bool, lengths: list[int], lost: list[Box]
    ) -> tuple[Any, list[Box]]:
        stored = self._files.array(path)
        damaged: list[Box] = []
        if on_disk:
            array = self._in_scratch(path, dtype)
        else:
            array = empty_aligned((len(lengths), max(lengths), *stored.shape[2:]), dtype)
        for rows in read_rows(stored, lengths, lost):
            damaged += rows.damaged
            # NaN does not fit this type, so the caller will start again with another.
            if damaged and type_with_nan(dtype) != dtype:
                break
            for chain, values in enumerate(rows.values, rows.box[0].start):
                array[chain, rows.box[1]] = values
            if on_disk:
                self._flush(array)
        return array, damaged

    def _in_scratch(self, path: str, dtype: np.dtype) -> Any:
        return DiskArray(self._files.scratch_array(path, dtype), dtype)

    def _flush(self, array: DiskArray) -> None:
        if not self._has_scratch_room:
            return
        try:
            array.flush()
        except OSError as error:
            self._has_scratch_room = False
            warnings.warn(
                f"Could not keep this run's draws in {tempfile.tempdir or 'a temporary folder'}: "
                f"{error}. They stay in memory. Set TMPDIR to a disk that has room for them.",
                stacklevel=2,
            )


def _is_intact(stored: Any, lengths: list[int], lost: list[Box]) -> bool:
    return not any(rows.damaged for rows in read_rows(stored, lengths, lost))


def _row_bytes(record: Record) -> int:
    every = (array for arrays in record.arrays.values() for array in arrays.values())
    return sum(math.prod(array.shape[2:]) * array.dtype.itemsize for array in every)
