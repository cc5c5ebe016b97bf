"""What a tuned warmup changed, and how to make the same change by hand."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leapwatch._model.layout import Layout
from leapwatch._report.phrases import counted, listed, quoted, rounded
from leapwatch._types import Options
from leapwatch._warmup.state import Centring, EffectFit, LinearMap, Rows, Tuning
from leapwatch._warmup.transform import Space

_NOTABLE_SCALES, _NOTABLE_STRETCH = 100, 3
_MOST_SHOWN, _MOST_ELEMENTS = 5, 3
# A site is named if it has this share of the straightened directions.
_NOTABLE_SHARE = 0.1
# A site counts as all of one kind if no more than this share of it is of the other.
_FEW = 0.2
# The median of a squared standard normal.
_MEDIAN_SQUARE = 0.455


class _Recentring(NamedTuple):
    """Columns whose width follows some scales.

    Attributes:
        weak: For each, whether the data say less of it than its prior does. If the columns are
            ``turned`` to another basis, it is for each direction of that.
    """

    columns: np.ndarray
    scales: list[str]
    weak: np.ndarray
    was_centred: bool
    turned: bool


def attributes(space: Space, tuning: Tuning, rows: Rows) -> Options:
    """For the trace. ``tuning_gradients`` are those that no iteration's count holds."""
    found = json.dumps(list(changes(space, tuning, rows)))
    return {"tuning_changes": found, "tuning_gradients": int(tuning.learning.probes)}


def tuning_lines(attrs: Options) -> list[str]:
    if "tuning_changes" not in attrs:
        return []
    found = json.loads(attrs["tuning_changes"])
    opening = f"Tuning took {counted(int(attrs['tuning_steps']), 'iteration')} of warmup"
    if not found:
        return [f"{opening}, and made no large change."]
    lines = [f"{opening}. Its changes:"]
    lines += [f"{i + 1}. {change}" for i, change in enumerate(found[:_MOST_SHOWN])]
    if len(found) > _MOST_SHOWN:
        lines.append(f"... and {len(found) - _MOST_SHOWN} more.")
    return lines


def changes(space: Space, tuning: Tuning, rows: Rows) -> Iterator[str]:
    """Each change once. ``rows`` are the latest draws."""
    layout, (linear, centring) = space.layout, tuning.transform.in_use()
    # A restart comes first, since it must never be cut from the list.
    if moved := int(tuning.learning.moved):
        yield (
            f"Restart {counted(moved, 'chain')} beside the others, from where there is next to no "
            "probability. By hand: choose an init_strategy."
        )
    is_recentred = np.zeros(layout.size, bool)
    if centring.conditional and (latent := space.wiring.latent):
        is_recentred[latent.columns] = True
        yield _conditional(layout, is_recentred, latent.is_normal)
    found = _merged([*_effects(space, centring, rows), *_blocks(space, centring)], layout)
    for own in found:
        is_recentred[own.columns] = True
    yield from _recentred(found, layout)
    if repeats := int(tuning.learning.repeats):
        yield (
            f"Make {repeats + 1} transitions for each draw, since one moves too little. By hand: "
            f"take {repeats + 1}× as many samples, with thinning={repeats + 1}."
        )
    yield from _straightened(linear, layout)
    yield from _rescaled(linear, layout, np.flatnonzero(~is_recentred))


def elements(layout: Layout, columns: np.ndarray) -> str:
    """Such as ``"a" and "b"[0]``, or ``12 of the 60 elements of "z"``."""
    parts = []
    for site in dict.fromkeys(layout.owners[columns]):
        own, size = columns[layout.owners[columns] == site], len(layout.ranges[site])
        if len(own) == size:
            parts.append(f'"{site}"')
        elif len(own) <= _MOST_ELEMENTS:
            parts += [layout.label(column) for column in own.tolist()]
        else:
            parts.append(f'{len(own):,} of the {size:,} elements of "{site}"')
    return listed(parts)


def _is_one(layout: Layout, columns: np.ndarray) -> bool:
    """Whether `elements` names one thing: a whole site, or a single element."""
    site, *others = set(layout.owners[columns])
    return not others and len(columns) in (1, len(layout.ranges[site]))


def _conditional(layout: Layout, is_latent: np.ndarray, is_normal: bool) -> str:
    latent = elements(layout, np.flatnonzero(is_latent))
    rest = quoted(list(dict.fromkeys(layout.owners[~is_latent])))
    sentence = f"Sample {latent} in units of the posterior given {rest}."
    if is_normal:
        sentence += f" By hand: that posterior is normal, so integrate {latent} out."
    return sentence


def _effects(space: Space, centring: Centring, rows: Rows) -> Iterator[_Recentring]:
    slopes = rows.slope.reshape(-1, space.layout.size)
    for site, wires in space.wiring.effects.items():
        fit, columns = centring.effects[site], space.layout.columns([site])
        if fit.on:
            weak = _is_weak(fit, slopes[:, columns])
            yield _Recentring(columns, wires.scales, weak, True, fit.basis is not None)


