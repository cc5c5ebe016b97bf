"""Checkpoints: resuming, refusing, damage, and the stored format."""

import errno
import shutil
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._checkpoint import checkpoint, files, identity, stored_rows
from leapwatch._compat.arviz import groups_of
from leapwatch._record.disk import DiskArray
from tests import STORED
from tests.checkpoint.runs import assert_same_trace, contents, make, run
from tests.models.small import KEY, Y, assert_identical


@settings(max_examples=4)
@given(stops=st.lists(st.integers(1, 61), min_size=1, max_size=2))
def test_a_run_paused_anywhere_ends_as_an_unbroken_one(unbroken, tmp_path_factory, stops):
    path = tmp_path_factory.mktemp("store")
    for stop_at in sorted(stops):
        run(path, stop_at)
    resumed = run(str(path))
    assert resumed.stop_reason is None
    assert_identical(resumed.last_state, unbroken.last_state)
    assert_same_trace(lw.to_arviz(resumed), lw.to_arviz(unbroken))
    assert_same_trace(lw.open_trace(path), lw.to_arviz(unbroken))


def test_resuming_repeats_no_work_and_says_so(paused, capsys):
    heard = []
    run(paused, callbacks=[heard.append], progress_bar=True)
    assert min(progress.iteration for progress in heard) > 35
    said = " ".join(capsys.readouterr().err.split())
    assert f"Resuming from the checkpoint {paused}, at iteration 4" in said
    heard.clear()
    assert run(paused, callbacks=[heard.append]).get_samples()["loc"].shape == (30,)
    assert heard == []


def test_an_unfinished_store_opens_and_says_that_it_is(paused, unbroken):
    trace = lw.open_trace(paused)
    draws = trace.posterior.sizes["draw"]
    assert 0 < draws < 15
    assert trace.gradients.equals(lw.to_arviz(unbroken).gradients.isel(draw=slice(draws)))
    assert trace.sample_stats.attrs["stop_reason"] == "paused"


def test_warmup_and_then_run_share_a_store(tmp_path):
    results = []
    for path, stop_at in ((None, None), (tmp_path, 10), (tmp_path, None)):
        mcmc = make(path)
        mcmc.warmup(KEY, Y)
        mcmc._callbacks = make(None, stop_at)._callbacks
        mcmc.run(jax.random.key(1), Y)
        results.append(mcmc)
    assert results[1].stop_reason == "paused"
    assert_same_trace(lw.open_trace(tmp_path), lw.to_arviz(results[0]))


def wider(y):
    loc = numpyro.sample("loc", dist.Normal(0, 4))
    scale = numpyro.sample("scale", dist.Exponential(1))
    numpyro.deterministic("variance", scale**2)
    numpyro.sample("y", dist.Normal(loc, scale), obs=y)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": Y + 1e-3}, "other data: argument 0"),
        ({"key": jax.random.key(1)}, "another PRNG key"),
        ({"num_warmup": 31}, "num_warmup was 30 and is now 31"),
        ({"steps": 4}, "num_steps was 3 and is now 4"),
        ({"model": wider}, "another model.*'loc'"),
    ],
)
def test_another_runs_store_is_refused_with_the_cause_and_left_untouched(paused, change, cause):
    before = contents(paused)
    with pytest.raises(ValueError, match=cause):
        run(paused, **change)
    assert contents(paused) == before


