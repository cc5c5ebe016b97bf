"""The one clock. Call it as ``clock.now()``, so that tests can put a fake in its place."""

from time import perf_counter as now

__all__ = ["now"]
