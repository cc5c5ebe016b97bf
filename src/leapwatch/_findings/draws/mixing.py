"""`poor-mixing`: chains that disagree, or that have too few effective draws."""

import math
from collections.abc import Iterator

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.convergence import Convergence, measure_convergence
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import (
    rhat_text,
    rounded,
)
from leapwatch._report.report import Finding, Kind

# An ESS that is too low is also rough, so the draws that we ask for have this much to spare.
_SPARE = 1.5


def detect_disagreement(evidence: Evidence) -> Outcome:
    for run, found in _in_both_units(evidence):
        if found.apart.any():
            rhat = np.nan_to_num(found.mixing.rhat, nan=np.inf)
            column = int(np.argmax(np.where(found.apart, rhat, 0)))
            return Failed(_word(run, found), reason=_rhat_of(run, found, column))
    return PASSED


def detect_too_few_draws(evidence: Evidence) -> Outcome:
    for run, found in _in_both_units(evidence):
        if found.short.any():
            column = _slowest(found, found.short)
            reason = f"{_shortfall(run, found, column)}; {_more_draws(run, found, column)}"
            # Where the run is only short, the first line of the report has said it all.
            if (found.mixing.poor & found.short).any():
                return Failed(_word(run, found), reason=reason)
            return Failed(reason=reason)
    return PASSED


def _in_both_units(evidence: Evidence) -> Iterator[tuple[Run, Convergence]]:
    """A simplex or a Cholesky factor has other elements in the user's units."""
    yield evidence.settled, evidence.convergence
    if constrained := evidence.settled.constrained:
        yield constrained, measure_convergence(constrained)


def _slowest(found: Convergence, among: np.ndarray) -> int:
    return int(np.argmin(np.where(among, np.nan_to_num(found.mixing.ess), np.inf)))


def _rhat_of(run: Run, found: Convergence, column: int) -> str:
    return f"R-hat is {rhat_text(found.mixing.rhat[column])} for {run.layout.label(column)}"


def _shortfall(run: Run, found: Convergence, column: int) -> str:
    ess = found.mixing.ess[column]
    if ess >= found.needed:
        return _rhat_of(run, found, column)
    return (
        f"the {found.mixing.kind(column)} ESS of {run.layout.label(column)} is "
        f"{rounded(np.floor(ess))}, where {found.needed:,} are needed"
    )


def _more_draws(run: Run, found: Convergence, column: int) -> str:
    shortfall = max(found.needed / np.fmax(found.mixing.ess[column], 1), 1)
    draws = _SPARE * shortfall * run.length * run.thinning
    step = 10 ** (math.floor(math.log10(draws)) - 1)
    draws = math.ceil(draws / step) * step
    if run.settings.get("checkpointed"):
        return f"run again with num_samples={draws}, which goes on from the checkpoint"
    return f"about {draws:,} a chain should do"


def _word(run: Run, found: Convergence) -> Finding:
    mixing, column = found.mixing, _slowest(found, found.failing)
    message = (
        f"{run.layout.label(column)} has a {mixing.kind(column)} ESS of "
        f"{rounded(mixing.ess[column])} and R-hat {rhat_text(mixing.rhat[column])}"
    )
    if others := int(found.failing.sum()) - 1:
        message += f"; {others} more mix poorly too"
    message += ". Cause unknown."
    if run.lacks_gradients:
        message += " A run that stores gradients may show it."
    message += f" For enough draws, {_more_draws(run, found, column)}."
    site, index = run.layout.locate(column)
    sites = tuple(dict.fromkeys([site, *run.layout.owners[found.failing]]))
    return Finding(Kind.POOR_MIXING, message, sites, index)
