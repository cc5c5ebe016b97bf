"""`broadcast`: observations that are each scored against many distributions."""

import math

import jax
import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._inspection.sites import elementwise
from leapwatch._report.report import Finding, Kind
from leapwatch._types import Index


def detect(evidence: Evidence) -> Outcome:
    target = evidence.model.target
    shapes: dict[str, tuple[Index, Index]] = {}

    def look(position: jax.Array) -> None:
        for name, site in target.sites_at(position).items():
            fn = elementwise(site["fn"])
            if name in target.structure.observed and target.sites[name].family != "Unit":
                value = np.shape(site["value"])
                shapes[name] = value[: len(value) - fn.event_dim], fn.batch_shape

    jax.eval_shape(look, target.blank)
    for name, (observed, own) in shapes.items():
        term = np.broadcast_shapes(observed, own)
        count, given = math.prod(term), math.prod(observed)
        if count > max(given, math.prod(own)):
            advice = "Give both the same shape, as with .ravel() on the one that is a column."
        elif given > 1 and [size for size in own if size > 1] == [given, given]:
            advice = "A column was probably combined with a row in its parameters: .ravel() it."
        else:
            continue
        message = (
            f'Site "{name}", {target.location(name)}, has observations of shape {observed} and a '
            f"distribution of shape {own}. They broadcast to {count:,} terms, so each observation "
            f"counts {count // given:,} times and the posterior is wrong. {advice}"
        )
        return Failed(Finding(Kind.BROADCAST, message, (name,)))
    return PASSED
