"""Turns timed chunks into a `Timing`: a fading one for the live line, and totals for afterwards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leapwatch._timing.running import DECAY, RunningEstimate, pool
from leapwatch._timing.timing import Phase, Timing, Unit
from leapwatch._types import Options

_FIGURES = ("gradient", "value", "iteration", "gradients_per_iteration")
_DRIFT_FACTOR = 3
_STRETCHES = 10
# A shorter stretch shows the machine's noise and the clock's, not the model's cost.
_LEAST_STRETCH = 0.1


class _Rates:
    """Seconds per evaluation and per iteration, over the same rounds."""

    def __init__(self, cold_rounds: int, decay: float = DECAY) -> None:
        self._evaluation = RunningEstimate(cold_rounds, decay)
        self._iteration = RunningEstimate(cold_rounds, decay)

    def add(self, iterations: int, evaluations: int, seconds: float, overhead: float) -> None:
        self._iteration.add(iterations, seconds, overhead)
        self._evaluation.add(evaluations, seconds, overhead)

    def timing(self, unit: Unit | None) -> Timing:
        evaluation, iteration = self._evaluation.estimate, self._iteration.estimate
        gradient = evaluation if unit == "gradient" else None
        per_iteration = None
        if gradient and iteration and gradient.seconds:
            # Both estimates weigh the same rounds alike, so their ratio is the mean count.
            per_iteration = iteration.seconds / gradient.seconds
        return Timing(gradient, evaluation if unit == "value" else None, iteration, per_iteration)


class Meter:
    """One chain's timed chunks."""

    def __init__(self, unit: Unit | None) -> None:
        self._unit = unit
        self._recent = _Rates(cold_rounds=1)
        self._totals: dict[Phase, _Rates] = {"warmup": _Rates(0, 1.0), "sampling": _Rates(0, 1.0)}
        # Not pooled from the phases: a moment's warmup is a bound, which a long run need not be.
        self._whole = _Rates(0, 1.0)
        self._is_cold = True
        self.seconds: dict[Phase, float] = {"warmup": 0.0, "sampling": 0.0}

    def add(
        self, phase: Phase, iterations: int, evaluations: int, seconds: float, overhead: float
    ) -> None:
        self.seconds[phase] += seconds
        self._recent.add(iterations, evaluations, seconds, overhead)
        if not self._is_cold:
            for rates in (self._totals[phase], self._whole):
                rates.add(iterations, evaluations, seconds, overhead)
        self._is_cold = False

    def add_earlier(
        self, phase: Phase, iterations: int, evaluations: int, seconds: float, is_bound: bool
    ) -> None:
        """Count in the totals what an earlier process did of this run."""
        for rates in (self._totals[phase], self._whole):
            rates.add(iterations, evaluations, seconds, seconds if is_bound else 0.0)

    def timing(self, shared: Timing, lockstep_waste: float | None = None) -> Timing:
        """The recent figures, with the costs that all chains share."""
        return replace(
            self._recent.timing(self._unit),
            compilations=shared.compilations,
            init_seconds=shared.init_seconds,
            compile_seconds=shared.compile_seconds,
            warmup_seconds=self.seconds["warmup"],
            sampling_seconds=self.seconds["sampling"],
            lockstep_waste=lockstep_waste,
        )

    def totals(self, recent: Timing) -> Timing:
        """The same timing, with totals in place of its recent figures."""
        phases = {name: _final(rates.timing(self._unit)) for name, rates in self._totals.items()}
        whole = _final(self._whole.timing(self._unit))
        if whole.iteration is None:
            return recent
        changes: Options = {name: getattr(whole, name) for name in _FIGURES}
        changes |= {str(name): part for name, part in phases.items() if part.iteration}
        return replace(recent, **changes)


def _final(timing: Timing) -> Timing:
    """A total does not move any more."""
    figures = {name: getattr(timing, name) for name in _FIGURES[:3]}
    return replace(timing, **{k: replace(v, settled=True) for k, v in figures.items() if v})


def pool_rates(parts: Sequence[Timing]) -> Timing:
    counted = [
        (t.gradients_per_iteration, t.iteration.count)
        for t in parts
        if t.gradients_per_iteration is not None and t.iteration
    ]
    return Timing(
        gradient=pool(t.gradient for t in parts),
        value=pool(t.value for t in parts),
        iteration=pool(t.iteration for t in parts),
        gradients_per_iteration=(
            sum(mean * n for mean, n in counted) / sum(n for _, n in counted) if counted else None
        ),
    )


def pool_timings(chains: Sequence[Timing], running: float, postprocess: float) -> Timing:
    """Join the chains of a run, during ``running`` seconds of which at least one was at work."""
    warmup = sum(t.warmup_seconds for t in chains)
    sampling = sum(t.sampling_seconds for t in chains)
    # Chains overlap in time and in phase, so the wall time is shared out by their own seconds.
    scale = min(running / (warmup + sampling), 1.0) if warmup + sampling else 0.0
    wastes = [t.lockstep_waste for t in chains if t.lockstep_waste is not None]
    warm, sampled = (
        [getattr(t, p) for t in chains if getattr(t, p)] for p in ("warmup", "sampling")
    )
    drifts = [cost for t in chains for cost in t.drift or ()]
    return replace(
        pool_rates(chains),
        compilations=chains[0].compilations,
        init_seconds=chains[0].init_seconds,
        compile_seconds=chains[0].compile_seconds,
        warmup_seconds=warmup * scale,
        sampling_seconds=sampling * scale,
        postprocess_seconds=postprocess,
        lockstep_waste=sum(wastes) / len(wastes) if wastes else None,
        warmup=pool_rates(warm) if warm else None,
        sampling=pool_rates(sampled) if sampled else None,
        drift=(min(drifts), max(drifts)) if drifts else None,
    )


def find_drift(seconds: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """The least and most cost in stretches of equal time, if they are far apart."""
    elapsed = np.cumsum(seconds)
    stretches = int(min(_STRETCHES, elapsed[-1] / _LEAST_STRETCH)) if len(elapsed) else 0
    if stretches < 2:
        return None
    starts = np.unique(np.searchsorted(elapsed, np.arange(stretches) * elapsed[-1] / stretches))
    costs = np.add.reduceat(seconds, starts) / np.maximum(np.add.reduceat(counts, starts), 1)
    least, most = float(costs.min()), float(costs.max())
    return (least, most) if most >= _DRIFT_FACTOR * least else None
