"""Finds the user's own line in a stack that is mostly JAX's and NumPyro's."""

import dis
import inspect
import itertools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType

import jax
import numpyro
from jax.extend.core import JaxprEqn

from leapwatch._compat.jax import frames_of

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (
    *(str(Path(module.__file__ or "").parent) + os.sep for module in (jax, numpyro)),
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)
_RUN_THROUGH = ("jax", "numpyro", "funsor", "leapwatch", "pymc", "pytensor")
_LONGEST_EXPRESSION = 60


@dataclass(frozen=True)
class Place:
    """A line of the user's code, and the expression on it where the source can be read."""

    file: str
    line: int
    expression: str = ""

    @classmethod
    def at(cls, file: str, line: int) -> "Place":
        """A whole line."""
        text = linecache.getline(file, line).strip()
        if len(text) > _LONGEST_EXPRESSION:
            text = text[:_LONGEST_EXPRESSION] + "..."
        return cls(file, line, text)

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"`{self.expression}` ({self.location})" if self.expression else self.location


def place_of(equation: JaxprEqn) -> Place | None:
    """Where the user's code made a traced operation."""
    if scope := re.search(r"leapwatch_line_(\d+)_(\w+)", str(equation.source_info.name_stack)):
        return Place.at(os.fsdecode(bytes.fromhex(scope[2])), int(scope[1]))
    return first_place(frames_of(equation))


def line_scope(place: Place) -> str:
    """A name for ``jax.named_scope``, which ties operations to a line that is not on the stack."""
    return f"leapwatch_line_{place.line}_{os.fsencode(place.file).hex()}"


def calling_place() -> Place | None:
    """Where the user's code made the call that is running a handler of ours."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return first_place(itertools.dropwhile(lambda f: is_ours(f[0].co_filename), frames))


def first_place(frames: Iterable[tuple[CodeType, int]]) -> Place | None:
    """The innermost of the user's frames, or else of an installed package that holds the model."""
    installed = None
    for code, offset in frames:
        file = code.co_filename
        if is_ours(file):
            break  # Further out is whoever called us, not the model.
        if is_library(file):
            # The outermost is the package's model; those within are the libraries that it calls.
            if not installed or _package(installed.file) != _package(file):
                installed = _place(code, offset, file)
        # PyTensor writes the body of a loop to a temporary file.
        elif is_users(file) and code.co_name != "jax_funcified_fgraph":
            return _place(code, offset, file)
    return installed


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_jax(file: str) -> bool:
    return file.startswith(_LIBRARIES[0])


def is_users(file: str) -> bool:
    return not (_is_installed(file) or file.startswith((_OURS, *_LIBRARIES)))


def is_library(file: str) -> bool:
    """Whether this is an installed package other than those that every model runs through."""
    return _is_installed(file) and _package(file) not in _RUN_THROUGH


def is_in_loop(code: CodeType, offset: int) -> bool:
    """Whether a Python loop in this function holds the instruction."""
    return any(start <= offset <= end for start, end in _loops(code))


def _is_installed(file: str) -> bool:
    return bool(_package(file))


@lru_cache(maxsize=4096)
def _package(file: str) -> str:
    found = re.search(r"(?:site|dist)-packages[\\/]([^\\/]+)", file)
    return found[1] if found else ""


@lru_cache(maxsize=4096)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    jumps = (step for step in dis.get_instructions(code) if "BACKWARD" in step.opname)
    return [(jump.argval, jump.offset) for jump in jumps]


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
