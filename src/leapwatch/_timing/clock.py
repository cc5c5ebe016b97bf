"""The clocks. Call one as ``clock.now()``, so that tests can put a fake in its place.

``now`` times work. The other two serve only to notice that the process was suspended.
"""

from time import monotonic as steady
from time import perf_counter as now
from time import process_time as busy

__all__ = ["busy", "now", "steady"]
