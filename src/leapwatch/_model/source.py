"""Finds the user's own line in a stack that is mostly JAX's and NumPyro's."""

import inspect
import itertools
import linecache
import os
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType

import jax
import numpyro
from jax.extend.core import JaxprEqn

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (
    *(str(Path(module.__file__ or "").parent) + os.sep for module in (jax, numpyro)),
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)
_LONGEST_EXPRESSION = 60


@dataclass(frozen=True)
class Place:
    """A line of the user's code, and the expression on it where the source can be read."""

    file: str
    line: int
    expression: str = ""

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"`{self.expression}` ({self.location})" if self.expression else self.location


def place_of(equation: JaxprEqn) -> Place | None:
    """Where the user's code made a traced operation."""
    traceback = equation.source_info.traceback
    return first_place(zip(*traceback.raw_frames(), strict=True)) if traceback else None


def calling_place() -> Place | None:
    """Where the user's code made the call that is running a handler of ours."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return first_place(itertools.dropwhile(lambda f: f[0].co_filename.startswith(_OURS), frames))


def first_place(frames: Iterable[tuple[CodeType, int]]) -> Place | None:
    """The innermost of the user's frames, or else of an installed package that holds the model."""
    installed = None
    for code, offset in frames:
        file = code.co_filename
        if file.startswith(_OURS):
            break  # Further out is whoever called us, not the model.
        if "site-packages" in file:
            if not file.startswith(_LIBRARIES[:2]) and f"{os.sep}funsor{os.sep}" not in file:
                installed = installed or _place(code, offset, file)
        elif not file.startswith(_LIBRARIES):
            return _place(code, offset, file)
    return installed


# Code objects compare equal across files, so the file is part of the cache's key.
@lru_cache(maxsize=4096)
def _place(code: CodeType, offset: int, file: str) -> Place:
    # An instruction is two bytes long.
    line, last_line, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    line = line or code.co_firstlineno
    text = linecache.getline(file, line).encode()  # Columns count bytes.
    expression = text[start : end if last_line == line else None].decode(errors="ignore").strip()
    if last_line != line or len(expression) > _LONGEST_EXPRESSION:
        expression = expression and expression[:_LONGEST_EXPRESSION] + "..."
    return Place(file, line, expression)
