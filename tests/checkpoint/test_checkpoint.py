"""Checkpoints: resuming, refusing, damage, and the stored format."""

import errno
import shutil

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import infer

import leapwatch as lw
from leapwatch._checkpoint import checkpoint, store
from leapwatch._compat.arviz import groups_of
from leapwatch._driver.loop_cache import LoopCache
from tests import STORED
from tests.models.small import KEY, Y, assert_identical, normal

LOOPS = LoopCache()


def make(path, stop_at=None, model=normal, callbacks=(), steps=3, **options):
    def stopper(progress):
        if stop_at is not None and progress.iteration >= stop_at:
            raise lw.StopSampling("paused")

    options = {"num_warmup": 30, "num_samples": 31, "num_chains": 2, "thinning": 2, **options}
    kernel = infer.HMC(model, num_steps=steps, trajectory_length=None)
    options = {"progress_bar": False, "progress_rate": 5, **options}
    mcmc = lw.MCMC(kernel, checkpoint=path, callbacks=[stopper, *callbacks], **options)
    mcmc._loops = LOOPS
    return mcmc


def run(*args, key=KEY, data=Y, **options):
    mcmc = make(*args, **options)
    mcmc.run(key, data)
    return mcmc


def assert_same_trace(ours, theirs):
    ours, theirs = groups_of(ours), groups_of(theirs)
    assert ours.keys() == theirs.keys()
    for name in ours:
        pair = (g[name].drop_vars("perf_counter_diff", errors="ignore") for g in (ours, theirs))
        assert next(pair).equals(next(pair)), name


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def unbroken():
    return run(None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store of a run that was paused in sampling, and that saved after every chunk."""
    path = tmp_path_factory.mktemp("store") / "run.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "due", True)
        run(path, stop_at=45)
    return path


@pytest.fixture
def paused(original, tmp_path):
    return shutil.copytree(original, tmp_path / "données.zarr")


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
    assert "Resuming from the checkpoint" in capsys.readouterr().err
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


@pytest.mark.parametrize("kind", ["rows", "state"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: bytes(len(data))])
def test_a_torn_last_save_loses_only_that_save(paused, unbroken, kind, damage):
    last = max(paused.glob(f"run_0/{kind}_*"), key=lambda p: int(p.name.split("_")[1]))
    for file, data in contents(last).items():
        if file.name != "zarr.json":
            file.write_bytes(damage(data))
    assert lw.open_trace(paused).posterior.sizes["draw"] > 0
    heard = []
    assert_identical(run(paused, callbacks=[heard.append]).get_samples(), unbroken.get_samples())
    assert min(progress.iteration for progress in heard) > 30


def test_a_full_disk_warns_once_and_a_later_save_catches_up(tmp_path, unbroken, monkeypatch):
    write, full = store.write_entry, []

    def write_unless_full(path, entry):
        if full and path.name.startswith("rows"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, entry)

    def fill_disk(progress):
        full[:] = [True] if 20 <= progress.iteration < 50 else []

    monkeypatch.setattr(store, "write_entry", write_unless_full)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", True)
    with pytest.warns(UserWarning, match="No space left") as caught:
        run(tmp_path, callbacks=[fill_disk], num_chains=1)
    assert len(caught) == 1
    assert_same_trace(lw.open_trace(tmp_path), lw.to_arviz(run(None, num_chains=1)))


def test_a_save_is_no_larger_late_in_a_run(paused):
    saves = sorted(paused.glob("run_0/rows_*"), key=lambda p: int(p.name.split("_")[1]))
    first, *_, last = (sum(map(len, contents(save).values())) for save in saves)
    assert len(saves) > 8
    assert last < 3 * first
    assert len(list(paused.glob("run_0/state_*"))) == 2


@pytest.mark.filterwarnings("ignore:.*written in another environment")
def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    shutil.unpack_archive(STORED / "checkpoint_format_1.zip", tmp_path)
    stored = lw.open_trace(tmp_path).posterior["loc"]
    assert stored.shape[1] > 0
    draws = run(tmp_path).get_samples(group_by_chain=True)["loc"]
    assert draws.shape == (2, 15)
    np.testing.assert_array_equal(draws[:, : stored.shape[1]], stored)


def test_other_library_versions_resume_and_say_so(paused, monkeypatch):
    here = checkpoint.environment()
    monkeypatch.setattr(checkpoint, "environment", lambda: {**here, "jax": "9.9"})
    with pytest.warns(UserWarning, match="jax .* → 9.9"):
        assert run(paused).stop_reason is None


def test_a_newer_format_is_refused(paused):
    index = paused / "zarr.json"
    index.write_text(index.read_text().replace('checkpoint": 1', 'checkpoint": 2'))
    with pytest.raises(ValueError, match="Upgrade leapwatch"):
        lw.open_trace(paused)
