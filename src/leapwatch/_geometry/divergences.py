"""`divergences`: where they are, and whether a smaller step would cure them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from leapwatch._backends.dialects import NUMPYRO
from leapwatch._geometry.run import Run, by_batch
from leapwatch._report.phrases import counted, percent, which_chains
from leapwatch._report.report import Finding, Kind
from leapwatch._types import Options

# Sound models diverge now and then. Fewer than this are only counted, in the report's summary.
_LEAST_SHARE = 0.0025
_FEWEST = 3
_FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Failure:
    """The leapfrog step at which a replayed transition diverged.

    Attributes:
        nonfinite: Whether the model gave NaN or infinity, and not merely by overflow.
        position: Unconstrained, by site.
        gradient: By site, there or, if it overflowed, a step earlier.
        is_jump: Whether the density fell there in one finite step.
    """

    nonfinite: bool
    position: dict[str, np.ndarray]
    gradient: dict[str, np.ndarray]
    is_jump: bool = False


def hits_a_wall(failures: Sequence[Failure]) -> bool:
    """Whether most divergences come from a wall, which also bends the draws beside it."""
    return 2 * sum(f.nonfinite or f.is_jump for f in failures) > len(failures)


def divergences(
    run: Run, failures: Sequence[Failure], cause: Finding | None, hint: str = ""
) -> Finding | None:
    """``cause`` is a finding that accounts for them, and ``hint`` goes with a smaller step."""
    counts = run.divergences
    if counts is None:
        return None
    total, transitions = int(counts.sum()), run.total
    if "n_divergences" in run.stats:
        transitions *= run.thinning
    nonfinite = sum(failure.nonfinite for failure in failures)
    if total < (1 if nonfinite else max(_FEWEST, _LEAST_SHARE * transitions)):
        return None

    chains = run.numbers(counts.sum(1) > 0)
    message = f"{counted(total, 'transition')} diverged ({percent(total / transitions)})"
    if len(chains) < len(run.chains):
        message += f", all in {which_chains(chains)}"
    # In a funnel the steep site is known already, and the draws show where the neck is.
    steepest = None if cause else _steepest(run, failures)
    column, place = steepest or _shifted(run) or (None, "")
    advice, fix = _advice(run, len(failures), nonfinite, cause, gently=bool(hint))
    if not nonfinite and hits_a_wall(failures):
        advice = (
            "Most that were replayed met a jump in the density, which no step size avoids: "
            "declare that limit as a constraint in the prior, or smooth it."
        )
        fix = {}
    advice += f" {hint}" * bool(fix and hint)
    site, index = (None, None) if column is None else run.layout.locate(column)
    sites = (site,) if site else ()
    return Finding(Kind.DIVERGENCES, f"{message}{place}. {advice}", sites, index, chains, fix)


def _steepest(run: Run, failures: Sequence[Failure]) -> tuple[int, str] | None:
    """The slope that most replayed paths blew up on."""
    if not failures or not len(run.usable) or any(failure.nonfinite for failure in failures):
        return None
    slopes = np.array(
        [np.concatenate([f.gradient[s].ravel() for s in run.gradient_sites]) for f in failures]
    )
    steepness = np.abs(slopes[:, run.usable]) / np.sqrt(run.of_g.variance[run.usable])
    column = int(run.usable[np.bincount(steepness.argmax(1)).argmax()])
    return column, f", on a steep slope in {run.layout.label(column)}"


def _shifted(run: Run) -> tuple[int, str] | None:
    """The column in which the divergent transitions' draws differ most from the rest."""
    flags = run.stats.get("diverging")
    if flags is None or not flags.any() or not run.layout.size:
        return None
    flags = flags.astype(bool)
    means = by_batch(lambda x: x[flags].mean(0), run.x)
    shifts = (means - run.of_x.mean) / np.sqrt(run.of_x.variance)
    shifts = np.where(np.isfinite(shifts) & run.watched, shifts, 0)
    column = int(np.argmax(np.abs(shifts)))
    # A chain that stays put diverges again and again from one point, which counts once.
    points = len(np.unique(run.x[..., column][flags]))
    if abs(shifts[column]) * np.sqrt(points) <= -ndtri(_FALSE_ALARMS / 2 / len(shifts)):
        return None
    side = "high" if shifts[column] > 0 else "low"
    return column, f", more often at draws where {run.layout.label(column)} is {side}"


def _advice(
    run: Run, replayed: int, nonfinite: int, cause: Finding | None, gently: bool
) -> tuple[str, Options]:
    if nonfinite:
        where = f"see the {cause.kind} finding" if cause else "find the operation that gives it"
        return (
            f"Of {replayed} replayed, {nonfinite} met a NaN or infinite value, which no step size "
            f"avoids: {where}."
        ), {}
    fact = f"All {replayed} replayed are energy errors. " if replayed else ""
    if replayed == 1:
        fact = "The one replayed is an energy error. "
    if cause:
        return f"{fact}Cure the {cause.kind} finding first.", {}
    target = float(run.settings.get("target_accept_prob", 0.8))
    name, higher = run.dialect.acceptance, 0.99 if target < 0.99 else 0.999
    if not replayed and run.dialect.is_foreign:
        cure = f"try {run.dialect.setting(name, higher)}" if target < 0.999 else "reparameterise"
        return (
            "The draws do not tell a step that is too long from a NaN in the model. If the density "
            f"is finite and smooth there, {cure}."
        ), {}
    if not replayed:
        return (
            "Only a replay tells a step that is too long from a NaN in the model: sample with "
            "lw.MCMC and NUTS or HMC, and diagnose that object."
        ), {}
    if target >= 0.999:
        return f"{fact}Steps are already short: soften that slope, or reparameterise.", {}
    # Heavy tails diverge at any step size, so the smallest steps would only cost time.
    higher = 0.95 if gently and target < 0.94 else higher
    fix: Options = {name: higher} | ({"adapt_step_size": True} if run.dialect is NUMPYRO else {})
    return f"{fact}Steps are too long for the curvature there: use {name}={higher}.", fix
