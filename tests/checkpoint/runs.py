"""The small run that most checkpoint tests make. All share one compiled loop."""

from numpyro import infer

import leapwatch as lw
from leapwatch._compat.arviz import groups_of
from leapwatch._driver.loop_cache import LoopCache
from tests.models.small import KEY, Y, normal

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
