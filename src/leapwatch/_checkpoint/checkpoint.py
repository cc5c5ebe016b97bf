"""Keeps a run on disk: decides whether a store is this run's, and when to save."""

import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock, Timeout

from leapwatch._checkpoint.identity import difference, environment, model_difference
from leapwatch._checkpoint.store import LOCK_NAME, StoredRun, list_runs
from leapwatch._driver.recording import Recording
from leapwatch._model.sites import dims_of
from leapwatch._timing import clock

_MIN_INTERVAL, _MAX_INTERVAL = 1.0, 30.0
# Saves may take up this share of the time, and an interval may be this share of the run so far.
_SHARE = 0.02
# How far the model's probed numbers may differ by rounding: in one environment, and across two.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-5, 1e-3


class Checkpoint:
    """The checkpoint of one call of ``run`` or ``warmup``. Making one writes nothing."""

    def __init__(self, path: Path, identity: dict[str, Any], sites: dict[str, Any]) -> None:
        self._path, self._identity, self._sites = path, identity, sites
        self._lock = FileLock(path / LOCK_NAME, blocking=False)
        self._stored: StoredRun | None = None
        self._writes = False
        self._failing = False
        self._saved_at: tuple[object, ...] = ()
        self._due = 0.0
        self._find_own_run()

    def attach(self, recording: Recording, writes: bool) -> None:
        """Fill the recording with what was saved before, if anything."""
        self._writes = writes
        if writes:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise RuntimeError(
                    f"Another run is writing to {self._path}. Stop it, or choose another path; "
                    "leapwatch.open_trace can read the store meanwhile."
                ) from None
        self._stored = self._find_own_run()
        if self._stored is None:
            return
        self._stored.resume(recording)
        recording.stop_reason = None
        self._saved_at = _stage(recording)
        then, now = self._stored.header.note["environment"], environment()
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
        if cause:
            raise ValueError(
                f"The checkpoint at {self._path} is from a run with {cause}. It was left "
                "untouched: delete it or choose another path to start anew."
            )
        return own

    def _observed(self) -> dict[str, np.ndarray]:
        values = {k: site["value"] for k, site in self._sites.items() if site.get("is_observed")}
        return {
            name: np.asarray(value)
            for name, value in values.items()
            if not isinstance(value, jax.Array) or value.is_fully_addressable
        }


def _stage(recording: Recording) -> tuple[object, ...]:
    return recording.stop_reason, *(tally.iteration for tally in recording.tallies)
