"""Is it my code or my posterior's geometry? Timing and diagnosis for NumPyro samplers."""

from importlib import import_module
from typing import Any

from leapwatch._estimate.progress import Progress, StopSampling
from leapwatch._estimate.running import Estimate
from leapwatch._estimate.timing import Timing
from leapwatch._explain.report import Finding, Report
from leapwatch._export import open_trace, to_arviz
from leapwatch._mcmc import MCMC
from leapwatch._stoppers import DivergenceLimit, TimeLimit
from leapwatch._timed import timed, timed_density

_ON_DEMAND = {
    "check": "_explain.check",
    "benchmark": "_benchmark",
    "diagnose": "_diagnose",
    "gradient_summary": "_diagnose",
    "replay": "_diagnose",
    "run_blackjax": "_blackjax",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'leapwatch' has no attribute {name!r}")
    return getattr(import_module(f"leapwatch.{_ON_DEMAND[name]}"), name)


__all__ = [
    "MCMC", "DivergenceLimit", "Estimate", "Finding", "Progress", "Report", "StopSampling",
    "TimeLimit", "Timing", "open_trace", "timed", "timed_density", "to_arviz",
]  # fmt: skip
