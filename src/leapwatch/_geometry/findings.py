"""Puts the findings in order, causes before symptoms and wrong answers before slow ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from leapwatch._driver.recording import FEWEST_FOR_GEOMETRY
from leapwatch._geometry import frozen, symptoms
from leapwatch._geometry.bias import bias
from leapwatch._geometry.correlation import correlation
from leapwatch._geometry.divergences import Failure, divergences, hits_a_wall
from leapwatch._geometry.energy import low_energy
from leapwatch._geometry.funnel import Funnel, find_funnel, from_draws
from leapwatch._geometry.mixing import Mixing, measure_mixing
from leapwatch._geometry.run import Run
from leapwatch._geometry.scale import scale
from leapwatch._geometry.trust import reasons_for_doubt
from leapwatch._report.report import Finding, Kind

FEWEST_DRAWS = 10


# Each of these looks like bad geometry, and has to be cured first.
_HIDE_GEOMETRY = {
    Kind.BROADCAST,
    Kind.BAD_INIT,
    Kind.WRONG_GRADIENT,
    Kind.IMPROPER,
    Kind.SATURATED,
    Kind.NO_GRADIENT,
}
# Chains this far apart have not found the posterior, and their divergences say nothing of it.
_LOST_RHAT = 1.2


class Shape(NamedTuple):
    """What the model says of a posterior's shape.

    Attributes:
        is_biased: Whether the finding keeps the chains from part of the posterior.
        hint: What else may help where divergences are all that is left.
    """

    finding: Finding | None = None
    is_biased: bool = False
    hint: str = ""


class Adviser(Protocol):
    """Reads the model, to say what can be done where the draws show trouble."""

    def shape(self, run: Run, funnel: Funnel | None, slow: np.ndarray) -> Shape:
        """``slow`` flags the columns that are in trouble."""

    def about_ridge(self, run: Run, ridge: Finding) -> Finding:
        """The same finding, with what the model adds."""

    def bad_start(self) -> Finding | None: ...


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
    adviser: Adviser | None = None


@dataclass(frozen=True)
class Diagnosis:
    """The findings, the mixing of the chains that moved, and any reasons not to use the draws."""

    findings: tuple[Finding, ...]
    mixing: Mixing | None = None
    doubts: Sequence[str] = ()

    @property
    def ess(self) -> float | None:
        """The smallest bulk ESS."""
        if self.mixing is None or not np.isfinite(self.mixing.bulk).any():
            return None
        return float(np.nanmin(self.mixing.bulk))


def examine(run: Run, model: ModelEvidence) -> Diagnosis:
    faults = list(model.faults)
    if run.length < FEWEST_DRAWS or not run.layout.size:
        found = _present(*faults, divergences(run, model.failures, _first(*faults)))
        return Diagnosis(found, None, reasons_for_doubt(run, None, found))
    stuck = frozen.stuck_chains(run)
    moving = run.only(~stuck) if 0 < stuck.sum() < len(stuck) else run
    mixing = None if stuck.all() else measure_mixing(moving)
    lost = bool(stuck.any()) or bool(mixing and np.nanmax(mixing.rhat, initial=1) > _LOST_RHAT)
    faults += _faults_in_draws(run, stuck, lost, model)
    halted = frozen.stuck_chain(run, stuck)
    if mixing is None:
        diverged = divergences(run, model.failures, _first(*faults, halted))
        found = _present(*faults, halted, diverged)
        return Diagnosis(found, None, reasons_for_doubt(run, None, found))

    kinds, judged = {fault.kind for fault in faults}, run.length >= FEWEST_FOR_GEOMETRY
    coarse, energy = Kind.PRECISION in kinds, low_energy(moving) if judged else None
    shape, mismatch, ridge, biased = Shape(), None, None, None
    if judged and not kinds & _HIDE_GEOMETRY:
        if not hits_a_wall(model.failures):
            shape, mismatch, ridge = _geometry(moving, mixing, model, bool(energy), coarse)
        skipped = mixing.poor & bool(
            ridge or mismatch or coarse or (shape.finding and not shape.is_biased)
        )
        biased = bias(moving, skipped, _bias_advice(run, _first(*faults, shape.finding), model))
    stuck_diverged = halted if stuck.any() and not np.any(moving.divergences) else None
    scaling = _first(mismatch, ridge) if lost or mixing.poor.any() else None
    cause = _first(*faults, stuck_diverged, shape.finding, scaling)
    diverged = divergences(run, model.failures, cause, shape.hint)
    hidden = (
        coarse or kinds & _HIDE_GEOMETRY or getattr(shape.finding, "kind", "") == Kind.UNIDENTIFIED
    )
    modes = None if hidden else symptoms.separate_modes(moving, mixing)
    left = None
    if not _first(*faults, shape.finding, ridge, mismatch, modes):
        # A jump in the density shortens the step, and so deepens the trees.
        jumps = biased or hits_a_wall(model.failures)
        left = (None if jumps else symptoms.max_depth(moving)) or energy
        left = left or (None if diverged else symptoms.poor_mixing(moving, mixing))
    ranked = [*faults, halted, shape.finding, scaling if diverged and cause is scaling else None]
    ranked += [diverged, modes, biased, mismatch, ridge, left]
    seen = _present(
        *faults, halted, shape.finding if shape.is_biased else None, diverged, energy, biased
    )
    once = {id(finding): finding for finding in _present(*ranked)}
    return Diagnosis(
        tuple(once.values()), mixing, reasons_for_doubt(moving, mixing if judged else None, seen)
    )


def _faults_in_draws(
    run: Run, stuck: np.ndarray, lost: bool, model: ModelEvidence
) -> list[Finding]:
    """Those that the model's own faults do not account for."""
    known = {fault.kind for fault in model.faults}
    if known & {Kind.IMPROPER, Kind.SATURATED}:
        return []
    if lost and not known and model.adviser and (start := model.adviser.bad_start()):
        return [start]
    wandering = None if model.checked else frozen.runaway(run)
    found = _present(frozen.nonfinite(run), wandering or frozen.precision(run, stuck))
    return [finding for finding in found if finding.kind not in known]