def _is_weak(fit: EffectFit, slopes: np.ndarray) -> np.ndarray:
    """The gradient's variance is the whole precision, and the curvature is the data's part."""
    curvature = np.asarray(fit.curvature)
    if curvature.ndim > fit.pull.ndim:
        curvature = np.diagonal(curvature, axis1=-2, axis2=-1)
    if fit.basis is not None:
        slopes = slopes @ fit.basis
    return curvature.ravel() < np.median(slopes**2, axis=0) / _MEDIAN_SQUARE / 2


def _blocks(space: Space, centring: Centring) -> Iterator[_Recentring]:
    for wires, fit in zip(space.wiring.blocks, centring.blocks, strict=True):
        if fit.powers.any():
            # What moves with the scale is the prior of a centred column, and the data of any other.
            weak = fit.moving > fit.fixed if wires.centred else fit.moving < fit.fixed
            scales = list(dict.fromkeys(space.layout.owners[wires.drivers.ravel()]))
            yield _Recentring(wires.columns, scales, np.asarray(weak), wires.centred, wires.coupled)


def _merged(found: list[_Recentring], layout: Layout) -> list[_Recentring]:
    """One for each set of sites, though each of its columns may have a scale of its own."""
    groups = defaultdict(list)
    for own in found:
        groups[frozenset(layout.owners[own.columns]), own.was_centred].append(own)
    return [
        _Recentring(
            np.concatenate([own.columns for own in group]),
            list(dict.fromkeys(scale for own in group for scale in own.scales)),
            np.concatenate([own.weak for own in group]),
            group[0].was_centred,
            any(own.turned for own in group),
        )
        for group in groups.values()
    ]


def _recentred(found: list[_Recentring], layout: Layout) -> Iterator[str]:
    right = []
    for own in found:
        which, scales = elements(layout, np.sort(own.columns)), quoted(own.scales)
        wrong = own.weak if own.was_centred else ~own.weak
        # A lone coefficient that some scale happens to multiply is no effect to be centred.
        is_lone = len(own.columns) == 1 and not own.was_centred
        if wrong.mean() < _FEW or is_lone:
            right.append(own)
        elif wrong.mean() <= 1 - _FEW:
            yield _in_part(own, which, scales, layout)
        elif own.was_centred:
            verb = "narrows" if _is_one(layout, own.columns) else "narrow"
            yield (
                f"Non-centre {which}, which {verb} with {scales}. By hand: sample standard noise, "
                "and multiply it by that scale."
            )
        else:
            yield (
                f"Centre {which}, which the data pin down together with {scales}. By hand: sample "
                "the scaled values themselves."
            )
    if right:
        which = elements(layout, np.sort(np.concatenate([own.columns for own in right])))
        scales = quoted(list(dict.fromkeys(scale for own in right for scale in own.scales)))
        yield f"Let the width of {which} follow {scales}."


def _in_part(own: _Recentring, which: str, scales: str, layout: Layout) -> str:
    if own.turned:
        whose = "its" if _is_one(layout, own.columns) else "their"
        return (
            f"Centre {which} by direction, following {scales}: the data say little about "
            f"{own.weak.mean():.0%} of {whose} directions. No simple edit does the same."
        )
    weak = elements(layout, np.sort(own.columns[own.weak]))
    return (
        f"Centre {which} by element, following {scales}: the data say little about {weak}. "
        "By hand: non-centre those, and centre the rest."
    )


def _straightened(linear: LinearMap, layout: Layout) -> Iterator[str]:
    sizes = np.abs(np.log(linear.stretch))
    notable = sizes > np.log(_NOTABLE_STRETCH)
    if not notable.any():
        return
    weights = sizes[notable] @ linear.directions[notable] ** 2
    shares = {site: weights[span].sum() / weights.sum() for site, span in layout.spans.items()}
    sites = [s for s in sorted(shares, key=lambda s: -shares[s]) if shares[s] > _NOTABLE_SHARE]
    is_named = sum(shares[site] for site in sites) > 0.5
    where = f"mostly in {quoted(sites)}" if is_named else "over many sites"
    yield (
        f"Straighten {counted(int(notable.sum()), 'correlated direction')}, {where}. By hand: "
        "use dense_mass=True."
    )


def _rescaled(linear: LinearMap, layout: Layout, columns: np.ndarray) -> Iterator[str]:
    """Only of ``columns``, since a recentred one's scale is not in the model's units."""
    scale = np.asarray(linear.scale)[columns]
    if len(scale) and scale.max() > _NOTABLE_SCALES * scale.min():
        narrow, wide = (layout.label(int(columns[i])) for i in (scale.argmin(), scale.argmax()))
        yield (
            f"Rescale {narrow}, which needs steps {rounded(scale.max() / scale.min())}× shorter "
            f"than {wide}. By hand: standardise its predictor, or sample it in units of its own sd."
        )
