"""The PyMC model inside a Bambi model, and how Bambi's own draws differ from that model's."""

from typing import Any

import pytensor.tensor as pt
from bambi.utils import get_aliased_name

from leapwatch._backends.pymc.snapshot import Snapshot, take_snapshot


def bambi_snapshot(source: Any) -> Snapshot:
    """Draws come out as from ``fit``, which is what ``predict`` assumes without checking."""
    if not source.built:
        source.build()
    model, shifts = source.backend.model, {}
    for built in source.backend.distributional_components.values():
        part = built.component
        if source.center_predictors and part.intercept_term and part.common_terms:
            # PyMC samples the intercept at the predictors' means, and Bambi reports it at zero.
            intercept = model[get_aliased_name(part.intercept_term)]
            terms = [model[get_aliased_name(term)] for term in part.common_terms.values()]
            slopes = pt.concatenate([term.reshape((-1, intercept.size)) for term in terms])
            means = built.design_matrix_without_intercept.mean(0)
            shifts[intercept.name] = pt.dot(means, slopes).reshape(intercept.shape)
    # These have a value for each observation, and `predict` computes them when asked.
    hidden = tuple(source.family.likelihood.params)
    return take_snapshot(model)._replace(shifts=shifts, hidden=hidden)