def test_the_same_numbers_in_another_container_are_the_same_data(paused, unbroken):
    resumed = run(paused, data=jax.numpy.asarray(Y))
    # JAX 0.10 compiles the two kinds of constant differently, which can change the last bit.
    np.testing.assert_allclose(resumed.get_samples()["loc"], unbroken.get_samples()["loc"], 1e-4)
    if jax.__version_info__ >= (0, 12):
        assert_identical(resumed.get_samples(), unbroken.get_samples())


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(ValueError, match="not a leapwatch checkpoint"):
        run(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        lw.open_trace(tmp_path / "missing")


def test_two_runs_cannot_write_to_one_store(tmp_path):
    with pytest.raises(RuntimeError, match="Another run is writing"):
        run(tmp_path, callbacks=[lambda progress: run(tmp_path)])


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: bytes(len(data))])
def test_a_torn_last_save_loses_only_that_save(paused, unbroken, damage):
    last = max(paused.glob("sampler_state/state_*"), key=lambda p: int(p.name.split("_")[1]))
    for file, data in contents(last).items():
        if file.name != "zarr.json":
            file.write_bytes(damage(data))
    (paused / "zarr.json").write_bytes(damage((paused / "zarr.json").read_bytes()))
    assert lw.open_trace(paused).posterior.sizes["draw"] > 0
    heard = []
    assert_identical(run(paused, callbacks=[heard.append]).get_samples(), unbroken.get_samples())
    assert min(progress.iteration for progress in heard) > 30


def test_a_full_disk_warns_once_and_a_later_save_catches_up(tmp_path, held, monkeypatch):
    write, full = files.replace_file, []

    def write_unless_full(path, content, **options):
        if full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content, **options)

    def fill_disk(progress):
        full[:] = [True] if 20 <= progress.iteration < 50 else []

    monkeypatch.setattr(files, "replace_file", write_unless_full)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: True)
    with pytest.warns(UserWarning, match="No space left") as caught:
        run(tmp_path, callbacks=[fill_disk], num_chains=1)
    assert len(caught) == 1
    assert_same_trace(lw.open_trace(tmp_path), lw.to_arviz(run(None, num_chains=1)))


def test_a_save_rewrites_no_chunk_that_is_full(tmp_path, monkeypatch):
    written, write = [], files.replace_file
    monkeypatch.setattr(stored_rows, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: True)
    monkeypatch.setattr(
        files, "replace_file", lambda path, *a, **k: written.append(path) or write(path, *a, **k)
    )
    run(tmp_path, num_chains=1)
    rows = [int(p.name.split(".")[2]) for p in written if p.match("posterior/loc/c.*")]
    assert max(map(rows.count, rows)) <= 3
    assert set(rows) == {0, 1, 2, 3}
    assert len(list(tmp_path.glob("sampler_state/state_*"))) == 2


def opened(path, **options):
    return groups_of(xr.open_datatree(path, engine="zarr", **options))


@pytest.mark.parametrize("options", [{}, {"consolidated": False}])
@pytest.mark.filterwarnings("ignore:Object at .lock")
def test_a_store_is_an_ordinary_trace_that_shows_only_what_is_saved(paused, options):
    for _ in ("paused", "finished"):
        plain, ours = opened(paused, **options), groups_of(lw.open_trace(paused))
        assert {"posterior", "gradients", "sample_stats", "observed_data"} <= ours.keys()
        for name, group in ours.items():
            assert plain[name].equals(group), name
        run(paused)
    assert plain["posterior"].sizes["draw"] == 15


def test_a_larger_num_samples_goes_on_and_ends_as_one_unbroken_run(paused, held):
    run(paused)
    heard = []
    longer, whole = run(paused, num_samples=51, callbacks=[heard.append]), run(None, num_samples=51)
    assert min(progress.iteration for progress in heard) > 61
    assert_identical(longer.get_samples(), whole.get_samples())
    assert_identical(longer.last_state, whole.last_state)
    assert_same_trace(lw.open_trace(paused), lw.to_arviz(whole))
    with pytest.raises(ValueError, match=r"add a multiple of thinning, as in 61"):
        run(paused, num_samples=60)
    with pytest.raises(ValueError, match=r"was 51 and is now 41.*ask for at least 51"):
        run(paused, num_samples=41)


