"""Finds what can be recentred, before the loop is compiled.

A site whose prior has a location and a latent scale is an *effect*. Any other columns that a scale
squeezes or multiplies are a *block*, which is found from gradients alone. An effect's *rivals* are
the columns that can explain the same data, such as an intercept or an earlier effect. The *latent*
columns are those that the conditional map would take, if centring does not do well.
"""

from collections import defaultdict
from collections.abc import Iterator

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.infer import init_to_feasible

from leapwatch._model.sites import unwrapped
from leapwatch._model.structure import Structure, base_of
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.transform import Space
from leapwatch._warmup.wires import BlockWires, EffectKind, EffectWires, LatentWires, Wiring

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic)
# Coupled columns get a basis, at a cost that grows as their square. More are taken one by one.
_MOST_COUPLED, _MOST_CORRELATED = 1000, 200
_MOST_DRIVERS, _MOST_BLOCKS, _MOST_FACTORS, _MOST_RIVALS = 32, 8, 3, 32
_SHIFT = 0.5
# A scale is a standard deviation, a variance or a precision, whose powers are 1 and ±½.
_POWERS = 0.2, 1.2
# A power is a true one if it differs by less than this between a step up and a step down.
_MOST_DRIFT = 0.3
# A gradient is good to about this many of its floats.
_ROUNDINGS = 64
# A latent block has sites of at least this size, and its Hessian costs the cube of the whole.
_FEWEST_LATENT, _MOST_LATENT = 8, 400
# Many small sites, as from a Python loop, cost far more in operations than in arithmetic.
_FEWEST_JOINED, _LARGEST_JOINED = 4, 32

Kinds = dict[str, EffectKind]


def find_wiring(probe: Probe) -> Wiring:
    space = probe.space
    point = np.sin(1.0 + np.arange(space.layout.size)) / 2
    # NumPyro moves whatever init_params holds, which may be more than the model's latent sites.
    if space.model and space.model.survey.layout.shapes != space.layout.shapes:
        return Wiring()
    with np.errstate(all="ignore"):
        if not space.model:
            return Wiring({}, _blocks(probe, None, {}, point))
        structure = Structure(space.model)
        kinds = _effects(probe, structure, point)
        effects = {
            s: EffectWires(kind, sorted(structure.scales[s]), _rivals(space, structure, kinds, s))
            for s, kind in kinds.items()
        }
        blocks = _blocks(probe, structure, kinds, point)
        latent = _latent(probe, structure, point)
        return Wiring(effects, blocks, latent, joined=_joined(space, structure, effects))


def _joined(space: Space, structure: Structure, effects: dict[str, EffectWires]) -> list[str]:
    needed = {parent for site in effects for parent in structure.inputs[site].every}
    needed.update(*(space.layout.owners[wires.rivals] for wires in effects.values()))
    sites = [
        site
        for site, wires in effects.items()
        if wires.kind == "independent" and site not in needed
        if len(space.layout.ranges[site]) <= _LARGEST_JOINED
    ]
    return sites if len(sites) >= _FEWEST_JOINED else []


def _latent(probe: Probe, structure: Structure, point: np.ndarray) -> LatentWires | None:
    """The large unbounded sites. Of two that multiply each other, the smaller counts as a scale."""
    layout, model = probe.space.layout, probe.space.model
    assert model
    sizes = {site: len(columns) for site, columns in layout.ranges.items()}
    factors = {(product.site, product.by) for product in structure.products}
    sites: list[str] = []
    for site in sorted(sizes, key=lambda site: -sizes[site]):
        is_factor = any((site, other) in factors for other in sites)
        is_large = sizes[site] >= _FEWEST_LATENT
        if is_large and not is_factor and not model.survey.sites[site].is_bounded:
            sites.append(site)
    # A part that is exactly normal, such as a mean beside a varying noise, is the surer gain.
    normal: list[str] = []
    for site in sites:
        columns = layout.columns([*normal, site])
        if len(columns) < _MOST_LATENT and _is_normal(probe, point, columns):
            normal.append(site)
    columns = np.sort(layout.columns(normal or sites))
    if not 0 < len(columns) < min(layout.size, _MOST_LATENT):
        return None
    return LatentWires(columns, bool(normal))


