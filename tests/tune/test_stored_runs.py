"""Tuned runs that were stored, before warmup had trials or since, still go on."""

import lzma
import pickle
import tarfile

import jax
import numpy as np
import pytest
from numpyro.infer import NUTS

import leapwatch as lw
from tests import STORED
from tests.stored.pickled import Y, groups

SIZES = {"num_warmup": 300, "num_samples": 200, "num_chains": 2, "progress_bar": False}


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(STORED / "tuned_runs_format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_right(mcmc):
    # With the effects integrated out, the posterior of "spread" is a sum over a grid.
    spread = np.linspace(0.001, 5, 1000)
    variance = spread**2 + 4
    weights = np.exp(-(spread**2 + np.sum(Y[:3] ** 2) / variance) / 2) * variance**-1.5
    draws = mcmc.get_samples()["spread"]
    assert draws.shape == (400,)
    assert draws.mean() == pytest.approx(np.average(spread, weights=weights), abs=0.15)


@pytest.mark.filterwarnings("ignore:.*was written in another environment")
@pytest.mark.parametrize(("name", "done"), [("in_warmup", 28), ("in_sampling", 90)])
def test_a_stored_checkpoint_goes_on_from_where_it_stopped(folder, name, done):
    seen = []
    mcmc = lw.MCMC(
        NUTS(groups), tune=True, checkpoint=folder / name, callbacks=seen.append, **SIZES
    )
    mcmc.run(jax.random.key(0))
    assert min(progress.iteration for progress in seen) > done
    assert_right(mcmc)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="it cannot load a later JAX's keys")
@pytest.mark.parametrize("version", [2, 3])
def test_a_pickled_warmup_goes_on_to_sample_through_its_transform(folder, version):
    stored = {
        2: (folder / "warmed_up.pkl").read_bytes(),
        3: lzma.decompress((STORED / "tuned_warmup_format_3.pkl.xz").read_bytes()),
    }
    mcmc = pickle.loads(stored[version])
    mcmc.run(jax.random.key(1))
    assert lw.to_arviz(mcmc).posterior.attrs["tuning_steps"] == {2: 86, 3: 230}[version]
    assert b"leapwatch._" not in pickle.dumps(mcmc)
    assert_right(mcmc)
