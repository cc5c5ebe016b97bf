"""Whether a run's draws can be used, which is a separate question from how slowly they came."""

from collections.abc import Sequence

import numpy as np

from leapwatch._geometry.mixing import Mixing, rhat_by_chance
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import rhat_text, rounded
from leapwatch._report.report import Finding, Kind
from leapwatch._timing.progress import ESS_PER_CHAIN

# No R-hat above this passes as chance, however many parameters there are.
_MOST_RHAT = 1.05
_REASONS = {
    Kind.BAD_DATA: "the data are at fault",
    Kind.BROADCAST: "observations count many times over",
    Kind.NONFINITE_VALUE: "the density is not finite in places",
    Kind.NONFINITE_GRADIENT: "the gradient is not finite in places",
    Kind.WRONG_GRADIENT: "the gradient is wrong",
    Kind.IMPROPER: "the posterior is improper",
    Kind.SATURATED: "the likelihood is clamped",
    Kind.PRECISION: "floats are too coarse",
    Kind.STUCK_CHAIN: "a chain or a site is stuck",
    Kind.FUNNEL: "a funnel's neck is undersampled",
    Kind.DIVERGENCES: "transitions diverged",
    Kind.LOW_ENERGY: "E-BFMI is low",
    Kind.BIAS: "the draws do not fit their gradients",
}


def reasons_for_doubt(run: Run, mixing: Mixing | None, faults: Sequence[Finding]) -> list[str]:
    """``faults`` are all that was seen, whether or not a cause hides it in the report."""
    reasons = [_REASONS[kind] for kind in dict.fromkeys(f.kind for f in faults) if kind in _REASONS]
    if mixing is None:
        return reasons
    # R-hat also compares spreads, for which even NUTS has at most half as many effective draws.
    ess = np.clip(np.nan_to_num(mixing.ess), 1, run.total / 2)
    limits = np.minimum(rhat_by_chance(run, ess), _MOST_RHAT)
    if (apart := mixing.rhat > limits).any():
        column = int(np.argmax(np.where(apart, mixing.rhat, 0)))
        reasons.append(f"R-hat is {rhat_text(mixing.rhat[column])} for {run.layout.label(column)}")
    column, needed = int(np.argmin(np.nan_to_num(mixing.ess))), ESS_PER_CHAIN * len(run.chains)
    if not mixing.ess[column] >= needed:
        reasons.append(
            f"the {mixing.kind(column)} ESS of {run.layout.label(column)} is "
            f"{rounded(mixing.ess[column])}, where {needed:,} are needed"
        )
    return reasons
