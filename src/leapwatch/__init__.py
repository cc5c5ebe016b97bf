"""Is it my code or my posterior's geometry? Timing and diagnosis for NumPyro samplers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leapwatch._estimate.progress import Progress, StopSampling
from leapwatch._estimate.running import Estimate
from leapwatch._estimate.timing import Timing
from leapwatch._explain.report import Finding, Report
from leapwatch._export import open_trace, to_arviz
from leapwatch._mcmc import MCMC
from leapwatch._stoppers import DivergenceLimit, TimeLimit
from leapwatch._timed import timed, timed_density

if TYPE_CHECKING:
    from leapwatch._benchmark import benchmark
    from leapwatch._blackjax import run_blackjax
    from leapwatch._diagnose import diagnose, gradient_summary
    from leapwatch._explain.check import check
    from leapwatch._plots import plot_gradient_norm, plot_gradients, plot_timing, plot_trajectory
    from leapwatch._replay import replay

# What sampling does not need is imported at first use, to keep `import leapwatch` quick.
_ON_DEMAND = {
    "benchmark": "_benchmark",
    "check": "_explain.check",
    "diagnose": "_diagnose",
    "gradient_summary": "_diagnose",
    "plot_gradient_norm": "_plots",
    "plot_gradients": "_plots",
    "plot_timing": "_plots",
    "plot_trajectory": "_plots",
    "replay": "_replay",
    "run_blackjax": "_blackjax",
}

__all__ = [
    "MCMC",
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
    "diagnose",
    "gradient_summary",
    "open_trace",
    "plot_gradient_norm",
    "plot_gradients",
    "plot_timing",
    "plot_trajectory",
    "replay",
    "run_blackjax",
    "timed",
    "timed_density",
    "to_arviz",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'leapwatch' has no attribute {name!r}")
    return getattr(import_module(f"leapwatch.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
