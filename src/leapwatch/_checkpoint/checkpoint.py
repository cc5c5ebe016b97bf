"""Keeps a run on disk: decides whether a store is this run's, and when to save."""

import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock, Timeout

from leapwatch._backends.numpyro.start import Request
from leapwatch._checkpoint.identity import (
    difference,
    environment,
    model_difference,
    program_difference,
)
from leapwatch._checkpoint.program import differs_at_draws
from leapwatch._checkpoint.store import LOCK_NAME, StoredRun, list_runs
from leapwatch._driver.recording import Recording
from leapwatch._model.sites import dims_of
from leapwatch._timing import clock
from leapwatch._types import Message, Options
from leapwatch._wrapper.wrapper import tracing

_MIN_INTERVAL, _MAX_INTERVAL = 1.0, 30.0
# Saves may take up this share of the time, and an interval may be this share of the run so far.
_SHARE = 0.02
# How far the model's probed numbers may differ by rounding: in one environment, and across two.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-5, 1e-3


class Checkpoint:
    """The checkpoint of one call of ``run`` or ``warmup``. Making one writes nothing."""

    def __init__(
        self, path: Path, request: Request, identity: Options, sites: dict[str, Message]
    ) -> None:
        self._path, self._request, self._identity, self._sites = path, request, identity, sites
        self._lock = FileLock(path / LOCK_NAME, blocking=False)
        self._writes = self._failing = self._read_only = False
        self._saved_at: tuple[object, ...] = ()
        self._due = 0.0
        self._stored = self._find_own_run()

    def claim(self) -> None:
        """Take the lock, or say why this path will not do. A finished run needs only reading."""
        if self._lock.is_locked or self._read_only:
            return
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(suffix=".partial", dir=self._path).close()
            self._lock.acquire()
        except Timeout:
            raise RuntimeError(
                f"Another run is writing to {self._path}. Stop it, or choose another path; "
                "leapwatch.open_trace can read the store meanwhile. If no run is alive, the lock "
                f"is stale or this file system has none: delete {self._path / LOCK_NAME}, or "
                "else use a local disk."
            ) from None
        except (OSError, NotImplementedError) as error:
            self._read_only = bool(self._stored and self._stored.finished)
            if not self._read_only:
                raise OSError(
                    f"Cannot keep a checkpoint at {self._path}: {error}. Choose a folder that you "
                    "may write to, on a file system that has locks, such as a local disk."
                ) from error

    def attach(self, recording: Recording, writes: bool) -> None:
        """Fill the recording with what was saved before, if anything."""
        if writes:
            self.claim()
        self._stored = self._find_own_run()
        if self._stored is not None:
            self._resume(self._stored, recording)
        self._writes = writes and not self._read_only

    def _resume(self, stored: StoredRun, recording: Recording) -> None:
        stored.resume(recording)
        if not self._is_comparable(stored.header.note):
            with tracing():
                if cause := differs_at_draws(self._request, recording):
                    raise self._refusal(f"another model, or other data inside it: {cause}")
        recording.stop_reason = None
        self._saved_at = _stage(recording)
        if recording.states_lost:
            warnings.warn(
                f"{self._path} has all its draws, but has lost the sampler's last state and mass "
                "matrix. last_state is None, so the run cannot be extended.",
                stacklevel=2,
            )
        then, now = stored.header.note["environment"], environment()
        if changes := [f"{k} {then[k]} → {now[k]}" for k in now if then.get(k, now[k]) != now[k]]:
            warnings.warn(
                f"{self._path} was written in another environment ({', '.join(changes)}). The run "
                "goes on soundly, but its draws may not be those of an unbroken run, bit for bit.",
                stacklevel=2,
            )

    def begin(self, recording: Recording) -> None:
        """Make the store, now that the recording knows its shapes."""
        self._due = clock.now() + _MIN_INTERVAL
        if self._writes and self._stored is None:
            dims = {name: dims_of(site) for name, site in self._sites.items()}
            note = {"identity": self._identity, "environment": environment(), "dims": dims}
            self._stored = StoredRun.create(self._path, recording, note, self._observed())

    @property
    def due(self) -> bool:
        return self._writes and clock.now() >= self._due

    def save(self, recording: Recording) -> None:
        if not self._writes or self._stored is None or _stage(recording) == self._saved_at:
            return
        began = clock.now()
        try:
            self._stored.save(recording)
        except OSError as error:
            if not self._failing:
                warnings.warn(
                    f"Could not write to {self._path}: {error}. The run goes on with its draws in "
                    "memory, and each later save tries to catch up.",
                    stacklevel=2,
                )
            self._failing = True
        else:
            self._failing, self._saved_at = False, _stage(recording)
        wanted = max((clock.now() - began) / _SHARE, recording.running_seconds * _SHARE)
        self._due = clock.now() + min(max(wanted, _MIN_INTERVAL), _MAX_INTERVAL)

    def close(self) -> None:
        self._lock.release()

    def _find_own_run(self) -> StoredRun | None:
        """The stored run that began from the same state as this one. Refuses any other run's."""
        runs, mine = list_runs(self._path), self._identity
        if not runs:
            return None
        own = next((r for r in runs if r.header.note["identity"]["start"] == mine["start"]), None)
        note = (own or runs[0]).header.note
        tolerance = _TOLERANCE if note["environment"] == environment() else _LOOSE_TOLERANCE
        if own:
            cause = difference(note["identity"], mine, tolerance)
        elif mine["start"] is None:
            cause = "a post_warmup_state, while this run starts afresh"
        else:
            cause = model_difference(note["identity"], mine, tolerance)
        if not cause and self._is_comparable(note):
            cause = program_difference(note["identity"], mine)
        if cause:
            raise self._refusal(cause)
        return own

    def _is_comparable(self, note: Options) -> bool:
        """Whether the same model must have traced to the same program as it does now."""
        then, now = note["identity"], self._identity
        alike = note["environment"] == environment() and then.get("traced as") == now["traced as"]
        return alike and all([*then["programs"].values(), *now["programs"].values()])

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"The checkpoint at {self._path} is from a run with {cause}. It was left "
            "untouched: delete it or choose another path to start anew."
        )

    def _observed(self) -> dict[str, np.ndarray]:
        values = {k: site["value"] for k, site in self._sites.items() if site.get("is_observed")}
        return {
            name: np.asarray(value)
            for name, value in values.items()
            if not isinstance(value, jax.Array) or value.is_fully_addressable
        }


def _stage(recording: Recording) -> tuple[object, ...]:
    return recording.stop_reason, *(tally.iteration for tally in recording.tallies)
