import gc
import os
import signal
import tempfile

import jax
import pytest
from hypothesis import settings

from leapwatch._driver import loop_cache
from leapwatch._programs import shared
from leapwatch._timing import clock

os.environ["MPLBACKEND"] = "agg"
# Most of the tests' time goes to compiling, and these take a third off that. JAX 0.12 has dropped
# the second. The draws' last bits could depend on them, so CI also compares draws without them.
QUICK_COMPILING = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
# A shell makes its background jobs ignore Ctrl-C, and our subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# What touches private names, the draws' last bits, ArviZ's two types, zarr or PyMC.
STACK = """
    benchmark/test_operations benchmark/test_rewrites check/test_parts checkpoint/test_checkpoint
    cli/test_command diagnose/test_other_samplers driver/test_launch model/
    page/ programs/ pymc/test_watched sampling/test_blackjax sampling/test_same_draws test_pickles
    trace/ tune/ verdict/test_mixing watch/ wrapper/
""".split()  # noqa: SIM905


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(tuple(STACK)):
            item.add_marker("stack")


def pytest_configure(config):
    """The tests and their subprocesses share a cache of compiled programs."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["LEAPWATCH_CACHE"] = folder.name
    options = {"compilation_cache_dir": folder.name, "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        if f"JAX_{name.upper()}" not in os.environ:
            os.environ[f"JAX_{name.upper()}"] = str(value)
            jax.config.update(f"jax_{name}", value)


@pytest.fixture(autouse=True)
def _no_shared_loops():
    """No test may depend on a loop that an earlier one compiled."""
    loop_cache.shared.clear()
    shared.recent.clear()


@pytest.fixture(autouse=True)
def _small_heap():
    """JAX's caches grow to millions of objects, which every later collection would go through."""
    yield
    gc.collect()
    gc.freeze()


class FakeClock:
    """Stands still until a test moves it."""

    def __init__(self):
        self.time = 1000.0

    def __call__(self):
        return self.time

    def advance(self, seconds):
        self.time += seconds


@pytest.fixture
def fake_clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(clock, "now", fake)
    return fake


@pytest.fixture
def numpyros_bar(monkeypatch):
    """NumPyro hides its bar when either of these is set."""
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
