"""`stuck-chain`: a chain that has stopped, or a site that stands still while its chain moves."""

from dataclasses import replace

import numpy as np

from leapwatch._findings.advice import start_from
from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import PASSED, Failed, Outcome, outcome_of
from leapwatch._geometry import frozen
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    percent,
    rounded,
    which_chains,
)
from leapwatch._report.report import Finding, Kind
from leapwatch._report.stuck import is_collapsed, longest_pause

# Under this acceptance rate, a fixed step is plainly too long.
_FEW_ACCEPTED = 0.05


def detect(evidence: Evidence) -> Outcome:
    run, stuck = evidence.run, evidence.stuck
    if stuck.any():
        # It accounts for the divergences only if the other chains have none.
        is_cause = stuck.all() or not np.any(evidence.moving.divergences)
        return Failed(_stuck_chain(run, stuck), is_cause=bool(is_cause))
    if evidence.stage is Stage.LIVE:
        return PASSED
    found = _stuck_site(run)
    if not found and run.constrained:
        found = _stuck_site(run.constrained)
    return outcome_of(found)


def _stuck_chain(run: Run, stuck: np.ndarray) -> Draft:
    chain, chains = int(np.argmax(stuck)), run.numbers(stuck)
    message = f"Chain {chains[0]} {_symptom(run, chain, stuck)}"
    message += f"; {which_chains(chains[1:])} did no better." if chains[1:] else "."
    column = _steepest(run, chain, stuck)
    site, index = (None, None) if column is None else run.layout.locate(column)
    if column is not None:
        means, units = run.means(column)
        message += (
            f" The gradient there is steepest in {run.layout.label(column)}, at "
            f"{means[chain]:.3g}{units}."
        )
    found = Draft(Kind.STUCK_CHAIN, message, (site,) if site else (), index, chains)
    if not stuck.all():
        healthy = int(np.argmin(stuck))
        advice = (
            "Do not use its draws. Find what is singular there, or start where chain "
            f"{run.chains[healthy]} ended"
        )
        return start_from(found, advice, run, healthy)
    step, rate = frozen.step_sizes(run), run.stats.get("acceptance_rate", np.ones(1))
    # The chains of a tuned run share the step size that they adapted.
    is_fixed = step.min() == step.max() and not run.is_tuned
    if is_fixed and rate.mean() < _FEW_ACCEPTED and not is_collapsed(step[0]):
        fix = {"adapt_step_size": True} if run.settings.get("tuning_steps") else {}
        advice = f"A step size of {rounded(step[0])} is too long: let a warmup adapt it."
        return replace(found, fix=fix, advice=advice)
    return replace(found, advice="Cause unknown.")


def _symptom(run: Run, chain: int, stuck: np.ndarray) -> str:
    if frozen.collapsed_chains(run)[chain]:
        step = frozen.step_sizes(run)
        others = "" if stuck.all() else f", against {step[~stuck].max():.2g} elsewhere"
        return f"has a step size of {step[chain]:.2g}{others}"
    if (pause := longest_pause(run.moves[chain])) > run.length / 2:
        return f"stays at one point for {pause} of its {run.length} draws"
    return f"moves in {percent(run.moves[chain].mean())} of its draws"


def _steepest(run: Run, chain: int, stuck: np.ndarray) -> int | None:
    squares = run.of_g.variances + run.of_g.means**2
    own = squares[chain] / (1 if stuck.all() else squares[~stuck].mean(0))
    return int(np.nanargmax(own)) if (own > 0).any() else None


def _stuck_site(run: Run) -> Finding | None:
    if not (still := frozen.still_columns(run)).any():
        return None
    column = int(np.argmax(still.any(0)))
    site, index = run.layout.locate(column)
    chains = run.numbers(still[:, column])
    message = (
        f"{run.layout.label(column)} never changes in {which_chains(chains)}, so its R-hat and "
        "ESS mean nothing. Unless it is a constant by design, either nothing updates it or its "
        "steps are lost to rounding: check its Gibbs update, or sample it in float64."
    )
    return Finding(Kind.STUCK_CHAIN, message, (site,), index, chains)
