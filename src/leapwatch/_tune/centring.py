"""Chooses each element's centring, to minimise Σ sd(x) × sd(g) over a pilot's draws."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from leapwatch._backends.numpyro.centring import Centring, Parent
from leapwatch._tune.draws import Draws, summed_for
from leapwatch._tune.wiring import LEAST_POWER, MOST_POWER, Wiring, find_wiring

_MOST_CENTRINGS = 12
_LEAST_GAIN = 0.1
# Where no element wants more than this, or a lone one twice this, centring in full could only harm.
_WEAK_POWER = 0.3
# How many draws' worth of evidence it takes to move an element from its site's common value.
_PRIOR_DRAWS = np.array([10.0, 1.0, 10.0])
_STEPS = 80


def propose(draws: Draws) -> tuple[tuple[Centring, ...], tuple[Centring, ...]]:
    """Centrings by element, and the same ones applied in full to whole sites."""
    fitted: list[Centring] = []
    whole: list[Centring] = []
    tried: set[tuple[str, Parent]] = set()
    while len(tried) < _MOST_CENTRINGS and (wiring := find_wiring(draws, tried)):
        tried.add((wiring.site, wiring.scale))
        centring = _fit(draws, _uniform(draws, wiring, wiring.power * wiring.weights))
        moved = draws.in_sampler_space([centring])
        strongest = np.max(np.abs(centring.power))
        if (
            strongest > LEAST_POWER
            and _cost(moved, centring) < _cost(draws, centring) - _LEAST_GAIN
        ):
            fitted.append(centring)
            is_strong = strongest > _WEAK_POWER * (1 if centring.power.ndim else 2)
            whole.append(_uniform(draws, wiring, np.sign(wiring.power)) if is_strong else centring)
            draws = moved
    return tuple(fitted), tuple(whole)


def _cost(draws: Draws, centring: Centring) -> float:
    sites = {centring.site, *(parent.site for parent in (centring.scale, centring.loc) if parent)}
    return sum(float(draws.inflation(site).sum()) for site in sorted(sites))


def _movable(draws: Draws, site: str, *parents: Parent | None) -> np.ndarray:
    """A parent within the site itself has to stay as it is."""
    flags = np.ones(draws.x[site].shape[1:])
    for parent in parents:
        if parent and parent.site == site:
            flags.reshape(-1)[parent.element] = 0
    return flags


def _uniform(draws: Draws, wiring: Wiring, power: np.ndarray) -> Centring:
    site, scale, loc = wiring[:3]
    lead, movable = (draws.length,), _movable(draws, site, scale, loc)
    offset = (draws.x[site] - (loc.value(draws.x, lead) if loc else 0))[:, movable > 0]
    # A site narrows towards zero, or towards its location, unless it lies far from there.
    centre = offset.mean() if wiring.power > 0 and abs(offset.mean()) > 2 * offset.std() else 0.0
    origin = scale.value(draws.x, lead).mean(0)
    kept = 1 - np.minimum(np.abs(power), 1) * movable
    return Centring(
        site, scale, loc, *map(np.asarray, (origin, power * movable, centre * movable, kept))
    )


def _fit(draws: Draws, start: Centring) -> Centring:
    (site, scale, loc), lead = start.wiring, (draws.length,)
    x, g, movable = draws.x[site], draws.g[site], _movable(draws, site, scale, loc)
    s = scale.value(draws.x, lead) - start.origin
    h = loc.value(draws.x, lead) if loc else 0.0
    first = np.stack([start.power, start.centre, start.kept])
    units = np.stack([movable, movable * x.std(0), movable])
    stiffness = (_PRIOR_DRAWS / draws.length).reshape(3, *(1,) * movable.ndim)
    # The cost is steepest in elements that the data pin down, so those take smaller steps.
    steepness = [(g * (x - h - start.centre)).std(0), draws.inflation(site), g.std(0) * np.std(h)]
    pace = 1 / np.sqrt(np.fmax(np.stack(steepness), 1))

    def through(parent: Parent, terms: np.ndarray) -> tuple[float, np.ndarray]:
        """A parent's cost, and its derivative by each term of the parent's gradient."""
        spread = parent.value(draws.x, lead).std(0)
        sd, slope = _sd(parent.value(draws.g, lead) + summed_for(parent, terms))
        return np.sum(spread * sd), spread * slope

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        step = pace * flat.reshape(first.shape)
        power, centre, kept = first + units * step
        factor, offset = np.exp(power * s), x - h - centre
        g_new, pull = g * factor, g * offset + 1
        (sd_x, by_x), (sd_g, by_g) = _sd(offset / factor + kept * h), _sd(g_new)
        by_x, by_g = by_x * sd_g, by_g * sd_x
        of_scale, by_scale = through(scale, power * pull)
        of_loc, by_loc = through(loc, g - kept * g_new) if loc else (0.0, 0.0)
        slopes = [
            s * ((by_g - by_loc * kept) * g_new - by_x * offset / factor) + by_scale * pull,
            -by_x / factor - by_scale * power * g,
            by_x * h - by_loc * g_new,
        ]
        total = np.sum(sd_x * sd_g) + of_scale + of_loc + np.sum(stiffness * step**2)
        gradient = units * np.stack([each.sum(0) for each in slopes]) + 2 * stiffness * step
        return total, (pace * gradient).ravel()

    options = {"maxiter": _STEPS, "ftol": 1e-6}
    found = minimize(cost, np.zeros(first.size), jac=True, method="L-BFGS-B", options=options)
    power, centre, kept = map(np.asarray, first + units * pace * found.x.reshape(first.shape))
    power = np.asarray(np.clip(power, -MOST_POWER, MOST_POWER))
    return replace(start, power=power, centre=centre, kept=kept)


def _sd(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the first axis, and its derivative by each value."""
    deviations = values - values.mean(0)
    sd = np.sqrt(np.mean(deviations**2, axis=0))
    return sd, deviations / np.maximum(sd * len(values), 1e-300)
