"""`TraceFiles`: a zarr trace that grows, and that any reader sees whole at every moment.

Readers learn each array's shape from the consolidated metadata, which is one file. So rows can be
written beyond that shape unseen, and replacing the file shows them all at once.
"""

import asyncio
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, MemoryStore, StorePath

from leapwatch._checkpoint.durable import replace_file
from leapwatch._checkpoint.scratch import ScratchFile
from leapwatch._record.layout import Variable
from leapwatch._types import Index, Options

# A save rewrites each array's last chunk, and a diagnosis reads all draws of a chunk's columns.
_CHUNK_BYTES, _MOST_ROWS, _MOST_COLUMNS = 2**19, 4096, 512
_STATIC_COLUMNS = 2**22
_UNSAFE_HERE = ':*?"<>|' if os.name == "nt" else ""
_UNSAFE = re.compile(rf"[\\\x00-\x1f{_UNSAFE_HERE}]|^\.*$|^zarr\.json$")
# Windows keeps these names for devices, whatever follows a dot.
_DEVICE = re.compile(r"^(con|prn|aux|nul|com[0-9]|lpt[0-9])(?= *(\.|$))", re.IGNORECASE)
_LONGEST_NAME = 200


class _Folder(LocalStore):
    """zarr's own store does not sync what it writes, and reads a missing chunk as its fill value.

    Which pair of methods zarr calls depends on its configuration.
    """

    def get_sync(self, key: str, *args: Any, **kwargs: Any) -> Any:
        # zarr would merge new rows into the old chunk, and we write each chunk whole.
        if not self.read_only:
            return None
        return default_buffer_prototype().buffer.from_bytes((self.root / key).read_bytes())

    def set_sync(self, key: str, value: Any) -> None:
        replace_file(self.root / key, value.to_bytes())

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(self.get_sync, key)

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self.set_sync, key, value)


