"""Checkpoints under interruption, edits to the model, lost files and paths that will not do."""

import dataclasses
import errno
import json
import shutil
import signal
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import zarr
from numpyro import infer

import leapwatch as lw
from leapwatch._checkpoint import checkpoint, files, identity, stored_run
from leapwatch._compat.arviz import groups_of
from leapwatch._driver import chain_group, driver, state
from leapwatch._driver.loop_cache import LoopCache
from tests.checkpoint.runs import contents, make, run
from tests.models.small import KEY, Y, assert_identical, bowl
from tests.sampling.test_processes import script

LOOPS = LoopCache()
STEPS = [
    (chain_group.ChainGroup, "move_past"),
    (chain_group.ChainGroup, "_thin"),
    (state.Record, "append"),
    (state.Meter, "timing"),
    (chain_group.ChainGroup, "_progress"),
    (driver.Driver, "note_adaptation"),
    (stored_run, "write_entry"),
    (files.TraceFiles, "show"),
]


def small(path):
    kernel = infer.HMC(potential_fn=bowl, num_steps=2, trajectory_length=None)
    options = {"thinning": 2, "progress_bar": False, "checkpoint": path}
    mcmc = lw.MCMC(kernel, num_warmup=1, num_samples=8, **options)
    mcmc._loops = LOOPS
    mcmc.run(KEY, init_params=np.ones(2, np.float32))
    return mcmc


@pytest.fixture(scope="module")
def expected():
    return small(None)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("owner", "name"), STEPS, ids=[name for _, name in STEPS])
def test_an_exit_at_any_step_loses_no_draw(owner, name, after, expected, tmp_path, monkeypatch):
    step, struck = getattr(owner, name), 0
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda *_: True)
    for fatal in (2, 3, 5):
        calls = []

        def strike(*args, calls=calls, fatal=fatal):
            calls.append(args)
            result = step(*args) if after or len(calls) != fatal else None
            return sys.exit() if len(calls) == fatal else result

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, strike)
            try:
                small(tmp_path / str(fatal))
            except SystemExit:
                struck += 1
        resumed = small(tmp_path / str(fatal))
        assert_identical(resumed.get_samples(), expected.get_samples())
        assert_identical(resumed.last_state, expected.last_state)
    assert struck


def test_sigterm_saves_before_the_process_dies_of_it(tmp_path):
    with script("terminated", tmp_path) as process:
        reached = int(process.stdout.readline())
        assert process.wait(120) == -signal.SIGTERM
    trace = lw.open_trace(tmp_path)
    assert trace.posterior.attrs["stop_reason"] == "terminated"
    assert trace.posterior.sizes["draw"] >= reached


@dataclasses.dataclass
class Settings:
    cap: float = 50.0


def edited(cap=50.0, bound=40.0, scale=1.0, shift=0.0, spread=1.0, power=2):
    """A model and its arguments. No edit shows at the point that is probed first."""
    held = np.random.default_rng(0).normal(size=20_000).astype(np.float32)
    held[7] += shift

    def model(settings):
        x = numpyro.sample("x", dist.Normal(3, 0.1))
        numpyro.factor(
            "bound", jnp.where(x < bound, 0, -5.0) + jnp.where(x < settings.cap, 0, -5.0)
        )
        parts = dist.Normal(jnp.array([0.0, 3.0]), jnp.array([0.5, 0.1 * scale]))
        numpyro.sample("m", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts), obs=x)
        numpyro.sample("held", dist.Normal(x / 100, 1), obs=held)
        numpyro.factor("root", -spread * jnp.sqrt(x - 1))

    kernel = infer.HMC(model, num_steps=2, trajectory_length=None, init_strategy=infer.init_to_mean)
    return kernel, Settings(cap), lambda z: {"x": z["x"], "y": z["x"] ** power}


def run_edited(path, **edit):
    kernel, settings, postprocess = edited(**edit)
    options = {"postprocess_fn": postprocess, "progress_bar": False, "checkpoint": path}
    mcmc = lw.MCMC(kernel, num_warmup=30, num_samples=10, **options)
    mcmc._loops = LOOPS
    mcmc.run(KEY, settings)
    return mcmc


@pytest.fixture(scope="module")
def before_edits(tmp_path_factory):
    run_edited(path := tmp_path_factory.mktemp("edits"))
    return path


EDITS = [{"cap": 2}, {"bound": 2}, {"scale": 2}, {"shift": 3}, {"spread": 2}, {"power": 3}]


