"""Is it my code or my posterior's geometry? Timing and diagnosis for NumPyro samplers."""

from importlib import import_module
from typing import Any

from leapwatch._estimate.running import Estimate
from leapwatch._explain.report import Finding, Report

_ON_DEMAND = {
    "check": "_explain.check",
    "benchmark": "_benchmark",
    "diagnose": "_explain.diagnose",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'leapwatch' has no attribute {name!r}")
    return getattr(import_module(f"leapwatch.{_ON_DEMAND[name]}"), name)


__all__ = ["Estimate", "Finding", "Report"]
