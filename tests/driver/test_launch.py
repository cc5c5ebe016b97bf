from numpyro.infer import NUTS

import leapwatch as lw
from leapwatch._driver import launch
from leapwatch._driver.loop_cache import LoopCache
from tests.models.small import KEY, normal


def test_the_loop_starts_compiling_before_initialisation_and_is_the_one_that_runs(monkeypatch):
    events, compile_loop, init = [], LoopCache._compile, NUTS.init

    def note_init(kernel, *args, **kwargs):
        events.append("init" if kernel is mcmc.sampler else "trace")
        return init(kernel, *args, **kwargs)

    monkeypatch.setattr(launch, "cores", lambda: 2)
    monkeypatch.setattr(NUTS, "init", note_init)
    monkeypatch.setattr(
        LoopCache, "_compile", lambda *args: events.append("compile") or compile_loop(*args)
    )
    mcmc = lw.MCMC(NUTS(normal), num_warmup=2, num_samples=2, progress_bar=False)
    mcmc.run(KEY)
    assert events == ["trace", "compile", "init"]
