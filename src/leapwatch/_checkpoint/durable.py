"""Writes that a crash or a power cut cannot undo, or leave half done."""

import errno
import os
import time
from pathlib import Path
from typing import Any

# Windows refuses to replace a file that a reader or a virus scanner has open.
_RETRY_SECONDS = (0.001, 0.01, 0.05, 0.25)


def replace_file(path: Path, content: Any, sync: bool = True) -> None:
    """Write all of it or nothing. With ``sync`` that holds through a power cut too."""
    _make_folder(path.parent)
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    _rename(partial, path)
    if sync:
        _sync_folder(path.parent)


def sync_tree(folder: Path) -> None:
    """Force a new folder to disk, with all that it holds."""
    for path in [*folder.rglob("*"), folder, folder.parent]:
        if path.is_dir():
            _sync_folder(path)
        else:
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _rename(source: Path, target: Path) -> None:
    for seconds in _RETRY_SECONDS:
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(seconds)
        else:
            return
    source.replace(target)


def _sync_folder(folder: Path) -> None:
    """A file's name is stored in its folder, so syncing the file does not keep it."""
    # Windows cannot open a folder.
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such operation.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
