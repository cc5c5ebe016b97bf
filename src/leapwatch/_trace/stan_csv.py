"""One of the CSV files that CmdStan writes: a chain's draws, or its ``diagnostic_file``.

The format is in the CmdStan User's Guide, "Stan CSV File Format".
"""

import contextlib
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_SETTING = re.compile(r"#\s*(\w+)\s*=\s*(.*?)\s*(?:\(Default\))?$")
_ELAPSED = re.compile(r"([\d.e+-]+) seconds \((Warm-up|Sampling)\)")
_PHASES = {"Warm-up": "warmup", "Sampling": "sampling"}
_METRIC_ROW = re.compile(r"#\s*[\d.-][\d.e+, -]*$")
_START = re.compile(r'[\s"]*(lp__|#\s*stan_version)')
# A row that names the sampler's columns, or CmdStan's first comment. stansummary's table has
# neither.
_MENTION = re.compile(
    r"lp__.*accept_stat__|accept_stat__.*lp__|^\W*lp__\W+[a-z]|stan_version_major"
)
_LINES_SEARCHED, _LONGEST_SEARCHED = 200, 10_000


class OtherMethod(ValueError):
    """The file is CmdStan's, but holds no Markov chain."""


@dataclass
class StanCsv:
    """As much as has been written.

    Attributes:
        settings: From the comments. Where two share a name, as ``file`` does, the first.
        metric: The inverse mass matrix: one row if it is diagonal.
        seconds: By phase, once the chain has ended.
        adapted_at: How many rows come before the comment that ends warmup.
    """

    path: Path
    settings: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    rows: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    metric: list[np.ndarray] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    adapted_at: int | None = None

    def number(self, name: str, default: float) -> float:
        try:
            return float(self.settings.get(name, default))
        except ValueError:
            raise ValueError(f"{self.path} is damaged: its {name} is not a number.") from None

    @property
    def thinning(self) -> int:
        return max(int(self.number("thin", 1)), 1)

    @property
    def stat_count(self) -> int:
        """Stan keeps names that end in two underscores for the sampler."""
        return sum(name.endswith("__") for name in self.columns)

    @property
    def is_diagnostic(self) -> bool:
        """Such a file has each parameter, then its momentum, then its gradient."""
        names = self.columns[self.stat_count :]
        own = names[: len(names) // 3]
        return bool(own) and names == [lead + name for lead in ("", "p_", "g_") for name in own]

    @property
    def warmup_rows(self) -> int:
        if self.adapted_at is not None:
            return self.adapted_at
        saved = self.settings.get("save_warmup") in ("1", "true")
        return min(saved * math.ceil(self.number("num_warmup", 0) / self.thinning), len(self.rows))

    @property
    def draws(self) -> int:
        return len(self.rows) - self.warmup_rows

    @property
    def planned_draws(self) -> int:
        return math.ceil(self.number("num_samples", self.draws * self.thinning) / self.thinning)


def starts_as_stan_csv(path: Path) -> bool:
    """The test for a file of any name, which may be a script or a log."""
    with path.open("rb") as file:
        return bool(_START.match(_letters(file.read(200))))


def mentions_stan_columns(path: Path) -> bool:
    """The test for a table, which may have a title, an index or another encoding by now.

    An empty file passes, since that is what a chain leaves if it fails at once.
    """
    with _opened(path) as file:
        lines = [file.readline(_LONGEST_SEARCHED) for _ in range(_LINES_SEARCHED)]
    return not lines[0] or any(_MENTION.search(_letters(line)) for line in lines)


def _letters(content: bytes) -> str:
    """Its ASCII characters, which are the same in UTF-16 apart from the zeros."""
    return content.replace(b"\0", b"").decode("ascii", errors="ignore")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error


def read_stan_csv(path: Path) -> StanCsv:
    file = StanCsv(path)
    rows: list[np.ndarray] = []
    # Only the paths in its comments can be other than ASCII.
    with _opened(path) as content, io.TextIOWrapper(content, "utf-8-sig", "replace") as lines:
        for number, raw in enumerate(lines, 1):
            # A last line with no end is still being written, and may stop within a number.
            if not raw.endswith("\n") or not (line := raw.replace('"', "").strip().rstrip(",")):
                continue
            if line.startswith("#"):
                _read_comment(file, line, number, len(rows))
            elif file.columns:
                rows.append(_numbers(line, path, number, len(file.columns)))
            else:
                file.columns = [name.strip() for name in line.split(",")]
                _check_header(file)
    if not file.columns:
        _check_header(file)
    file.rows = np.array(rows).reshape(len(rows), len(file.columns))
    if file.draws > file.planned_draws or (file.seconds and file.draws < file.planned_draws):
        raise ValueError(
            f"{path} is damaged: it has {file.draws:,} draws, and its comments say "
            f"{file.planned_draws:,}."
        )
    return file


def _read_comment(file: StanCsv, line: str, number: int, rows: int) -> None:
    if not file.columns:
        if setting := _SETTING.match(line):
            file.settings.setdefault(*setting.groups())
    elif "Adaptation terminated" in line:
        file.adapted_at = rows
    elif elapsed := _ELAPSED.search(line):
        file.seconds[_PHASES[elapsed[2]]] = float(_numbers(elapsed[1], file.path, number, 1)[0])
    elif _METRIC_ROW.match(line):
        size = len(file.metric[0]) if file.metric else line.count(",") + 1
        file.metric.append(_numbers(line[1:], file.path, number, size))


def _check_header(file: StanCsv) -> None:
    method = file.settings.get("method", "sample")
    if method != "sample":
        raise OtherMethod(
            f"{file.path} is from CmdStan's method {method!r}. Only 'sample' makes Markov chains."
        )
    if file.columns[:2] != ["lp__", "accept_stat__"]:
        raise ValueError(
            f"{file.path} is not a chain as CmdStan writes it: that is UTF-8 text with a line of "
            "column names that starts 'lp__,accept_stat__'. Restore the original, or pass "
            "only the other files."
        )
    if "stepsize__" not in file.columns:
        raise OtherMethod(f"{file.path} is from fixed_param, which makes no Markov chain.")
    if len(set(file.columns)) < len(file.columns) or not all(file.columns):
        raise ValueError(f"{file.path} is damaged: a column's name is blank or comes twice.")


def _numbers(line: str, path: Path, number: int, size: int) -> np.ndarray:
    values = line.split(",")
    if len(values) != size:
        raise ValueError(f"{path} is damaged: line {number} has {len(values)} values, not {size}.")
    try:
        return np.array(values, float)
    except ValueError as error:
        raise ValueError(f"{path} is damaged at line {number}: {error!s:.80}.") from None
