"""`ScratchFile`: where a long run keeps its own copy of its rows, in place of memory."""

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from functools import cached_property
from typing import IO

from zarr.abc.buffer import Buffer
from zarr.buffer import default_buffer_prototype


class ScratchFile(MutableMapping[str, Buffer]):
    """Uncompressed zarr chunks, each of which keeps its size, in one temporary file.

    The file has no name. So nothing can delete it while it is in use, and even a killed process
    leaves nothing behind.
    """

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        self._end, self._lock = 0, threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        return file

    def __getitem__(self, key: str) -> Buffer:
        offset, size = self._places[key]
        # Forked processes share the file's position, and a mapping does not use it.
        with mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset) as chunk:
            return default_buffer_prototype().buffer.from_bytes(chunk.read())

    def __setitem__(self, key: str, value: Buffer) -> None:
        with self._lock:
            offset, size = self._places.get(key, (self._end, len(value)))
            self._file.seek(offset)
            if self._file.write(value.to_bytes()) < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._places[key] = offset, size
            padding = -size % mmap.ALLOCATIONGRANULARITY
            self._end = max(self._end, offset + size + padding)

    def __delitem__(self, key: str) -> None:
        del self._places[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
