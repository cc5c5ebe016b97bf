"""Keeps a run on disk: decides whether a store is this run's, and when to save."""

import dataclasses
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock, Timeout

from leapwatch._backends.numpyro.start import Request
from leapwatch._checkpoint import identity, store
from leapwatch._checkpoint.behaviour import differs_at_draws, first_step
from leapwatch._checkpoint.identity import OtherRun
from leapwatch._checkpoint.stored_rows import MOST_HELD_BYTES
from leapwatch._checkpoint.stored_run import StoredRun
from leapwatch._compat.numpyro import model_of
from leapwatch._driver.launch import Job
from leapwatch._driver.state import RunState, Schedule
from leapwatch._model.sites import dims_of
from leapwatch._model.translated import translation_of
from leapwatch._model.trees import host_leaves, rebuild
from leapwatch._report.phrases import listed
from leapwatch._timing import clock
from leapwatch._types import Options
from leapwatch._warmup.stored import current_leaves
from leapwatch._wrapper.wrapper import tracing

_MIN_INTERVAL, _MAX_INTERVAL = 1.0, 30.0
# Saves may take up this share of the time, and an interval may be this share of the run so far.
_SHARE = 0.03
_RESUMED = ("rows", "tallies", "latest", "running_seconds", "postprocess_seconds", "lost")


