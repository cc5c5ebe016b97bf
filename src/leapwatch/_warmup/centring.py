"""Fits the centring: how sharply the data hold each effect, from differences of gradients."""

import math

import numpy as np
import scipy.linalg

from leapwatch._numerics.curvature import Slope
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.state import BlockFit, Centring, EffectFit
from leapwatch._warmup.transform import Space
from leapwatch._warmup.wires import BlockWires
from leapwatch._warmup.wiring import powers, shifted

# With more groups than this, all move at once, in a few random directions.
_MOST_EXACT, _REPEATS = 24, 2
_STEP, _FEWEST_SCREENED = 0.1, 4
# At this log scale, the part of the precision that follows the scale is gone.
_FAR = 7.0
# A part of the precision below this share of it counts as none, and this keeps it invertible.
_NO_SHARE, _RIDGE = 1e-5, 1e-9


def fit_centring(
    probe: Probe, x: np.ndarray, widths: np.ndarray, rng: np.random.Generator
) -> Centring:
    """At the typical point ``x``, where each column can move by about ``widths``."""
    space = probe.space
    found = space.identity().centring
    # Later effects go first. An earlier one is then held only as far as the data hold those.
    for site in reversed(list(space.wiring.effects)):
        admitted = probe.admit(found)
        y = probe.from_model(admitted, x, x).y

        def slope(y: np.ndarray, admitted: Centring = admitted, site: str = site) -> np.ndarray:
            at = probe.to_model(admitted, y)
            return probe.from_model(admitted, at, probe.slope(at), site).slope

        if _is_finite(effect := _effect(slope, y, widths, space, site, rng)):
            found.effects[site] = effect
    for i, wires in enumerate(space.wiring.blocks):
        if (block := _block(probe, x, widths, wires, rng)) and _is_finite(block):
            found.blocks[i] = block
    return found


def _is_finite(fit: EffectFit | BlockFit) -> bool:
    return all(values is None or np.isfinite(values).all() for values in fit)


def _curvature(
    slope: Slope, x: np.ndarray, widths: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of each row of columns in ``groups``, and the Hessian within that row."""
    count, size = groups.shape
    here, hessian = slope(x), np.zeros((count, size, size))
    is_exact = count > 1 and count * size <= _MOST_EXACT
    repeats = _REPEATS if count > 1 else 1
    for weights in np.eye(count) if is_exact else rng.choice([-1.0, 1.0], (repeats, count)):
        for i in range(size):
            moved, step = x.copy(), _STEP * widths[groups[:, i]]
            moved[groups[:, i]] += weights * step
            hessian[:, i] += (slope(moved) - here)[groups] * (weights / step)[:, None]
    hessian /= 1 if is_exact else repeats
    return here[groups], (hessian + hessian.mT) / 2


def _positive(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues, with those below zero raised to it, and eigenvectors."""
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian, posinf=0, neginf=0))
    return np.maximum(values, 0), vectors


def _clipped(hessian: np.ndarray) -> np.ndarray:
    values, vectors = _positive(hessian)
    return (vectors * values[..., None, :]) @ vectors.mT


def _effect(
    slope: Slope,
    y: np.ndarray,
    widths: np.ndarray,
    space: Space,
    site: str,
    rng: np.random.Generator,
) -> EffectFit:
    (kind, _, rivals), shape = space.wiring.effects[site], space.layout.shapes[site]
    size = {"independent": 1, "coupled": math.prod(shape)}.get(kind) or shape[-1]
    groups = space.layout.columns([site]).reshape(-1, size)
    here, hessian = _curvature(slope, y, widths, groups, rng)
    values, vectors = _positive(hessian)
    cross = np.zeros((*groups.shape, len(rivals)))
    # Many sites have many rivals that never touch them, which one gradient can show.
    steps = _STEP * widths[rivals]
    together = shifted(y, rivals, steps * np.cos(np.arange(len(rivals))))
    if len(rivals) < _FEWEST_SCREENED or not np.array_equal(slope(together)[groups], here):
        for i, (column, step) in enumerate(zip(rivals, steps, strict=True)):
            cross[..., i] = (slope(shifted(y, column, step))[groups] - here) / step
    # All is turned to the eigenvectors. Where the data have no curvature, their slope does not hold
    # far from this point.
    cross = np.where(values[..., None] > 0, vectors.mT @ cross, 0)
    at, here = (np.einsum("gij,gi->gj", vectors, each) for each in (y[groups], here))
    pull = np.where(values > 0, values * at - here + cross @ y[rivals], 0)
    curvature, basis = values.reshape(shape), vectors[0] if kind == "coupled" else None
    if kind != "coupled":
        pull, cross = np.einsum("gij,gj->gi", vectors, pull), vectors @ cross
        curvature = _clipped(hessian).reshape((*shape, size) if kind == "correlated" else shape)
    return EffectFit(1.0, pull.reshape(shape), curvature, cross.reshape(*shape, len(rivals)), basis)


def _block(
    probe: Probe, x: np.ndarray, widths: np.ndarray, wires: BlockWires, rng: np.random.Generator
) -> BlockFit | None:
    columns, drivers, centred, coupled = wires
    at = x.copy()
    # A centred column at its prior's mean has no gradient to measure by.
    at[columns] = x[columns] + widths[columns] * rng.normal(size=len(columns)) if centred else 0
    found = [powers(probe, at, own, centred)[columns] for own in drivers.T]
    if not np.isfinite(found[0]).any():
        return None
    usual = np.array(
        [np.median(own[np.isfinite(own)]) if np.isfinite(own).any() else 0 for own in found]
    )
    far = x.copy()
    far[drivers[:, 0]] -= _FAR / usual[0]
    groups = columns[None] if coupled else columns[:, None]
    (near_slope, whole), (far_slope, fixed) = (
        _curvature(probe.slope, at, widths, groups, rng) for at in (x, far)
    )
    fixed, moving = _clipped(fixed), _clipped(whole - fixed)
    pull = np.einsum("gij,gj->gi", fixed, x[groups]) - far_slope
    moving_pull = np.einsum("gij,gj->gi", fixed + moving, x[groups]) - near_slope - pull
    basis = inverse = None
    if coupled:
        whole = fixed[0] + moving[0]
        whole += _RIDGE * np.diag(np.diag(whole))
        try:
            # In this basis both parts of the precision are diagonal, and they add up to one.
            share, basis = scipy.linalg.eigh(moving[0], whole)
        except np.linalg.LinAlgError:
            return None
        moving = np.clip(share, 0, 1)
        fixed, pull, moving_pull = 1 - moving, pull[0] @ basis, moving_pull[0] @ basis
        inverse = basis.T @ whole
    fixed, moving = fixed.ravel(), moving.ravel()
    total = fixed + moving
    return BlockFit(
        fixed=np.where(total > 0, fixed, widths[columns] ** -2),
        moving=moving,
        # A part with no curvature has no mean to pull towards.
        pull=np.where(fixed > _NO_SHARE * total, pull.ravel(), 0),
        moving_pull=np.where(moving > _NO_SHARE * total, moving_pull.ravel(), 0),
        powers=np.broadcast_to(usual, drivers.shape).astype(float),
        origin=x[drivers],
        basis=basis,
        inverse=inverse,
    )
