"""Finds the coefficients that share a ridge with hierarchical effects, as an intercept does."""

import numpy as np

from leapwatch._backends.numpyro.centring import Offset
from leapwatch._tune.draws import Draws
from leapwatch._tune.original import Original

_MOST_COEFFICIENTS = 32
_DRAWS_PER_EFFECT = 3
# An offset must leave a coefficient with no more than this share of its sd.
_WORTH_IT = 0.5


def find_offsets(draws: Draws, original: Original) -> tuple[Offset, ...]:
    """Only a model tells effects, whose prior has a latent scale, from coefficients."""
    if original.structure is None:
        return ()
    sizes, inputs = {site: x[0].size for site, x in draws.x.items()}, original.structure.inputs
    scaled = [site for site in sizes if original.structure.scales[site] and sizes[site] > 1]
    scaled.sort(key=sizes.__getitem__)
    room = np.cumsum([sizes[site] for site in scaled]) <= draws.length / _DRAWS_PER_EFFECT
    effects = tuple(site for site, fits in zip(scaled, room, strict=True) if fits)
    if not effects:
        return ()
    parents = frozenset().union(*(inputs[site].every for site in sizes))
    x = draws.columns(effects)[0]
    x, ends = x - x.mean(0), np.cumsum([sizes[site] for site in effects])[:-1]
    found = []
    for site, own in draws.x.items():
        if site in parents or site in scaled or sizes[site] > _MOST_COEFFICIENTS:
            continue
        y = draws.columns([site])[0]
        weights = np.linalg.lstsq(x, y - y.mean(0))[0]
        if np.min((y - x @ weights).std(0) / y.std(0)) < _WORTH_IT:
            parts = np.split(weights.reshape(-1, *own.shape[1:]), ends)
            found.append(Offset(site, effects, tuple(parts)))
    return tuple(found)
