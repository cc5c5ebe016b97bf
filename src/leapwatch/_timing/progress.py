"""The record of one chunk of one chain, which feeds callbacks, checkpoints and the trace."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leapwatch._pickles import stored
from leapwatch._report.report import Finding
from leapwatch._timing.timing import Phase, Timing

# Vehtari et al. (2021), arXiv:1903.08008, ask for 100 effective draws a chain.
ESS_PER_CHAIN = 100


@stored
@dataclass(frozen=True)
class Progress:
    """What a callback is told after each chunk of each chain.

    The arrays hold the chunk's new draws along their first axis. Under thinning there may be none.

    Attributes:
        chain: The chain's number, from zero.
        phase: ``"warmup"`` or ``"sampling"``. No chunk spans both.
        iteration: How many iterations this chain has done, warmup included.
        total: How many it is to do.
        timing: This chain's timing so far.
        draws: Constrained values by site, as in ``get_samples()``.
        gradients: The log-density's gradient by site, in unconstrained space.
        stats: Sampler statistics, named as in the trace's ``sample_stats``.
        elapsed: Seconds since the run was called, initialisation and compilation included.
        divergences: This chain's divergences so far in this phase, thinned-out ones included.
        findings: Provisional findings from all chains' latest iterations. There are none in the
            first seconds, and a later analysis may withdraw one.
    """

    chain: int
    phase: Phase
    iteration: int
    total: int
    timing: Timing
    draws: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    gradients: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    stats: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    elapsed: float = 0.0
    divergences: int = 0
    findings: tuple[Finding, ...] = ()


Callback = Callable[[Progress], object]


@stored
class StopSampling(Exception):
    """Raise this in a callback to end the run and keep its draws.

    Its message becomes the run's ``stop_reason``.
    """


class EffectiveDraws(NamedTuple):
    """The least ESS so far.

    Attributes:
        is_upper_bound: Whether only the parameters likeliest to be slow were measured.
        done: The share of the run's draws that have been made.
    """

    ess: float
    is_upper_bound: bool
    per_second: float
    done: float
