"""Writes and reads the rows of one zarr array, so that a damaged chunk affects no other."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# A part of an array, with a start and a stop on every axis.
Box = tuple[slice, ...]

# zarr writes the chunks of one call in parallel, and holds them all in memory.
_CHUNKS_AT_ONCE = 16


class ReadRows(NamedTuple):
    """Some rows of the chains that share their chunks. ``values`` is NaN in each ``damaged``."""

    box: Box
    values: np.ndarray
    damaged: list[Box]


def write_rows(stored: Any, array: Any, lane: slice, start: int, stop: int) -> None:
    """Each chunk is written whole from ``array``, since the one that it replaces may be damaged."""
    first = start - start % stored.chunks[1]
    steps = list(stored.chunks)
    if len(steps) > 2:
        steps[2] *= _CHUNKS_AT_ONCE
    for box in _split((lane, slice(first, stop), *_columns(stored)), steps):
        values = array[box]
        # Integers have no NaN. The save's note says which rows were lost.
        stored[box] = np.nan_to_num(values) if _is_integer(stored.dtype) else values


def read_rows(stored: Any, lengths: Sequence[int], lost: Sequence[Box]) -> Iterator[ReadRows]:
    """Each chain's rows in order. ``lost`` is what earlier damage took from chunks now whole."""
    lane, height = stored.chunks[:2]
    for chain in range(0, len(lengths), lane):
        for rows in _split((slice(chain, chain + lane), slice(0, lengths[chain])), (lane, height)):
            box = (*rows, *_columns(stored))
            gaps = [gap for gap in lost if (gap[0].start, gap[1].start) == (chain, rows[1].start)]
            values = None if gaps else _read(stored, box)
            yield _salvage(stored, box, gaps) if values is None else ReadRows(box, values, [])


def chunk_name(stored: Any, box: Box) -> str:
    """The file of the chunk in which the box starts, from the store's root."""
    numbers = (str(part.start // step) for part, step in zip(box, stored.chunks, strict=True))
    return f"{stored.path}/c.{'.'.join(numbers)}"


def type_with_nan(dtype: np.dtype) -> np.dtype:
    return np.dtype(float) if _is_integer(dtype) else dtype


def _salvage(stored: Any, box: Box, gaps: list[Box]) -> ReadRows:
    shape = [part.stop - part.start for part in box]
    values, damaged = np.full(shape, np.nan, type_with_nan(stored.dtype)), {}
    for gap in gaps:
        damaged[chunk_name(stored, gap)] = gap
    for chunk in _split(box, stored.chunks):
        found = _read(stored, chunk)
        if found is None:
            damaged[chunk_name(stored, chunk)] = chunk
        else:
            values[:, :, *chunk[2:]] = found
    for gap in damaged.values():
        values[:, : gap[1].stop - gap[1].start, *gap[2:]] = np.nan
    return ReadRows(box, values, list(damaged.values()))


def _read(stored: Any, box: Box) -> np.ndarray | None:
    try:
        return stored[box]
    # zarr raises ValueError for a wrong checksum or size.
    except (FileNotFoundError, ValueError):
        return None


def _split(box: Box, steps: Sequence[int]) -> Iterator[Box]:
    axes = [
        [slice(i, min(i + step, part.stop)) for i in range(part.start, part.stop, step)]
        for part, step in zip(box, steps, strict=True)
    ]
    return itertools.product(*axes)


def _columns(stored: Any) -> Box:
    return tuple(slice(0, size) for size in stored.shape[2:])


def _is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"
