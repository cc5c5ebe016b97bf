"""`watch`: the program's runs get our driver, and its results stay as they are."""

import gc
import pickle
import signal
import threading
import weakref

import arviz as az
import jax
import numpy as np
import pytest
from numpyro import infer
from numpyro.infer import MCMC

import leapwatch as lw
from leapwatch._checkpoint.stored_run import StoredRun
from leapwatch._display.bar import Bar
from leapwatch._watch.block import Block
from leapwatch._watch.patches import opened
from tests.models.small import KEY, assert_identical, bowl, normal

RUN = MCMC.run
START = np.ones(2, np.float32)


class Labs(MCMC):
    calls = 0
    __hash__ = None

    def run(self, *args, **kwargs):
        self.calls += 1
        return super().run(*args, **kwargs)


def make(cls=MCMC, kernel=infer.HMC, **options):
    sampler = kernel(potential_fn=bowl, num_steps=3, trajectory_length=None)
    return cls(sampler, **{"num_warmup": 20, "num_samples": 60, "progress_bar": False, **options})


def fit(key=KEY, **options):
    (mcmc := make(**options)).run(key, init_params=START)
    return mcmc


@pytest.mark.filterwarnings("ignore:There are not enough devices")
def test_a_subclass_that_warms_up_and_then_runs_gets_numpyros_results(capsys):
    def program():
        kernel = infer.HMC(normal, num_steps=3, trajectory_length=None)
        mcmc = Labs(
            kernel, num_warmup=20, num_samples=60, num_chains=2, thinning=2, progress_bar=False
        )
        mcmc.warmup(KEY, collect_warmup=True)
        warm = mcmc.get_samples()
        mcmc.run(jax.random.key(1), extra_fields=("potential_energy", "adapt_state.step_size"))
        return mcmc, (warm, mcmc.get_samples(True), mcmc.get_extra_fields(), mcmc.last_state.z)

    with lw.watch() as runs:
        mcmc, watched = program()
    said = capsys.readouterr()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-6, strict=True), watched, program()[1]
    )
    assert (mcmc.calls, len(runs), said.out) == (2, 2, "")
    assert "A gradient took" in said.err
    assert lw.to_arviz(runs[-1]).gradients["loc"].shape == (2, 30)


def test_the_patch_is_undone_on_any_exit_and_blocks_nest():
    heard = []
    with lw.watch(callbacks=heard.append) as outer:
        with pytest.raises(ZeroDivisionError), lw.watch() as inner:
            _ = fit().num_chains / 0
        (thread := threading.Thread(target=fit, kwargs={"cls": lw.MCMC})).start()
        thread.join()
    assert (len(outer), len(inner), MCMC.run) == (2, 1, RUN)
    assert sum(progress.iteration == 80 for progress in heard) == 2
    assert_identical(*(mcmc.get_samples() for mcmc in outer))


class Own(infer.HMC):
    def sample(self, *args):
        return super().sample(*args)


def test_a_run_that_we_cannot_drive_goes_to_numpyro_with_one_line(capsys):
    with lw.watch() as runs:
        draws = jax.jit(lambda key: fit(key).get_samples())(KEY), fit(kernel=Own).get_samples()
    lines = capsys.readouterr().err.splitlines()
    assert (runs, draws[0].shape, draws[1].shape) == ([], (60, 2), (60, 2))
    assert [line.partition("because ")[2] for line in lines] == [
        "it is inside jit, vmap or pmap.",
        "its kernel, Own, is not one of NumPyro's own.",
    ]


def test_a_failing_bar_is_reported_and_costs_nothing(monkeypatch):
    monkeypatch.setattr(Bar, "__call__", lambda *_: 1 / 0)
    with lw.watch(), pytest.warns(RuntimeWarning, match="bar failed with ZeroDivisionError"):
        assert fit().get_samples().shape == (60, 2)


def test_a_program_started_again_loads_what_was_finished_and_resumes_the_rest(tmp_path, capsys):
    def die(progress):
        heard.append(progress.iteration)
        if heard.count(80) and progress.iteration < 80:
            raise SystemExit

    heard, keys = [], [KEY, jax.random.key(1)]
    with lw.watch(checkpoint=tmp_path, callbacks=die), pytest.raises(SystemExit):
        list(map(fit, keys))
    reached, heard = heard[-1], []
    with lw.watch(checkpoint=tmp_path, callbacks=lambda p: heard.append(p.iteration)):
        resumed = list(map(fit, keys))
    assert heard == sorted(heard)
    assert heard[0] > reached
    with lw.watch(checkpoint=tmp_path):
        assert_identical(fit(keys[1]).get_samples(), resumed[1].get_samples())
    assert "another PRNG key. To resume, give it a fixed seed." in capsys.readouterr().err


