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
    return bool(np.mean(_at_limit(run)) >= _LEAST_SHARE)


def _depths(run: Run) -> np.ndarray:
    if "tree_depth" in run.stats or "n_steps" not in run.stats:
        return run.stats.get("tree_depth", np.array(_DEFAULT_DEPTH))
    return np.ceil(np.log2(run.stats["n_steps"] + 1.0))


def _at_limit(run: Run) -> np.ndarray:
    """Where the trace does not say, the fullest trees, if they reach every library's default."""
    if "reached_max_treedepth" in run.stats:
        return run.stats["reached_max_treedepth"]
    is_counted = run.stats.keys() & {"tree_depth", "n_steps"} and run.length
    if not is_counted or not run.may_be_nuts:
        return np.zeros(1, bool)
    depths = _depths(run)
    limit = int(run.settings.get("max_tree_depth", max(depths.max(), _DEFAULT_DEPTH)))
    return run.stats["n_steps"] >= 2.0**limit - 1 if "n_steps" in run.stats else depths >= limit


def max_depth(run: Run) -> Finding | None:
    if not is_capped(run):
        return None
    shares = _at_limit(run).mean(1)
    cap = int(run.settings.get("max_tree_depth", _depths(run).max()))
    name = run.dialect.max_depth
    deeper = max(cap + 2, _DEFAULT_DEPTH)
    fact = f"{name}={cap}, where NUTS stops whether or not the path has turned. Use"
    if "reached_max_treedepth" not in run.stats and "max_tree_depth" not in run.settings:
        fact = f"a tree depth of {cap}. If that was the limit, which is not recorded, use"
    setting = run.dialect.setting(name, deeper)
    message = f"{percent(shares.mean())} of transitions reached {fact} {setting}."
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
    cause = ". Run"
    if run.lacks_gradients:
        cause = ": a run with gradients may show it. Failing that, run"
    message = (
        f"{run.layout.label(column)} has a {mixing.kind(column)} ESS of {rounded(ess)} (at least "
        f"{rounded(mixing.least_ess)} is needed) and R-hat {rhat_text(rhat)}"
        f"{f'; {count - 1} more mix poorly too' if count > 1 else ''}. Cause unknown"
        f"{cause} about {times}× longer."
    )
    return _poor_mixing(run, column, poor, message)


def _poor_mixing(run: Run, column: int, flags: np.ndarray, message: str) -> Finding:
    site, index = run.layout.locate(column)
    sites = tuple(dict.fromkeys([site, *run.layout.owners[flags]]))
    return Finding(Kind.POOR_MIXING, message, sites, index)
