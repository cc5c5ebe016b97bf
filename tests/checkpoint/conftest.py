import os
import shutil

import pytest

from leapwatch._checkpoint import checkpoint, stored_rows
from tests.checkpoint.runs import run


@pytest.fixture(scope="package", autouse=True)
def _no_waiting_for_the_disk():
    """Syncing is a third of these tests' time, and matters only in a power cut."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="package")
def unbroken():
    return run(None)


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    """A store of a run that was paused in sampling, and that saved after every chunk."""
    path = tmp_path_factory.mktemp("store") / "run.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: True)
        run(path, stop_at=45)
    return path


@pytest.fixture(params=["in memory", "on disk"])
def held(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(stored_rows, "MOST_HELD_BYTES", 0)


@pytest.fixture
def paused(original, tmp_path):
    return shutil.copytree(original, tmp_path / "données.zarr")
