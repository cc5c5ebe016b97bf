"""What is left when a checkpoint's files are damaged, or its folder goes."""

import errno
import os
import pickle
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import leapwatch as lw
from leapwatch._checkpoint import checkpoint, durable, files, stored_rows
from leapwatch._compat.arviz import groups_of
from leapwatch._record.disk import DiskArray
from leapwatch._record.layout import Variable
from leapwatch._trace.reader import read_record
from tests.checkpoint.runs import assert_same_trace, run
from tests.models.small import assert_identical
from tests.models.traces import text

pytestmark = pytest.mark.usefixtures("short_chunks")


def reverse(file):
    file.write_bytes(file.read_bytes()[::-1])


@pytest.fixture(scope="module")
def short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_rows, "_CHUNK_ROWS", 6)
        yield


@pytest.fixture(scope="module")
def originals(short_chunks, tmp_path_factory):
    """A run of 15 draws a chain when its first chain had 7 to 9, and when it had finished."""
    folder = tmp_path_factory.mktemp("stores")
    run(folder / "paused", stop_at=45, chain_method="sequential")
    run(shutil.copytree(folder / "paused", folder / "finished"))
    return folder


@pytest.fixture
def paused(originals, tmp_path):
    return shutil.copytree(originals / "paused", tmp_path / "run")


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "run")


def test_loaded_draws_outlive_their_folder(finished, unbroken, monkeypatch):
    monkeypatch.setattr(stored_rows, "MOST_HELD_BYTES", 0)
    loaded = run(finished)
    assert isinstance(loaded._run.record().arrays["draws"]["loc"], DiskArray)
    shutil.rmtree(finished)
    assert_same_trace(lw.to_arviz(loaded), lw.to_arviz(unbroken))
    assert_identical(pickle.loads(pickle.dumps(loaded._run.results())), loaded._run.results())


def test_a_folder_that_goes_in_mid_run_costs_no_draw(paused, unbroken, held, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: True)
    with pytest.warns(UserWarning, match="moved, deleted or replaced"):
        mcmc = run(paused, callbacks=[lambda _: shutil.rmtree(paused, ignore_errors=True)])
    assert_identical(mcmc.get_samples(), unbroken.get_samples())
    assert not paused.exists()


def test_without_room_for_a_copy_the_draws_stay_in_memory(paused, unbroken, monkeypatch):
    def refuse(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stored_rows, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.warns(UserWarning, match="stay in memory. Set TMPDIR"):
        mcmc = run(paused)
    assert_identical(mcmc.get_samples(), unbroken.get_samples())
    assert_same_trace(lw.open_trace(paused), lw.to_arviz(unbroken))


def test_a_chunk_that_is_damaged_in_mid_run_is_written_anew(paused, unbroken, monkeypatch):
    def damage(progress):
        (paused / "posterior/loc/c.0.1").write_bytes(b"torn")
        (paused / "posterior/scale/c.0.1").unlink(missing_ok=True)

    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: False)
    run(paused, callbacks=[damage])
    assert_same_trace(lw.open_trace(paused), lw.to_arviz(unbroken))


@pytest.mark.parametrize(
    ("damage", "array"),
    [
        (reverse, "posterior/loc"),
        (Path.unlink, "gradients/scale"),
        (lambda file: file.write_bytes(b""), "sample_stats/n_gradients"),
        (reverse, "sample_stats/diverging"),
    ],
)
def test_a_damaged_chunk_is_named_and_all_else_is_read(finished, held, damage, array):
    expected = groups_of(lw.open_trace(finished))
    damage(finished / array / "c.1.1")
    with pytest.warns(UserWarning, match=rf"{array}/c\.1\.1\. .*chain 1, draws 6 to 11"):
        trace = lw.open_trace(finished)
    group, name = array.split("/")
    lost = expected[group][name].astype(float)
    lost[1, 6:12] = np.nan
    expected[group] = expected[group].assign({name: lost})
    for group, found in groups_of(trace).items():
        assert found.equals(expected[group]), group


