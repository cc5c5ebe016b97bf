"""The cache of programs between processes, and tuned runs that use it."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS

import leapwatch as lw
from leapwatch._diagnose.wait import cure_of_start_up
from leapwatch._driver.results import state_of
from leapwatch._geometry.columns import run_of
from leapwatch._programs import disk, shared
from tests.programs.test_lifting import X, agrees


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAPWATCH_CACHE", str(tmp_path))
    return tmp_path / "programs"


def compiles_anew(function=lambda x: 2.5 * x):
    """Whether a process that has only the folder would have to."""
    shared.recent.clear()
    return agrees(function)


def test_a_program_is_kept_for_its_user_alone(home):
    assert [compiles_anew(), compiles_anew()] == [True, False]
    for path in (home, *home.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-900] + bytes([content[-900] ^ 1]) + content[-899:],
    ],
)
def test_a_damaged_program_is_compiled_and_kept_again(home, damage):
    compiles_anew()
    (file,) = home.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles_anew(), compiles_anew()] == [True, False]


def test_a_program_under_the_name_of_another_is_not_used(home):
    compiles_anew(jax.numpy.sin)
    (sine,) = home.iterdir()
    compiles_anew(jax.numpy.cos)
    (cosine,) = set(home.iterdir()) - {sine}
    sine.replace(cosine)
    assert compiles_anew(jax.numpy.cos)


@pytest.mark.parametrize("pattern", ["programs", "programs/*"])
def test_what_others_can_write_to_is_not_read(home, pattern):
    compiles_anew()
    next(home.parent.glob(pattern)).chmod(0o777)
    assert compiles_anew()


def test_a_folder_that_cannot_be_made_costs_only_time(home):
    home.write_text("a file")
    assert [compiles_anew(), compiles_anew()] == [True, True]
    assert home.read_text() == "a file"


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LEAPWATCH_CACHE", "off")
    assert [compiles_anew(), compiles_anew()] == [True, True]
    assert not list(tmp_path.iterdir())


def test_another_machine_or_compiler_has_programs_of_its_own(home, monkeypatch):
    compiles_anew()
    monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} --xla_cpu_enable_fast_math=false")
    assert compiles_anew()
    monkeypatch.setattr(disk, "compiler_identity", lambda device: "another processor")
    assert compiles_anew()


def test_the_programs_used_longest_ago_go_first_and_no_other_file_does(home, monkeypatch):
    functions = [jax.numpy.negative, jax.numpy.abs, jax.numpy.square]
    for function in functions[:2]:
        compiles_anew(function)
    size = max(file.stat().st_size for file in home.iterdir())
    (home / "notes.program").write_bytes(bytes(10 * size))
    for file in home.iterdir():
        os.utime(file, (0, 0))
    monkeypatch.setattr(disk, "_MOST_BYTES", 2.5 * size)
    assert not compiles_anew(functions[0])
    compiles_anew(functions[2])
    assert [compiles_anew(function) for function in functions[:2]] == [False, True]
    assert (home / "notes.program").exists()


def test_many_that_write_and_read_one_program_at_once_all_get_it_whole(home):
    executable = jax.jit(lambda x: [x + 1]).lower(X).compile()

    def save_and_load(_):
        disk.save("a" * 64, executable)
        return disk.load("a" * 64, jax.devices()[0], 1, 1)(X)[0]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(save_and_load, range(12))), [X + 1] * 12)
    assert len(list(home.iterdir())) == 1


def fit(y, prior, noise):
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mean", dist.Normal(0, prior)), noise), obs=y
        )

    sizes = {"num_warmup": 300, "num_samples": 2000}
    mcmc = lw.MCMC(NUTS(model), tune=True, progress_bar=False, **sizes)
    mcmc.run(jax.random.key(0), y)
    precision = prior**-2 + len(y) / noise**2
    draws = (
        np.asarray(mcmc.get_samples()["mean"]) - y.sum() / noise**2 / precision
    ) * precision**0.5
    assert abs(draws.mean()) < 0.15
    assert abs(draws.std() - 1) < 0.1
    return mcmc


def test_new_data_and_new_priors_compile_nothing_and_are_not_kept(home):
    y, noise = np.random.default_rng(0).normal(7, 1, 20).astype(np.float32), 1.2345678
    before = dict(jax.config.values)
    runs = [fit(y, 1, noise), fit(-3 * y, 0.1, 2.0)]
    assert [run.timing.compilations for run in runs] == [1, 0]
    assert jax.config.values == before
    kept = b"".join(file.read_bytes() for file in home.iterdir())
    for number in (*y, np.float32(noise), np.float32(1 / noise)):
        assert number.tobytes() not in kept


def test_a_report_promises_the_next_fit_its_programs_only_if_they_were_kept(home, monkeypatch):
    def cure():
        shared.recent.clear()
        return cure_of_start_up(run_of(state_of(fit(np.ones(20), 1.0, 1.0)).record()), None)

    assert "keeps what it compiles" in cure()
    assert "was reused" in cure()
    monkeypatch.setenv("LEAPWATCH_CACHE", "off")
    assert cure() == ""


PROGRAM = """
import numpy as np
from tests.programs.test_disk import fit
print(fit(np.linspace(0, {0}, 20), {0}, 1.0).timing.compilations)
"""


def test_a_second_process_compiles_nothing(home):
    def compilations(number):
        words = [sys.executable, "-c", PROGRAM.format(number)]
        return int(subprocess.run(words, capture_output=True, check=True).stdout)

    assert [compilations(2.0), compilations(0.3)] == [1, 0]