@pytest.mark.parametrize("stop_at", [70, None])
def test_a_finished_run_still_loads_after_it_was_lengthened(paused, unbroken, stop_at):
    run(paused)
    run(paused, stop_at, num_samples=51)
    before, heard = contents(paused), []
    loaded = run(paused, callbacks=[heard.append])
    assert (heard, loaded.stop_reason) == ([], None)
    assert_identical(loaded.last_state, unbroken.last_state)
    assert_same_trace(lw.to_arviz(loaded), lw.to_arviz(unbroken))
    assert contents(paused) == before


def awkward():
    for name in ("..", "zarr.json", "a\\b", "größe/2", "x" * 300, "X" * 300):
        numpyro.deterministic(name, numpyro.sample(f"_{name}", dist.Normal()) > 0)
    numpyro.sample("wide", dist.Normal(np.arange(3.0)[:, None], 1).expand([3, 5]))
    numpyro.deterministic("empty", jax.numpy.zeros(0))


@pytest.mark.parametrize("method", ["parallel", "vectorized"])
def test_a_run_left_on_disk_gives_what_one_in_memory_does(tmp_path, method, monkeypatch):
    monkeypatch.setattr(stored_rows, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(files, "_MOST_COLUMNS", 4)
    options = {"model": awkward, "num_samples": 120, "chain_method": method, "progress_rate": 50}
    runs = [make(path, **options) for path in (None, tmp_path / "run")]
    for mcmc in runs:
        mcmc.run(KEY)
    assert isinstance(runs[1]._run.record().arrays["draws"]["wide"], DiskArray)
    assert lw.gradient_summary(tmp_path / "run").equals(lw.gradient_summary(runs[0]))
    held, stored = (lw.diagnose(source) for source in (lw.to_arviz(runs[0]), tmp_path / "run"))
    assert (held.findings, held.trustworthy) == (stored.findings, stored.trustworthy)
    assert len(opened(tmp_path / "run")["posterior"]) == 14
    shutil.rmtree(tmp_path / "run")
    assert_identical(runs[1].get_samples(), runs[0].get_samples())
    assert_identical(runs[1].get_samples(chain=1), runs[0].get_samples(chain=1))


@pytest.mark.filterwarnings("ignore:.*written in another environment")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_opens_and_resumes(version, tmp_path):
    shutil.unpack_archive(STORED / f"checkpoint_format_{version}.zip", tmp_path)
    stored = lw.open_trace(tmp_path).posterior["loc"]
    assert stored.shape[1] > 0
    draws = run(tmp_path).get_samples(group_by_chain=True)["loc"]
    assert draws.shape == (2, 15)
    np.testing.assert_array_equal(draws[: len(stored), : stored.shape[1]], stored)
    np.testing.assert_array_equal(opened(tmp_path)["posterior"]["loc"], draws)
    np.testing.assert_array_equal(lw.open_trace(tmp_path).observed_data["y"], Y)
    assert not (tmp_path / "run_0").exists()


@pytest.mark.filterwarnings("ignore:.*written in another environment")
def test_a_migration_that_is_cut_short_leaves_format_1_as_it_was(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "checkpoint_format_1.zip", tmp_path)
    before, trace = contents(tmp_path), lw.open_trace(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(files.TraceFiles, "show", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run(tmp_path)
    assert {k: v for k, v in before.items() if k.name != ".lock"}.items() <= contents(
        tmp_path
    ).items()
    assert_same_trace(lw.open_trace(tmp_path), trace)
    assert run(tmp_path).stop_reason is None


def test_other_library_versions_resume_and_say_so(paused, monkeypatch):
    here = identity.environment()
    monkeypatch.setattr(identity, "environment", lambda: {**here, "jax": "9.9"})
    with pytest.warns(UserWarning, match="jax .* → 9.9"):
        assert run(paused).stop_reason is None


def test_a_newer_format_is_refused(paused):
    index = paused / "zarr.json"
    index.write_text(index.read_text().replace('checkpoint": 2', 'checkpoint": 3'))
    with pytest.raises(ValueError, match="Upgrade leapwatch"):
        lw.open_trace(paused)