class Checkpoint:
    """The checkpoint of one call of ``run`` or ``warmup``. Making one writes nothing."""

    def __init__(self, path: Path, request: Request, schedule: Schedule, settings: Options) -> None:
        self.path, self._request, self._schedule = path, request, schedule
        with tracing():
            self._identity, self._sites = identity.identify(request, settings)
        self._lock = FileLock(path / store.LOCK_NAME, blocking=False)
        self._writes = self._failing = self._read_only = self._is_superseded = False
        self._saved_at: tuple[object, ...] = ()
        self._due = 0.0
        self._stored = self._find_own_run()

    def claim(self) -> None:
        """Take the lock, or say why this path will not do. A finished run needs only reading."""
        if self._lock.is_locked or self._read_only:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(suffix=".partial", dir=self.path).close()
            self._lock.acquire()
        except Timeout:
            raise RuntimeError(
                f"Another run is writing to {self.path}. Stop it, or choose another path; "
                "leapwatch.open_trace can read the store meanwhile. If no run is alive, the lock "
                f"is stale or this file system has none: delete {self.path / store.LOCK_NAME}, or "
                "else use a local disk."
            ) from None
        except (OSError, NotImplementedError) as error:
            stored, samples = self._stored, self._schedule.samples
            self._read_only = bool(
                stored and stored.finished and stored.schedule.samples == samples
            )
            if not self._read_only:
                raise OSError(
                    f"Cannot keep a checkpoint at {self.path}: {error}. Choose a folder that you "
                    "may write to, on a file system that has locks, such as a local disk."
                ) from error

    def attach(self, run: RunState, job: Job, writes: bool) -> str:
        """Fill the run's state with what was saved before, and say in a sentence what that was."""
        if writes:
            self.claim()
        with tracing():
            self._identity["step"] = first_step(self._request.kernel, job)
        self._stored = self._find_own_run()
        self._writes = writes and not self._read_only and not self._is_superseded
        if self._stored is None or not self._resume(self._stored, run):
            return f"Saving to the checkpoint {self.path}."
        if run.finished:
            return f"Loading the finished run from the checkpoint {self.path}."
        done = listed(list(dict.fromkeys(f"{tally.iteration:,}" for tally in run.tallies)))
        return (
            f"Resuming from the checkpoint {self.path}, at iteration {done} of "
            f"{run.schedule.total:,}."
        )

    def _resume(self, stored: store.Stored, run: RunState) -> bool:
        saved = store.resumable(stored, run.schedule.samples)
        if saved.states:
            saved.states = current_leaves(run.states, saved.states)
            if [x.shape for x in saved.states] != [x.shape for x in host_leaves(run.states)]:
                raise ValueError(f"The sampler's state in {stored.folder} is of another shape.")
            run.states = rebuild(run.states, saved.states)
        elif not any(tally.iteration for tally in saved.tallies):
            return False
        elif not run.schedule.samples or run.schedule.samples != stored.schedule.samples:
            raise ValueError(f"{stored.folder} has lost the sampler's state, so it cannot go on.")
        vars(run).update({name: getattr(saved, name) for name in _RESUMED})
        run.schedule = dataclasses.replace(run.schedule, warmup=saved.schedule.warmup)
        run.states_lost = not saved.states
        with tracing():
            if cause := differs_at_draws(self._request, run):
                raise self._refusal(f"another model, or other data inside it: {cause}")
        if run.states_lost:
            warnings.warn(
                f"{self.path} has all its draws, but has lost the sampler's last state and mass "
                "matrix. last_state is None, so the run cannot be extended.",
                stacklevel=2,
            )
        then, now = stored.header.note["environment"], identity.environment()
        if changes := [f"{k} {then[k]} → {now[k]}" for k in now if then.get(k, now[k]) != now[k]]:
            warnings.warn(
                f"{self.path} was written in another environment ({', '.join(changes)}). The run "
                "goes on soundly, but its draws may not be those of an unbroken run, bit for bit.",
                stacklevel=2,
            )
        if isinstance(stored, StoredRun) and stored.is_shown:
            self._saved_at = _stage(run)
        return True

    def begin(self, run: RunState) -> None:
        """Make the store, now that the run's state knows its shapes."""
        request, lane = self._request, self._request.batch_size or 1
        if not self._writes:
            return
        if (runs := store.list_runs(self.path)) and not isinstance(runs[0], StoredRun):
            store.migrate(self.path, runs, lane)
            self._stored = self._find_own_run()
            if self._stored:
                self._stored.read(run.schedule.samples)
        if self._stored is None:
            translated = translation_of(model_of(request.kernel), request.arguments.kwargs)
            coords = translated.annotations.coords if translated else {}
            note = {
                "identity": self._identity,
                "environment": identity.environment(),
                "dims": {name: dims_of(site) for name, site in self._sites.items()},
                "coords": {dim: _labels(values) for dim, values in coords.items()},
                "lane": lane,
            }
            self._stored = store.add_run(self.path, run, note, self._observed())
        assert isinstance(self._stored, StoredRun)
        self._stored.store_observed(self._observed())
        if not any(tally.iteration for tally in run.tallies):
            self._stored.save(run)
        self._due = clock.now() + _MIN_INTERVAL

    def is_due(self, run: RunState) -> bool:
        if not self._writes or not isinstance(self._stored, StoredRun):
            return False
        is_full = not self._failing and self._stored.unsaved_bytes(run) > MOST_HELD_BYTES
        return is_full or clock.now() >= self._due

    def save(self, run: RunState) -> None:
        if (
            not self._writes
            or not isinstance(self._stored, StoredRun)
            or _stage(run) == self._saved_at
        ):
            return
        began = clock.now()
        try:
            self._stored.save(run)
        except OSError as error:
            if not self._failing:
                warnings.warn(
                    f"Could not write to {self.path}: {error}. The run goes on and keeps its "
                    "draws, and each later save tries to catch up.",
                    stacklevel=2,
                )
            self._failing, run.save_failure = True, str(error)
        else:
            self._failing, self._saved_at = False, _stage(run)
            run.save_failure = None
        wanted = max((clock.now() - began) / _SHARE, run.running_seconds * _SHARE)
        self._due = clock.now() + min(max(wanted, _MIN_INTERVAL), _MAX_INTERVAL)

    def close(self) -> None:
        self._lock.release()

    def _find_own_run(self) -> store.Stored | None:
        """The stored run that began from the same state as this one. Refuses any other run's."""
        runs, mine = store.list_runs(self.path), self._identity
        if not runs:
            return None
        own = next((r for r in runs if r.header.note["identity"]["start"] == mine["start"]), None)
        note, samples = (own or runs[0]).header.note, self._schedule.samples
        # A longer run that began as this one is kept, and gives the part that had finished.
        self._is_superseded = bool(own and samples < own.schedule.samples)
        if self._is_superseded and isinstance(own, StoredRun):
            own = own.as_finished(samples) or own
        if own:
            cause = identity.difference(note["identity"], mine) or self._other_length(own.schedule)
        elif mine["start"] is None:
            cause = "a post_warmup_state, while this run starts afresh"
        else:
            cause = None
        is_alike = note["environment"] == identity.environment()
        if cause := cause or identity.model_difference(note["identity"], mine, is_alike, bool(own)):
            raise self._refusal(cause)
        return own

    def _other_length(self, then: Schedule) -> str | None:
        now = self._schedule
        cause = f"other settings: num_samples was {then.samples} and is now {now.samples}"
        if bool(now.samples) != bool(then.samples):
            return cause
        if now.samples < then.samples:
            return f"{cause}. To go on with it or load it, ask for at least {then.samples}"
        if left := (now.samples - then.samples) % now.thinning:
            # Thinning drops what is left over from the front, so it would keep other draws.
            return (
                f"{cause}. To lengthen it, add a multiple of thinning, as in "
                f"{now.samples - left + now.thinning}"
            )
        return None

    def _refusal(self, cause: str) -> OtherRun:
        error = OtherRun(
            f"The checkpoint at {self.path} is from a run with {cause}. It was left "
            "untouched. To start anew, choose another path or delete it."
        )
        error.path, error.cause = self.path, cause
        return error

    def _observed(self) -> dict[str, np.ndarray]:
        values = {k: site["value"] for k, site in self._sites.items() if site.get("is_observed")}
        return {
            name: np.asarray(value)
            for name, value in values.items()
            if not isinstance(value, jax.Array) or value.is_fully_addressable
        }


def _labels(values: object) -> list[object]:
    labels = np.asarray(values)
    return (labels if labels.dtype.kind in "biuf" else labels.astype(str)).tolist()


def _stage(run: RunState) -> tuple[object, ...]:
    return run.stop_reason, *(tally.iteration for tally in run.tallies)
