"""``leapwatch run``."""

import subprocess
import sys

import pytest
import xarray as xr

from leapwatch._cli import main as command
from leapwatch._cli import runs
from leapwatch._watch.block import WatchedRun

FITS = """
import os, sys, threading
os.environ["JAX_ENABLE_X64"] = "1"
import jax
from numpyro.infer import HMC, MCMC

def fit(seed):
    kernel = HMC(potential_fn=lambda x: x @ x / 2, num_steps=3, trajectory_length=None)
    mcmc = MCMC(kernel, num_warmup=20, num_samples=60, progress_bar=False)
    mcmc.run(jax.random.key(seed), init_params=jax.numpy.ones(2))
    return mcmc.get_samples()

def after_the_last_line():
    threading.main_thread().join()
    out.write(str(fit(0).shape))

out = open("shape.txt", "w")
for seed in range(int(sys.argv[1]) - 1):
    draws = fit(seed)
print(__name__, sys.argv[1:], draws.dtype)
threading.Thread(target=after_the_last_line).start()
sys.stdout.close()
sys.exit(7)
"""


REFUSED = """
import arviz, atexit, jax
from numpyro.infer import HMC, MCMC
import numpyro, numpyro.distributions as dist

def fit(key):
    kernel = HMC(lambda: numpyro.sample("x", dist.Normal()), num_steps=3, trajectory_length=None)
    MCMC(kernel, num_warmup=5, num_samples=5, progress_bar=False).run(key)

fit(jax.random.key(0))
try:
    jax.jit(fit)(jax.random.key(0))
except RuntimeError:
    pass
atexit.register(fit, jax.random.key(0))
"""

KILLED_IN_REPORT = """
import atexit, signal
from leapwatch._cli.runs import Runs

Runs.report = lambda *_: signal.raise_signal(signal.SIGTERM)
out = open("out.txt", "w")
atexit.register(out.write, "kept")
"""


def leapwatch_run(folder, *words):
    words = [sys.executable, "-m", "leapwatch", "run", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


def test_a_script_runs_as_under_python_and_each_run_is_saved_and_reported(tmp_path):
    (tmp_path / "fits.py").write_text(FITS)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "run_0001.nc").write_text("earlier")
    options = ["--save", "out", "--html", "report.html", "--checkpoint", "kept"]
    done = leapwatch_run(tmp_path, *options, "fits.py", "12", "--tune")
    assert (done.returncode, done.stdout) == (7, "__main__ ['12', '--tune'] float64\n"), done.stderr
    assert (tmp_path / "shape.txt").read_text() == "(60, 2)"
    assert (tmp_path / "kept" / "fit_0012.zarr").is_dir()
    saved = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in saved] == [f"run_{n:04d}.nc" for n in range(1, 14)]
    assert saved[0].read_text() == "earlier"
    with xr.open_datatree(saved[-1]) as trace:
        assert "tuned" not in trace["posterior"].attrs
        assert trace["gradients"]["Param:0"].shape == (1, 60, 2)
    # Each run's timing is given once: by its bar, or else by the report.
    assert done.stderr.count(" in all") == 12
    assert done.stderr.count("A gradient took") >= 10
    assert "the first 7 of 12 runs took" in done.stderr
    assert "leapwatch: run 12: " in done.stderr
    assert "<h1>" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.stack
def test_a_run_that_cannot_be_saved_fails_the_command_though_the_program_goes_on(tmp_path):
    # ArviZ 1.x comes first, which leaves NumPyro half loaded.
    (tmp_path / "fits.py").write_text(REFUSED)
    done = leapwatch_run(tmp_path, "--save", "out", "fits.py")
    assert done.returncode == 2, done.stderr
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["run_0001.nc"]
    assert "run 3 cannot be saved, because Python is exiting." in done.stderr
    assert done.stderr.endswith("run 2 cannot be saved, because it is inside jit, vmap or pmap.\n")


def test_a_signal_during_the_report_ends_the_report_and_not_the_programs_output(tmp_path):
    (tmp_path / "killed.py").write_text(KILLED_IN_REPORT)
    done = leapwatch_run(tmp_path, "killed.py")
    assert (done.returncode, done.stderr) == (0, "leapwatch: the report was interrupted.\n")
    assert (tmp_path / "out.txt").read_text() == "kept"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a program"),
        (["gone.py"], "no file gone.py"),
        (["--html", "a.nc", __file__], "ends in .html"),
        (["--save", __file__, __file__], "cannot write to the folder"),
    ],
)
def test_what_would_fail_after_a_long_run_is_refused_before_it(words, cause, capsys):
    assert command.main(["run", *words]) == 2
    assert cause in capsys.readouterr().err


def test_a_failure_to_save_is_reported_and_leaves_no_file(tmp_path, capsys):
    saved = runs.Runs(tmp_path)
    saved.add(WatchedRun(1, object(), True))
    (loss,) = saved.losses
    assert loss.startswith("saving run 1 failed with TypeError")
    assert loss in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
