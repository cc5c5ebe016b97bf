"""Runs detectors on evidence that is made by hand, with no sampler."""

import jax
import numpy as np

from leapwatch._check.api import expecting_bad_numbers
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.resolver import examine
from leapwatch._geometry.columns import run_of
from leapwatch._inspection.inspection import Inspection
from leapwatch._inspection.target import Target
from leapwatch._record.record import Record


def found_at(target, positions):
    """What a diagnosis finds in the model at these positions, where the run has no draws."""
    empty = run_of(Record({"draws": {"x": np.empty((1, 0))}}, [0]))
    with expecting_bad_numbers():
        return examine(Evidence(empty, Inspection(target, list(positions)))).findings


def evidence_of(model, x, diverging=False, **attrs):
    """A run whose unconstrained draws are `x`, by site, with the model's own gradients."""
    target = Target(model, (), {})
    x = {site: np.asarray(x[site], target.dtype) for site in target.layout.shapes}
    both = jax.vmap(jax.vmap(lambda z: (jax.value_and_grad(target.density)(z), target.draw_of(z))))
    (lp, g), draws = jax.device_get(jax.jit(both)(x))
    stats = {"lp": lp, "diverging": np.broadcast_to(diverging, lp.shape)}
    stats["n_steps"] = np.full(lp.shape, 7)
    groups = {"draws": draws, "positions": x, "gradients": g, "stats": stats}
    run = run_of(Record(groups, [lp.shape[1]] * len(lp), {"sampler": "NUTS", **attrs}))
    first = [np.concatenate([np.ravel(own[0, i]) for own in x.values()]) for i in range(8)]
    return Evidence(run, Inspection(target, first))


def diagnosis_of(model, x, **options):
    with expecting_bad_numbers():
        return examine(evidence_of(model, x, **options))