@pytest.mark.parametrize("edit", [*EDITS, {"bound": 41}, {"shift": 1e-3}], ids=str)
def test_any_edit_is_seen_in_the_traced_program(before_edits, edit):
    with pytest.raises(ValueError, match=r"another (model|postprocess_fn)|\.cap differs"):
        run_edited(before_edits, **edit)


@pytest.mark.filterwarnings("ignore:.*written in another environment")
@pytest.mark.parametrize("edit", [{}, *EDITS, {"shift": 1e-3}, {"spread": 1.02}], ids=str)
def test_with_other_libraries_an_edit_is_seen_at_the_stored_draws(before_edits, edit, monkeypatch):
    here, stored = identity.environment(), contents(before_edits)
    monkeypatch.setattr(identity, "environment", lambda: {**here, "jax": "9.9"})
    if edit:
        with pytest.raises(ValueError, match=r"at a stored draw|('held'|cap) differs|an array of"):
            run_edited(before_edits, **edit)
    else:
        assert len(run_edited(before_edits).get_samples()["y"]) == 10
    assert contents(before_edits) == stored


def test_a_replaced_sampler_is_another_run(paused):
    mcmc = make(paused)
    mcmc.sampler = make(None, steps=4).sampler
    with pytest.raises(ValueError, match="num_steps was 3 and is now 4"):
        mcmc.run(KEY, Y)


def test_a_run_from_the_last_state_overwrites_nothing(paused):
    mcmc = run(paused)

    def extend():
        mcmc.post_warmup_state = mcmc.last_state
        mcmc.run(mcmc.last_state.rng_key, Y)

    extend()
    extend()
    shutil.rmtree(paused / "call_1")
    third = contents(paused / "call_2")
    extend()
    assert contents(paused / "call_2") == third
    trace = lw.open_trace(paused)
    np.testing.assert_array_equal(trace.posterior["loc"], mcmc.get_samples(True)["loc"])
    assert "other runs (lw.open_trace gives run=0 and run=1)" in trace.posterior.attrs["skipped"]


def test_a_finished_run_loads_without_its_states(paused):
    expected = run(paused)
    for folder in paused.glob("sampler_state/state_*"):
        shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="lost the sampler's last state"):
        loaded = run(paused)
    assert_identical(loaded.get_samples(), expected.get_samples())
    assert loaded.last_state is None
    assert "inverse_mass_matrix" not in groups_of(lw.to_arviz(loaded))
    assert "2 chains of 15 draws" in repr(lw.diagnose(loaded))


@pytest.mark.parametrize(
    "error", [OSError(errno.EROFS, "Read-only file system"), NotImplementedError("no flock")]
)
def test_a_place_that_cannot_be_written_serves_only_a_finished_run(paused, error, monkeypatch):
    def refuse(*_):
        raise error

    finished = shutil.copytree(paused, paused.with_name("finished"))
    expected = run(finished)
    monkeypatch.setattr(checkpoint.FileLock, "acquire", refuse)
    assert_identical(run(finished).get_samples(), expected.get_samples())
    monkeypatch.setattr(LoopCache, "request", lambda *_: pytest.fail("compiled first"))
    with pytest.raises(OSError, match=r"Cannot keep a checkpoint at .*données.*local disk"):
        run(paused)


def test_a_path_that_will_not_do_is_refused_before_compiling(paused, monkeypatch):
    monkeypatch.setattr(LoopCache, "request", lambda *_: pytest.fail("compiled first"))
    for use in (make, lw.open_trace, lw.diagnose):
        with pytest.raises(ValueError, match="s3://bucket/run is a URL"):
            use("s3://bucket/run")
    with pytest.raises(OSError, match="Cannot keep a checkpoint"):
        run(paused / "zarr.json" / "inside")
    with checkpoint.FileLock(paused / ".lock"), pytest.raises(RuntimeError, match=r"stale.*delete"):
        run(paused)
    shutil.rmtree(paused / "sampler_state")
    for text in ("", "{", "[]", '{"zarr_format": 3, "node_type": "array"}'):
        (paused / "zarr.json").write_text(text)
        with pytest.raises(ValueError, match=r"zarr\.json is damaged"):
            run(paused)


def test_a_file_managers_litter_and_zarrs_default_format_change_nothing(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with zarr.config.set({"default_zarr_format": 2}):
        small(tmp_path)
        assert lw.open_trace(tmp_path).posterior.sizes["draw"] == 4
    assert json.loads((tmp_path / "zarr.json").read_text())["zarr_format"] == 3