def stop_after(iteration):
    def stop(progress):
        if progress.iteration > iteration:
            raise lw.StopSampling

    return stop


@pytest.mark.filterwarnings("ignore:There are not enough devices")
def test_a_stopped_run_suits_arviz_and_the_next_run_has_the_programs_own_sizes():
    kernel = infer.HMC(normal, num_steps=3, trajectory_length=None)
    sizes = {"num_chains": 2, "num_samples": 3000}
    mcmc = MCMC(kernel, num_warmup=20, chain_method="sequential", progress_bar=False, **sizes)

    def stopped():
        with lw.watch(callbacks=stop_after(20)):
            mcmc.run(KEY)
        return mcmc.get_samples()["loc"].size

    def assert_whole():
        assert mcmc.get_samples(group_by_chain=True)["loc"].shape == (2, 3000)
        assert {name: getattr(mcmc, name) for name in sizes} == sizes

    kept = stopped()
    assert az.from_numpyro(mcmc, log_likelihood=True).posterior["loc"].size == kept < 3000
    stored = pickle.dumps(mcmc)
    assert b"leapwatch" not in stored
    assert sizes.items() <= vars(pickle.loads(stored)).items()
    with lw.watch():
        mcmc.run(KEY)
    assert_whole()
    stopped()
    mcmc.run(KEY)
    assert_whole()


def test_a_warmup_that_was_stopped_is_not_gone_on_from():
    mcmc = make(num_warmup=3000)
    with lw.watch(callbacks=stop_after(0)):
        mcmc.warmup(KEY, init_params=START)
    assert mcmc.post_warmup_state is None


def test_a_run_that_cannot_have_its_checkpoint_is_refused_unless_numpyro_refuses_it(tmp_path):
    (tmp_path / "file").touch()
    mcmc = make()
    with lw.watch(checkpoint=tmp_path / "file") as runs:
        with pytest.raises(RuntimeError, match=r"run 1 cannot be saved, because starting it"):
            mcmc.run(KEY, init_params=START)
        with pytest.raises(RuntimeError, match=r"run 2 cannot be saved, because its kernel"):
            fit(kernel=Own)
    assert (runs, mcmc.last_state) == ([], None)
    with lw.watch(checkpoint=tmp_path), pytest.raises(ZeroDivisionError):
        MCMC(infer.NUTS(lambda: 1 / 0), num_warmup=1, num_samples=1).run(KEY)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_fails_in_mid_run_is_a_loss_though_warnings_are_off(
    tmp_path, monkeypatch, capsys
):
    def full(*_):
        raise OSError("No space left")

    block = Block(lambda run: None, checkpoint=tmp_path)
    with opened(block), lw.watch(callbacks=lambda _: monkeypatch.setattr(StoredRun, "save", full)):
        assert fit().get_samples().shape == (60, 2)
    assert block.losses == ["the checkpoint of run 1 is incomplete: No space left."]
    assert block.losses[0] in capsys.readouterr().err


def test_a_timeout_that_the_program_raises_by_a_signal_reaches_it_while_the_run_starts():
    alarms = [signal.SIGUSR1]

    def model():
        if alarms:
            signal.raise_signal(alarms.pop())
        normal()

    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with lw.watch(), pytest.raises(TimeoutError):
            MCMC(infer.NUTS(model), num_warmup=1, num_samples=1).run(KEY)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_object_that_holds_both_a_model_and_its_mcmc_is_let_go():
    class Study:
        def potential(self, x):
            return bowl(x)

    study = Study()
    kernel = infer.HMC(potential_fn=study.potential, num_steps=3, trajectory_length=None)
    study.mcmc = MCMC(kernel, num_warmup=20, num_samples=60)
    with lw.watch() as runs:
        study.mcmc.run(KEY, init_params=START)
    held = weakref.ref(study)
    del study, kernel, runs
    gc.collect()
    assert held() is None


def test_every_run_that_is_left_to_numpyro_is_named(monkeypatch, capsys):
    monkeypatch.setattr(MCMC, "run", lambda *_, **__: None)
    with lw.watch():
        for _ in range(12):
            fit(kernel=Own)
    assert capsys.readouterr().err.count("is left to NumPyro") == 12


def test_tuning_reaches_a_program_that_knows_nothing_of_it():
    with lw.watch(tune=True) as runs:
        draws = fit(num_warmup=1000, num_samples=2000).get_samples()
    assert lw.to_arviz(runs[0]).posterior.attrs["tuning_steps"] < 500
    assert np.std(draws) == pytest.approx(1, abs=0.15)