def _is_normal(probe: Probe, point: np.ndarray, columns: np.ndarray) -> bool:
    """A normal block's gradient is linear, so its second differences are only rounding."""
    moves = np.outer([-1, 0, 1], np.cos(np.arange(len(columns))))
    low, middle, high = (probe.slope(shifted(point, columns, move))[columns] for move in moves)
    bend, size = np.abs(low + high - 2 * middle).max(), np.abs([low, high]).max()
    return bool(bend < _ROUNDINGS * np.finfo(probe.dtype).eps * size)


def _effects(probe: Probe, structure: Structure, point: np.ndarray) -> Kinds:
    model, layout = probe.space.model, probe.space.layout
    kinds: Kinds = {}
    assert model
    # A prior may depend on a discrete site that is summed out.
    if model.survey.enumerated_dim is not None or not any(
        map(structure.scales.get, structure.latent)
    ):
        return {}

    def look() -> None:
        for name, site in model.run(init_to_feasible).items():
            if (
                name not in layout.shapes
                or not structure.scales[name]
                or "_control_flow_done" in site
            ):
                continue
            own = unwrapped(site["fn"])
            prior = base_of(own) if isinstance(own, dist.LogNormal) else own
            if isinstance(prior, dist.MultivariateNormal):
                if layout.shapes[name][-1] <= _MOST_CORRELATED:
                    kinds[name] = "correlated"
            elif isinstance(prior, _LOCATION_SCALE):
                kinds[name] = "coupled" if np.size(prior.scale) == 1 else "independent"

    jax.eval_shape(look)
    reached = {site: {site, *structure.children(site)} for site in kinds}
    for i, (site, kind) in enumerate(kinds.items()):
        columns = layout.columns([site])
        # A later effect that follows this one couples its elements, whatever the data do.
        is_followed = any(reached[site] & reached[later] for later in list(kinds)[i + 1 :])
        is_followed &= 1 < len(columns) <= _MOST_RIVALS
        if kind == "coupled" and not is_followed and not _are_coupled(probe, point, columns):
            kinds[site] = "independent"
    return kinds


def _rivals(space: Space, structure: Structure, effects: Kinds, site: str) -> np.ndarray:
    """Only earlier effects count, so that the change of variables stays triangular."""
    assert space.model
    shapes, sites = space.layout.shapes, space.model.survey.sites
    parents = {parent for s in structure.latent for parent in structure.inputs[s].every}
    later, children = list(effects)[list(effects).index(site) :], set(structure.children(site))
    found = [
        s
        for s in shapes
        if s not in {*parents, *later} and not sites[s].is_bounded
        if children.intersection(structure.children(s))
    ]
    columns = np.zeros(0, int)
    for more in sorted((space.layout.columns([s]) for s in found), key=len):
        columns = np.r_[columns, more] if len(columns) + len(more) <= _MOST_RIVALS else columns
    return columns


def _are_coupled(probe: Probe, point: np.ndarray, columns: np.ndarray) -> bool:
    """Whether moving half of these columns changes the gradient of the other half."""
    if not 1 < len(columns) <= _MOST_COUPLED:
        return False
    order = np.random.default_rng(0).permutation(columns)
    moved, rest = np.array_split(order, 2)
    return bool(
        _differ(probe.slope(point), probe.slope(shifted(point, moved, _SHIFT)), probe)[rest].any()
    )


def _differ(one: np.ndarray, other: np.ndarray, probe: Probe) -> np.ndarray:
    return np.abs(one - other) > _ROUNDINGS * np.finfo(probe.dtype).eps * np.abs(one)


def shifted(point: np.ndarray, columns: np.ndarray, amount: np.ndarray | float) -> np.ndarray:
    moved = point.copy()
    moved[columns] += amount
    return moved


