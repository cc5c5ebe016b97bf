"""Stored pickles keep loading, and new ones name no private module."""

import copy
import json
import pickle
import re
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest

import leapwatch as lw
from leapwatch import _pickles
from tests import ROOT, STORED

ARCHIVES = sorted(STORED.glob("pickles_*.zip"))
PLAIN = ["timing", "report", "progress", "density", "benchmark"]
# A pickled PRNG key names a module of JAX's own, which moved after 0.7.
RUNS = ["mcmc", "blackjax"] if jax.__version_info__ >= (0, 10) else []


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def archive(request):
    with zipfile.ZipFile(request.param) as opened:
        yield opened


def load(archive, name):
    return pickle.loads(archive.read(f"{name}.pkl"))


def expected(archive):
    return json.loads(archive.read("expected.json"))


def test_stored_results_load_whole(archive):
    wanted = expected(archive)
    assert load(archive, "timing").gradient.seconds == wanted["seconds_per_gradient"]
    assert str(load(archive, "report").findings[0]) == wanted["finding"]
    assert "1. [" in repr(load(archive, "report"))
    stored, loaded = wanted["benchmark"], json.loads(load(archive, "benchmark").to_json())
    stored = json.loads(stored) if isinstance(stored, str) else stored
    assert {name: loaded[name] for name in stored} == stored
    assert isinstance(load(archive, "progress"), lw.Progress)
    assert load(archive, "density")(np.ones(2)) == -1


@pytest.mark.skipif(not RUNS, reason="this JAX cannot load the keys of a later one")
def test_a_stored_run_gives_its_draws_and_can_be_examined_and_run_again(archive):
    mcmc, wanted = load(archive, "mcmc"), expected(archive)
    assert mcmc.get_samples(True)["loc"].tolist() == wanted["draws"]["loc"]
    assert mcmc.sampler.model.timing.gradient.seconds == wanted["seconds_per_gradient"]
    assert lw.to_arviz(mcmc).gradients["loc"].shape == (2, 20)
    assert lw.replay(mcmc, draw=0).attrs["matches_run"]
    assert "2 chains of 20 draws" in repr(lw.diagnose(mcmc))
    mcmc.run(jax.random.key(1), np.zeros(5, np.float32))
    assert mcmc.get_samples()["loc"].shape == (40,)
    assert load(archive, "blackjax").get_samples().tolist() == wanted["blackjax"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_tuning_keeps_its_change_of_variables_and_names_no_private_module(version):
    stored = (STORED / f"tuned_format_{version}.pkl").read_bytes()
    tuned = pickle.loads(stored)
    assert not re.findall(rb"leapwatch\.\w+", pickle.dumps(tuned))
    assert 'Non-centre "theta"' in str(tuned)
    mcmc = lw.MCMC(tuned.kernel, num_warmup=150, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    # The mean of posteriordb's reference draws for eight schools.
    assert np.mean(mcmc.get_samples()["tau"]) == pytest.approx(3.6, abs=0.5)


def test_a_stored_pickle_loads_before_leapwatch_is_imported():
    read = f"zipfile.ZipFile({str(STORED / 'pickles_unversioned.zip')!r}).read('report.pkl')"
    code = f"import pickle, zipfile; print(pickle.loads({read}).findings[0].kind)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip()


@pytest.mark.parametrize("name", PLAIN + RUNS)
def test_a_new_pickle_names_no_private_module(name):
    with zipfile.ZipFile(STORED / "pickles_unversioned.zip") as archive:
        value = load(archive, name)
    again = pickle.dumps(value)
    assert not re.findall(rb"leapwatch\.\w+", again)
    assert type(pickle.loads(again)) is type(copy.deepcopy(value)) is type(value)


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_pickles, "PICKLE_FORMAT", _pickles.PICKLE_FORMAT + 1)
        stored = pickle.dumps(lw.Timing())
    with pytest.raises(ValueError, match="Upgrade"):
        pickle.loads(stored)


class Patient(lw.TimeLimit):
    pass


def test_a_users_subclass_stays_itself():
    assert pickle.loads(pickle.dumps(Patient(3))) == Patient(3)
