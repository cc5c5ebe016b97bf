"""Puts the findings in order, causes before symptoms and wrong answers before slow ones."""

from dataclasses import dataclass

import numpy as np

from leapwatch._geometry import frozen, symptoms
from leapwatch._geometry.bias import bias
from leapwatch._geometry.correlation import correlation
from leapwatch._geometry.divergences import Failure, divergences
from leapwatch._geometry.funnel import funnel
from leapwatch._geometry.mixing import Mixing, measure_mixing
from leapwatch._geometry.run import Run
from leapwatch._geometry.scale import scale
from leapwatch._report.report import Finding, Kind

FEWEST_DRAWS = 10
FEWEST_FOR_GEOMETRY = 50


@dataclass(frozen=True)
class ModelEvidence:
    """What the model itself gave, where we have it.

    Attributes:
        checked: Whether `check` looked at the density and its gradient.
        faults: What it found.
        failures: The divergences that were replayed.
        notes: What could not be looked at.
    """

    checked: bool = False
    faults: tuple[Finding, ...] = ()
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    """The findings, and the mixing of the chains that moved."""

    findings: tuple[Finding, ...]
    mixing: Mixing | None = None

    @property
    def ess(self) -> float | None:
        """The smallest bulk ESS."""
        if self.mixing is None or not np.isfinite(self.mixing.bulk).any():
            return None
        return float(np.nanmin(self.mixing.bulk))


def examine(run: Run, model: ModelEvidence) -> Diagnosis:
    faults = list(model.faults)
    if run.length < FEWEST_DRAWS or not run.layout.size:
        return Diagnosis(_present(*faults, divergences(run, model.failures, _first(*faults))))
    stuck = frozen.stuck_chains(run)
    coarse = frozen.precision(run, stuck)
    known = {fault.kind for fault in faults}
    faults += [f for f in (frozen.nonfinite(run), coarse) if f and f.kind not in known]
    halted = frozen.stuck_chain(run, stuck)
    if stuck.all():
        diverged = divergences(run, model.failures, _first(*faults, halted))
        return Diagnosis(_present(*faults, halted, diverged))

    moving = run.only(~stuck) if stuck.any() else run
    mixing = measure_mixing(moving)
    ess, count = Diagnosis((), mixing).ess, moving.gradient_count
    neck = ridge = mismatch = biased = None
    # A wrong gradient looks just like bad geometry.
    if run.length >= FEWEST_FOR_GEOMETRY and Kind.WRONG_GRADIENT not in known:
        neck = funnel(moving)
        ridge = correlation(moving, count / ess if count and ess else None)
        # In a funnel no mass matrix is right, and a frozen column has no scale.
        mismatch = None if neck or coarse else scale(moving)
        skipped = mixing.poor & bool(ridge or mismatch or coarse)
        biased = bias(moving, skipped, _bias_advice(_first(*faults, neck), model))
    stuck_diverged = halted if stuck.any() and not np.any(moving.divergences) else None
    diverged = divergences(run, model.failures, _first(*faults, stuck_diverged, neck))
    modes = None if coarse else symptoms.separate_modes(moving, mixing)
    left = None
    if not _first(*faults, neck, ridge, mismatch, modes):
        left = symptoms.max_depth(moving) or (
            None if diverged else symptoms.poor_mixing(moving, mixing)
        )
    ranked = _present(*faults, halted, neck, diverged, modes, biased, mismatch, ridge, left)
    return Diagnosis(ranked, mixing)


def _bias_advice(cause: Finding | None, model: ModelEvidence) -> str:
    if cause:
        return f"Estimates may be off until the {cause.kind} finding is cured."
    if model.checked:
        return (
            "The gradient passed its check, so either the chains miss part of the posterior, or "
            "the density has a jump or an edge: smooth it, or declare it as a constraint."
        )
    return (
        "Either the chains miss part of the posterior, the density has a jump, or the gradient is "
        "wrong. Rule out the last with lw.check(model)."
    )


def _present(*findings: Finding | None) -> tuple[Finding, ...]:
    return tuple(filter(None, findings))


def _first(*findings: Finding | None) -> Finding | None:
    return next(filter(None, findings), None)
