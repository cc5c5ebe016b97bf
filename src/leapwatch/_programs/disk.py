"""Keeps executables between processes. Whatever goes wrong here costs only the time to compile."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import stat
import tempfile
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from leapwatch._compat.jax import compiler_identity

_log = logging.getLogger("leapwatch")

VARIABLE = "LEAPWATCH_CACHE"
_MOST_BYTES = 500_000_000
# The folder may hold files that are not ours, and those are never deleted.
_OURS = re.compile(r"[0-9a-f]{64}\.program(\.\w+)?")
_DIGEST_BYTES = 32


def folder() -> Path | None:
    """Where the programs are kept, if anywhere."""
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == "off":
        return None
    home = os.path.expanduser(chosen) or platformdirs.user_cache_dir("leapwatch")
    # In a container the user may have no home.
    return None if home.startswith("~") else Path(home, "programs")


def setting(device: Any) -> str:
    """All else that decides an executable: the compiler, the machine, and our own code."""
    return f"{_own_code()} {jax.__version__} {compiler_identity(device)} {jax.config.values}"


def load(key: str, device: Any, inputs: int, outputs: int) -> jax.stages.Compiled | None:
    """The executable of this many flat inputs and outputs, if a whole one was kept."""
    if not (home := folder()):
        return None
    file = home / f"{key}.program"
    try:
        with file.open("rb") as stream:
            _require_private(home.stat(), os.fstat(stream.fileno()))
            content = stream.read()
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != _digest(key, payload):
            raise ValueError("it is damaged")
        trees = jax.tree.structure(((0,) * inputs, {})), jax.tree.structure([0] * outputs)
        executable = deserialize_and_load(payload, *trees, device.client, [device])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, pickle.PickleError, jax.errors.JaxRuntimeError) as error:
        _log.info("%s is not used: %s", file, error)
        return None
    # The time says which files were used last. In a read-only folder none is deleted anyway.
    with contextlib.suppress(OSError):
        os.utime(file)
    return executable


def holds(key: str) -> bool:
    home = folder()
    return home is not None and os.path.isfile(home / f"{key}.program")


def save(key: str, executable: jax.stages.Compiled) -> None:
    if not (home := folder()):
        return
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(home.stat())
        payload = serialize(executable)[0]
        # Another process sees the whole file or none of it.
        descriptor, partial = tempfile.mkstemp(dir=home, prefix=f"{key}.program.")
        try:
            with open(descriptor, "wb") as stream:
                stream.write(_digest(key, payload) + payload)
            os.replace(partial, home / f"{key}.program")
        finally:
            Path(partial).unlink(missing_ok=True)
        _trim(home)
    except (OSError, ValueError, pickle.PickleError, jax.errors.JaxRuntimeError) as error:
        _log.info("A compiled program is not kept in %s: %s", home, error)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _require_private(*statuses: os.stat_result) -> None:
    """Loading a program runs it, so nobody else may have been able to write one."""
    for status in statuses if os.name == "posix" else ():
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users can write there")


def _trim(home: Path) -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    found = []
    for file in home.iterdir():
        # Another process may be deleting too.
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(file.name):
                status = file.stat()
                found.append((status.st_mtime, status.st_size, file))
    total = 0
    for _, size, file in sorted(found, reverse=True):
        total += size
        if total > _MOST_BYTES:
            file.unlink(missing_ok=True)


@functools.cache
def _own_code() -> str:
    files = sorted(Path(__file__).parent.glob("*.py*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
