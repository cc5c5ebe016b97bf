"""An entry is a set of arrays and a note, stored as one zarr array that is whole or else absent."""

import json
import math
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import zarr

from leapwatch._checkpoint.durable import sync_tree
from leapwatch._types import Groups

_CHUNK_BYTES = 2**26

Key = tuple[str | int, ...]


class Entry(NamedTuple):
    note: dict[str, Any]
    arrays: dict[Key, np.ndarray]


def write_entry(path: Path, entry: Entry) -> None:
    """Write it and force it to disk. One zarr array for each variable would cost 2 ms apiece."""
    arrays = entry.arrays
    contents = [[key, array.dtype.name, array.shape] for key, array in arrays.items()]
    index = json.dumps({"note": entry.note, "contents": contents})
    pieces = [np.ravel(array).view(np.uint8) for array in arrays.values()]
    payload = np.concatenate([np.zeros(0, np.uint8), *pieces])
    remove_entry(path)
    zarr.create_array(
        path,
        data=payload,
        chunks=(int(np.clip(payload.size, 1, _CHUNK_BYTES)),),
        compressors=None,
        dimension_names=[f"{path.name}_byte"],
        zarr_format=3,
        attributes={"index": index, "crc32": _checksum(index, payload)},
        config={"write_empty_chunks": True},
    )
    sync_tree(path)


def read_entry(path: Path) -> Entry | None:
    """The entry, or ``None`` if it is missing, half written or damaged."""
    try:
        stored = zarr.open_array(path, mode="r", zarr_format=3)
        index, payload = str(stored.attrs["index"]), np.asarray(stored[:])
        if stored.attrs["crc32"] != _checksum(index, payload):
            return None
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None
    described = json.loads(index)
    arrays, start = {}, 0
    for key, dtype, shape in described["contents"]:
        stop = start + math.prod(shape) * jnp.dtype(dtype).itemsize
        arrays[tuple(key)] = payload[start:stop].copy().view(dtype).reshape(shape)
        start = stop
    return Entry(described["note"], arrays)


def remove_entry(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def numbered(folder: Path, prefix: str) -> list[int]:
    """The numbers of the entries called ``<prefix>_<number>``, in order."""
    ends = (path.name.removeprefix(f"{prefix}_") for path in folder.glob(f"{prefix}_*"))
    return sorted(int(end) for end in ends if end.isdigit())


def _checksum(index: str, payload: np.ndarray) -> int:
    return zlib.crc32(payload.data, zlib.crc32(index.encode()))


def flatten(prefix: Key, groups: Groups) -> dict[Key, np.ndarray]:
    return {(*prefix, g, name): x for g, arrays in groups.items() for name, x in arrays.items()}


def nest(prefix: Key, entry: Entry) -> Groups:
    groups: Groups = {}
    for key, array in entry.arrays.items():
        if key[: len(prefix)] == prefix:
            groups.setdefault(str(key[-2]), {})[str(key[-1])] = array
    return groups