class TraceFiles:
    """The arrays of one run. Declaring one writes nothing."""

    def __init__(self, folder: Path, ignores_case: bool, avoids_devices: bool) -> None:
        self._folder = folder
        self._ignores_case, self._avoids_devices = ignores_case, avoids_devices
        self._scratch = MemoryStore(ScratchFile())
        self._nodes: dict[str, Options] = {}
        self._paths: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()
        self._unwritten: dict[str, np.ndarray] = {}
        self._shown: dict[str, Options] = {}
        self._numbered: dict[str, int] = {}
        self._handles: dict[tuple[str, bool], Any] = {}

    def declare(self, variable: Variable, shape: Index, dtype: np.dtype, lead: Index = ()) -> str:
        """Give its path. With ``lead``, their chunks, ``shape`` starts with chain and draw."""
        group, axes = variable.group, dict(variable.axes)
        extra = ("chain", "draw")[: len(shape) - len(axes)]
        if extra:
            axes = {"chain": np.arange(shape[0]), **axes}
        for dim, labels in axes.items():
            if (group, dim) not in self._paths:
                labels = labels if labels.dtype.kind in "biuf" else labels.astype(str)
                self.fill(self._add(group, dim, labels.shape, labels.dtype, [dim]), labels)
        if lead and (group, "draw") not in self._paths:
            self._add(group, "draw", shape[1:2], np.dtype(int), ["draw"], (_MOST_ROWS,))
        chunks = None
        if lead:
            across = _chunks(shape[2:], _MOST_COLUMNS)
            rows = _CHUNK_BYTES // (lead[0] * math.prod(across) * dtype.itemsize)
            chunks = (lead[0], int(np.clip(rows, 1, lead[1])), *across)
        dims = [*extra, *variable.axes]
        return self._add(group, variable.name, shape, dtype, dims, chunks, variable.attrs)

    def fill(self, path: str, values: np.ndarray) -> None:
        """Set the whole of an array that has no draws. It is written at the next save."""
        self._unwritten[path] = values

    def write_filled(self) -> None:
        for path, values in list(self._unwritten.items()):
            self.array(path, writes=True)[...] = values
            del self._unwritten[path]

    def array(self, path: str, writes: bool = False) -> Any:
        """A zarr array with room for every row."""
        if (path, writes) not in self._handles:
            store = _Folder(self._folder, read_only=not writes)
            self._handles[path, writes] = _open_array(self._nodes[path], store, path)
        return self._handles[path, writes]

    def scratch_array(self, path: str, dtype: np.dtype) -> Any:
        """An empty zarr array like that one, which does not depend on the folder."""
        node = self._nodes[path]
        node = node | _element_type(dtype) | {"codecs": node["codecs"][:1]}
        return _open_array(node, self._scratch, path)

    def show(self, draws: Mapping[str, int], attrs: Mapping[str, Options]) -> None:
        """Show readers so many draws of each group. ``attrs`` has each group's, and the root's."""
        self.write_filled()
        nodes = {group: group_node(own) for group, own in attrs.items() if group}
        for path, node in sorted(self._nodes.items(), key=lambda item: item[0].split("/")):
            group, dims = path.partition("/")[0], node["dimension_names"]
            sizes = zip(dims, node["shape"], strict=True)
            nodes[path] = node | {"shape": [draws[group] if d == "draw" else n for d, n in sizes]}
            if dims == ["draw"] and draws[group] > (done := self._numbered.get(path, 0)):
                start = done - done % _MOST_ROWS
                stop = min(draws[group] + _MOST_ROWS, node["shape"][0])
                self.array(path, writes=True)[start:stop] = np.arange(start, stop)
                self._numbered[path] = stop
        # These serve only a reader that ignores the consolidated copy, and each save renews them.
        for path, node in nodes.items():
            if self._shown.get(path) != node:
                replace_file(self._folder / path / "zarr.json", to_json(node), sync=False)
        listed = {k: v | _listing({}) if "/" not in k else v for k, v in nodes.items()}
        replace_file(self._folder / "zarr.json", to_json(group_node(attrs[""]) | _listing(listed)))
        self._shown = nodes

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for group, _ in self._paths))

    def _add(
        self,
        group: str,
        name: str,
        shape: Index,
        dtype: np.dtype,
        dims: list[str],
        chunks: Index | None = None,
        attrs: Options | None = None,
    ) -> str:
        path = self._free_path(group, name)
        first = {"name": "bytes", "configuration": {"endian": "little"}}
        grid = {"chunk_shape": list(chunks or _chunks(shape, _STATIC_COLUMNS))}
        self._nodes[path] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(shape),
            **_element_type(dtype),
            "dimension_names": [self._free_path(group, dim).partition("/")[2] for dim in dims],
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [
                {"name": "vlen-utf8", "configuration": {}} if dtype.kind == "U" else first,
                {"name": "crc32c"},
            ],
            "attributes": attrs or {},
        }
        return path

    def _free_path(self, group: str, name: str) -> str:
        """A variable's name is its folder's, unless the file system cannot take that."""
        if (group, name) not in self._paths:
            safe = _UNSAFE.sub("_", name)
            if self._avoids_devices:
                safe = _DEVICE.sub(r"\1_", safe)
            short = safe.encode(errors="replace")[:_LONGEST_NAME]
            path = f"{group}/{short.decode(errors='ignore')}"
            while (key := path.casefold() if self._ignores_case else path) in self._taken:
                path += "_"
            self._taken.add(key)
            self._paths[group, name] = path
        return self._paths[group, name]


def _open_array(node: Options, store: Any, path: str) -> Any:
    config: Any = {"write_empty_chunks": True}
    metadata: Any = dict(node)
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store, path), config))


def _element_type(dtype: np.dtype) -> Options:
    return {
        "data_type": {"U": "string", "V": "float32"}.get(dtype.kind, dtype.name),
        "fill_value": {"b": False, "i": 0, "u": 0, "U": "", "c": [0, 0]}.get(dtype.kind, "NaN"),
    }


def _chunks(shape: Index, most: int) -> Index:
    """Whole axes from the last, so that a chunk's elements lie next to each other."""
    chunks: list[int] = []
    for size in reversed(shape):
        chunks.insert(0, max(min(size, most), 1))
        most //= max(size, 1)
    return tuple(chunks)


def group_node(attrs: Options) -> Options:
    return {"zarr_format": 3, "node_type": "group", "attributes": attrs}


def _listing(nodes: Options) -> Options:
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}
    }


def to_json(node: Options) -> bytes:
    return json.dumps(node, default=lambda value: value.tolist()).encode()