def _geometry(
    run: Run, mixing: Mixing, model: ModelEvidence, low_on_energy: bool, coarse: bool
) -> tuple[Shape, Finding | None, Finding | None]:
    """The posterior's shape, a wrong mass matrix and a ridge, each unless another explains it."""
    ess, count = Diagnosis((), mixing).ess, run.gradient_count
    cost_per_draw = count / ess if count and ess else None
    funnel, ridge = find_funnel(run), correlation(run, cost_per_draw)
    if model.adviser:
        troubled = any(
            [funnel, ridge, low_on_energy, symptoms.is_capped(run), divergences(run, (), None)]
        )
        shape = model.adviser.shape(run, funnel, mixing.poor | troubled)
    else:
        shape = Shape(from_draws(run, funnel), True) if funnel else Shape()
    # A funnel can stand beside a ridge in other sites. Any other shape is the ridge's own cause.
    tied = ridge.sites[: 1 if shape.is_biased else None] if ridge else ()
    if shape.finding and set(tied) & set(shape.finding.sites):
        ridge = None
    if ridge and model.adviser:
        ridge = model.adviser.about_ridge(run, ridge)
    # In a funnel no mass matrix is right, and a frozen column has no scale.
    return shape, None if shape.finding or funnel or coarse else scale(run, cost_per_draw), ridge


def _bias_advice(run: Run, cause: Finding | None, model: ModelEvidence) -> str:
    if cause:
        return f"Estimates may be off until the {cause.kind} finding is cured."
    if model.checked:
        return (
            "The gradient passed its check, so either the chains miss part of the posterior, or "
            "the density has a jump or an edge: smooth it, or declare it as a constraint."
        )
    return (
        "Either the chains miss part of the posterior, the density has a jump, or the gradient is "
        f"wrong. Rule out the last with {run.language.check}."
    )


def _present(*findings: Finding | None) -> tuple[Finding, ...]:
    return tuple(filter(None, findings))


def _first(*findings: Finding | None) -> Finding | None:
    return next(filter(None, findings), None)
