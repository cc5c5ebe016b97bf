"""Is it my code or my posterior's geometry? Timing and diagnosis for NumPyro samplers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# ArviZ 1.x leaves a lazy NumPyro behind, which loads twice if a submodule is imported before it.
import numpyro as _numpyro  # noqa: F401

from leapwatch._pickles import _unpickle  # noqa: F401
from leapwatch._report.report import Finding, Report
from leapwatch._sampling.mcmc import MCMC
from leapwatch._sampling.stoppers import Converged, DivergenceLimit, TimeLimit
from leapwatch._timing.progress import Progress, StopSampling
from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import Timing
from leapwatch._trace.api import open_trace, to_arviz
from leapwatch._wrapper.timed import timed, timed_density

if TYPE_CHECKING:
    from leapwatch._backends.pymc.api import from_pymc
    from leapwatch._benchmark.api import benchmark
    from leapwatch._check.api import check
    from leapwatch._compare.api import compare
    from leapwatch._diagnose.api import diagnose, gradient_summary
    from leapwatch._page.api import save_report
    from leapwatch._plots.api import (
        plot_gradient_norm,
        plot_gradients,
        plot_timing,
        plot_trajectory,
    )
    from leapwatch._replay.api import replay
    from leapwatch._sampling.blackjax import run_blackjax
    from leapwatch._tune.api import tune

# What sampling does not need is imported at first use, to keep `import leapwatch` quick.
_ON_DEMAND = {
    "benchmark": "_benchmark.api",
    "check": "_check.api",
    "compare": "_compare.api",
    "diagnose": "_diagnose.api",
    "from_pymc": "_backends.pymc.api",
    "gradient_summary": "_diagnose.api",
    "plot_gradient_norm": "_plots.api",
    "plot_gradients": "_plots.api",
    "plot_timing": "_plots.api",
    "plot_trajectory": "_plots.api",
    "replay": "_replay.api",
    "run_blackjax": "_sampling.blackjax",
    "save_report": "_page.api",
    "tune": "_tune.api",
}

__all__ = [
    "MCMC",
    "Converged",
    "DivergenceLimit",
    "Estimate",
    "Finding",
    "Progress",
    "Report",
    "StopSampling",
    "TimeLimit",
    "Timing",
    "benchmark",
    "check",
    "compare",
    "diagnose",
    "from_pymc",
    "gradient_summary",
    "open_trace",
    "plot_gradient_norm",
    "plot_gradients",
    "plot_timing",
    "plot_trajectory",
    "replay",
    "run_blackjax",
    "save_report",
    "timed",
    "timed_density",
    "to_arviz",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'leapwatch' has no attribute {name!r}")
    return getattr(import_module(f"leapwatch.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
