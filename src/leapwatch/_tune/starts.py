"""Where chains start: the first pilot's for a bare density, and the tuned kernel's."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from leapwatch._backends.numpyro.centring import Recentring, to_model
from leapwatch._driver.observations import all_finite
from leapwatch._model.layout import spaced
from leapwatch._tune.draws import Sites
from leapwatch._tune.pilots import CHAINS
from leapwatch._tune.trial import Trial

# The potential energy and its gradient, at a position in the model's variables.
Evaluate = Callable[[Sites], tuple[jax.Array, Sites]]

_MOST_STARTS, _MOST_NUMBERS = 64, 1_000_000
# How far beyond a draw a start may lie, as a share of the draw's distance from its chain's mean.
_REACHES = (1.0, 0.25)
# A start's potential may exceed its draw's by this much a dimension. A normal's does by 1.5.
_MOST_CLIMB = 4.0


def around(position: Sites, evaluate: Evaluate, key: jax.Array) -> Sites:
    """One start for each chain, within ±1 of this position where the density allows."""
    if not all_finite(evaluate(position)):
        raise ValueError(
            "The potential_fn or its gradient is not finite at init_params, which no tuning can "
            "cure. Start elsewhere, or guard the operation that fails there."
        )
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    starts = [position]
    while len(starts) < CHAINS:
        moved = {s: z + rng.uniform(-1, 1, z.shape).astype(z.dtype) for s, z in position.items()}
        starts.append(moved if all_finite(evaluate(moved)) else position)
    return {site: np.stack([start[site] for start in starts]) for site in position}


def beyond(
    trial: Trial, centrings: Sequence[Recentring], evaluate: Evaluate
) -> tuple[Sites, Sites]:
    """Some of a trial's draws in the sampler's variables, and a sound reach outward from each."""
    assert trial.draws
    length, width = trial.draws.length // trial.chains, trial.draws.width
    rows = np.array(
        spaced(range(trial.draws.length), max(min(_MOST_STARTS, _MOST_NUMBERS // width), 8))
    )
    draws, chains = trial.draws.at(rows).in_sampler_space(centrings).x, rows // length
    reach = {site: np.zeros_like(z) for site, z in draws.items()}

    def energy(position: Sites) -> float:
        z, volume = to_model(centrings, position)
        found = evaluate(z)
        return float(found[0]) - volume if all_finite(found) else np.inf

    for i, chain in enumerate(chains):
        here = {site: np.asarray(z[i]) for site, z in draws.items()}
        limit = energy(here) + _MOST_CLIMB * (width + 2)
        for share in _REACHES:
            step = {s: share * (z[i] - z[chains == chain].mean(0)) for s, z in draws.items()}
            if energy({s: np.asarray(here[s] + step[s]) for s in here}) < limit:
                for site in reach:
                    reach[site][i] = step[site]
                break
    return draws, reach