def test_a_diagnosis_lacks_only_the_lost_draws_and_names_the_file(finished, unbroken, held):
    reverse(finished / "posterior/loc/c.1.1")
    reverse(finished / "sample_stats/perf_counter_diff/c.0.0")
    with pytest.warns(UserWarning, match="Damaged or missing"):
        sources = [read_record(finished), lw.open_trace(finished), run(finished)]
    expected = np.delete(unbroken.get_samples(chain=1)["scale"], slice(6, 12))
    for source in sources:
        record = read_record(source)
        assert record.lengths == [15, 9]
        np.testing.assert_array_equal(record.rows(1)["draws"]["scale"], expected)
        report = lw.diagnose(record)
        assert report.trustworthy is None
        assert "posterior/loc/c.1.1" in text(report)


def test_a_run_goes_on_past_damage_and_never_takes_the_gap_for_draws(paused, unbroken, held):
    arrays = ("posterior/loc", "sample_stats/n_gradients", "sample_stats/perf_counter_diff")
    saved = read_record(paused).lengths[0]
    for array in arrays:
        (paused / array / "c.0.1").unlink()
    with pytest.warns(UserWarning, match=r"loc/c\.0\.1"):
        resumed, stored = run(paused), lw.open_trace(paused)
    assert_identical(resumed.last_state, unbroken.last_state)
    assert resumed.timing.gradient.seconds > 0
    whole = lw.to_arviz(unbroken)
    for trace in (lw.to_arviz(resumed), stored):
        for group, name in (("posterior", "loc"), ("sample_stats", "n_gradients")):
            expected = whole[group][name].values.astype(float)
            expected[0, 6:saved] = np.nan
            np.testing.assert_array_equal(trace[group][name], expected)
    with pytest.raises(ValueError, match="has lost sample_stats/"):
        lw.replay(resumed, draw=0)


def test_a_damaged_last_state_hides_no_draw(finished, unbroken):
    last = max(finished.glob("sampler_state/state_*"), key=lambda p: int(p.name.split("_")[1]))
    reverse(last / "c" / "0")
    with pytest.warns(UserWarning, match=f"{last.name} is damaged"):
        assert lw.open_trace(finished).posterior.equals(lw.to_arviz(unbroken).posterior)
    with pytest.warns(UserWarning, match=f"{last.name} is damaged"):
        assert_identical(run(finished).get_samples(), unbroken.get_samples())


def test_damaged_observations_cost_no_draw(finished, unbroken):
    reverse(finished / "observed_data/y/c.0")
    with pytest.warns(UserWarning, match="observed_data/y is damaged"):
        assert lw.open_trace(finished).posterior.equals(lw.to_arviz(unbroken).posterior)


def declared(folder, name, avoids_devices=False):
    trace = files.TraceFiles(folder, ignores_case=False, avoids_devices=avoids_devices)
    variable = Variable("posterior", name, {}, {})
    return trace, trace.declare(variable, (1, 4), np.dtype(float), (1, 2))


PIPELINES = [name for name in dir(zarr.core.codec_pipeline) if name.endswith("dCodecPipeline")]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_every_pipeline_of_zarrs_syncs_and_misses_no_lost_chunk(pipeline, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        trace, path = declared(tmp_path, "x")
        trace.array(path, writes=True)[:, :2] = 1.0
        with pytest.raises(FileNotFoundError, match=r"c\.0\.1"):
            trace.array(path)[:, :]
    expected = [tmp_path, tmp_path / "posterior", tmp_path / path / "c.0.0", tmp_path / path]
    assert [status.st_ino for status in synced] == [each.stat().st_ino for each in expected]


def test_a_rename_is_tried_again_and_a_folder_need_not_sync(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError("in use")] * 2

    def busy(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(Path, "replace", busy)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    durable.replace_file(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("site", "folder"),
    [("aux", "aux_"), ("CON.x", "CON_.x"), ("com1", "com1_"), ("const", "const")],
)
def test_on_windows_no_folder_has_a_devices_name(tmp_path, site, folder):
    assert declared(tmp_path, site, avoids_devices=True)[1] == f"posterior/{folder}"
    assert declared(tmp_path, site)[1] == f"posterior/{site}"
