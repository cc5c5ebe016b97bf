"""`max-depth` and `poor-mixing`: what is left to say when no cause was found."""

import math

import numpy as np

from leapwatch._geometry.mixing import Mixing, effective_size
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import listed, percent, rhat_text, rounded
from leapwatch._report.report import Finding, Kind

_LEAST_SHARE = 0.2
_DEFAULT_DEPTH = 10
_APART_RHAT = 1.1


def is_capped(run: Run) -> bool:
    return bool(np.mean(run.stats.get("reached_max_treedepth", 0)) >= _LEAST_SHARE)


def max_depth(run: Run) -> Finding | None:
    if not is_capped(run):
        return None
    shares = run.stats["reached_max_treedepth"].mean(1)
    depths = run.stats.get("tree_depth", np.array(_DEFAULT_DEPTH))
    cap = int(run.settings.get("max_tree_depth", depths.max()))
    name = run.dialect.max_depth
    deeper = max(cap + 2, _DEFAULT_DEPTH)
    message = (
        f"{percent(shares.mean())} of transitions reached {name}={cap}, where NUTS stops "
        f"whether or not the path has turned. Use {name}={deeper}."
    )
    if cap >= _DEFAULT_DEPTH:
        message += " What makes paths this long is unknown; a reparameterisation may save more."
    chains = () if shares.min() >= _LEAST_SHARE else run.numbers(shares >= _LEAST_SHARE)
    return Finding(Kind.MAX_DEPTH, message, chains=chains, fix={name: deeper})


def separate_modes(run: Run, mixing: Mixing) -> Finding | None:
    """Chains that disagree though each mixes well, which no better geometry would cure."""
    moves = (run.of_x.variances > 0).all(0) | run.discrete
    apart = np.flatnonzero(~(mixing.rhat <= _APART_RHAT) & moves)
    if len(run.chains) < 2 or not len(apart):
        return None
    column = int(apart[np.argmax(mixing.rhat[apart])])
    means = run.of_x.means[:, column]
    sds = np.sqrt(run.of_x.variances[:, column])
    own = (run.x[..., column] - means[:, None]) / np.where(sds > 0, sds, 1)[:, None]
    if np.ptp(means) <= 2 * sds.mean() or effective_size(own[..., None])[0] < mixing.least_ess:
        return None
    shown, units = run.means(column)
    message = (
        f"The chains are in separate modes: each is steady, but their means of "
        f"{run.layout.label(column)} are {listed([f'{mean:.3g}' for mean in shown])}{units} (R-hat "
        f"{rhat_text(mixing.rhat[column])}). A longer run will not help. If the modes mirror each "
        "other, constrain a sign or an order; if not, the chains do not tell their weights."
    )
    return _poor_mixing(run, column, mixing.rhat > _APART_RHAT, message)


def poor_mixing(run: Run, mixing: Mixing) -> Finding | None:
    poor = mixing.poor
    if not poor.any():
        return None
    column = int(np.argmin(np.where(poor, np.nan_to_num(mixing.ess), np.inf)))
    ess, rhat = mixing.ess[column], mixing.rhat[column]
    # The ESS of a short run is rough, hence twice the shortfall.
    times = max(math.ceil(2 * mixing.least_ess / np.fmax(ess, 1)), 2)
    count = int(poor.sum())
    message = (
        f"{run.layout.label(column)} has a {mixing.kind(column)} ESS of {rounded(ess)} (at least "
        f"{rounded(mixing.least_ess)} is needed) and R-hat {rhat_text(rhat)}"
        f"{f'; {count - 1} more mix poorly too' if count > 1 else ''}. Cause unknown. "
        f"Run about {times}× longer."
    )
    return _poor_mixing(run, column, poor, message)


def _poor_mixing(run: Run, column: int, flags: np.ndarray, message: str) -> Finding:
    site, index = run.layout.locate(column)
    sites = tuple(dict.fromkeys([site, *run.layout.owners[flags]]))
    return Finding(Kind.POOR_MIXING, message, sites, index)