def powers(probe: Probe, point: np.ndarray, drivers: np.ndarray, centred: bool) -> np.ndarray:
    """For each column, the power of exp(driver) by which it is multiplied. NaN if it has none.

    A centred column's gradient is a constant plus a term in that factor squared. A non-centred
    one's is proportional to the factor, at a point where the column is zero.
    """
    low, middle, high = (
        probe.slope(shifted(point, drivers, step)) for step in (-_SHIFT, 0, _SHIFT)
    )
    if centred:
        found = np.log((high - middle) / (middle - low)) / (2 * _SHIFT)
    else:
        up, down = np.log(high / middle) / _SHIFT, np.log(middle / low) / _SHIFT
        found = np.where(np.abs(up - down) < _MOST_DRIFT, (up + down) / 2, np.nan)
    moves = _differ(middle, low, probe) & _differ(middle, high, probe)
    return np.where(
        moves & (np.abs(found) > _POWERS[0]) & (np.abs(found) < _POWERS[1]), found, np.nan
    )


def _blocks(
    probe: Probe, structure: Structure | None, effects: Kinds, point: np.ndarray
) -> list[BlockWires]:
    links = []
    for centred, drivers, targets in _suspects(probe.space, structure, effects):
        at = point if centred else np.zeros_like(point)
        found = np.isfinite(powers(probe, at, drivers, centred)[targets])
        found &= ~np.isin(targets, drivers)
        if found.any():
            links.append((centred, targets[found], np.broadcast_to(drivers, targets.shape)[found]))
    # The scale of the most columns goes first, and no scale is itself recentred.
    links.sort(key=lambda link: (len(set(link[2])) > 1, link[0], -len(link[1])))
    scales: set[int] = set()
    by_column: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for number, (centred, columns, drivers) in enumerate(links):
        if by_column.keys() & set(drivers):
            continue
        for column, driver in zip(columns.tolist(), drivers.tolist(), strict=True):
            own = by_column.get(column, [])
            is_factor = (
                not centred and len(own) < _MOST_FACTORS and not any(links[n][0] for n, _ in own)
            )
            if column not in scales and (not own or is_factor):
                by_column[column].append((number, driver))
                scales.add(driver)
    groups = defaultdict(list)
    for column in sorted(by_column):
        groups[tuple(number for number, _ in by_column[column])].append(column)
    blocks = []
    for numbers, members in sorted(groups.items(), key=lambda item: -len(item[1]))[:_MOST_BLOCKS]:
        columns = np.array(members)
        drivers = np.array([[driver for _, driver in by_column[column]] for column in members])
        is_shared = (drivers == drivers[0]).all()
        coupled = bool(is_shared) and _are_coupled(probe, point, columns)
        drivers = drivers[:1] if is_shared else drivers
        blocks.append(BlockWires(columns, drivers, links[numbers[0]][0], coupled))
    return blocks


def _suspects(
    space: Space, structure: Structure | None, effects: Kinds
) -> Iterator[tuple[bool, np.ndarray, np.ndarray]]:
    """Whether centred, the scales to move together, and the columns that they may act on."""
    layout = space.layout
    pairs: dict[tuple[bool, str], set[str]] = defaultdict(set)
    if structure and space.model:
        sites = space.model.survey.sites
        is_scale = {
            s for s in structure.latent if sites[s].is_bounded or s in structure.exponentiated
        }
        free = set(structure.latent) - effects.keys()
        for site in free:
            means = {s for s in structure.inputs[site].smooth & free if s not in is_scale}
            for scale in (structure.scales[site] & is_scale & free) - {site}:
                pairs[True, scale] |= {site, *means}
        for site, scale, *_ in structure.products:
            is_standard = not sites[site].is_bounded and not structure.inputs[site].every
            if {site, scale} <= free and scale in is_scale and is_standard:
                pairs[False, scale].add(site)
    else:
        pairs.update(
            {(centred, s): set(layout.shapes) for centred in (True, False) for s in layout.shapes}
        )
    for (centred, scale), own in sorted(pairs.items()):
        drivers = layout.columns([scale])
        alike = [s for s in sorted(own - {scale}) if layout.shapes[s] == layout.shapes[scale]]
        if len(drivers) > 1 and alike:
            yield from ((centred, drivers, layout.columns([site])) for site in alike)
            continue
        # In one long vector, the scales are usually at an end.
        ends = np.r_[drivers[: _MOST_DRIVERS // 2], drivers[-_MOST_DRIVERS // 2 :]]
        for driver in np.unique(ends):
            yield centred, driver[None], layout.columns(sorted(own))
