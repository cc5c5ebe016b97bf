"""`no-data`: data that reach no parameter, or an outcome that was never given any."""

import math
from collections.abc import Mapping

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import Outcome, outcome_of
from leapwatch._inspection.target import Target
from leapwatch._model.arguments import named_arguments
from leapwatch._model.model import Model
from leapwatch._model.structure import Structure
from leapwatch._model.translated import DATA_KEYWORD
from leapwatch._report.phrases import quoted
from leapwatch._report.report import Finding, Kind


def detect(evidence: Evidence) -> Outcome:
    target = evidence.model.target
    return outcome_of(no_data(target, target.structure))


def no_data(model: Model, structure: Structure) -> Finding | None:
    sites, inputs = model.survey.sites, structure.inputs
    if any(inputs[name].every and not sites[name].is_flat for name in structure.observed):
        return None
    if hidden := [name for name in structure.observed if sites[name].is_flat]:
        message = (
            f"A mask hides every observation of {quoted(hidden)}, so the posterior is the prior. "
            "A mask is True where an observation counts. If you meant to sample the prior, all "
            "is well."
        )
        return Finding(Kind.NO_DATA, message, tuple(hidden))
    named = named_arguments(getattr(model, "model", model.fn), model.args, model.kwargs)
    has_room = any(
        value is None or np.ndim(value)
        for name, value in named.items()
        if name != DATA_KEYWORD and not isinstance(value, Mapping | list | tuple)
    )

    def looks_like_an_outcome(name: str) -> bool:
        """A funnel or a banana that is sampled for its own sake has a last site too."""
        parents, scales = inputs[name].every - {name}, structure.scales[name]
        is_last = parents and not any(
            name in reach.every for k, reach in inputs.items() if k != name
        )
        is_plain = sites[name].family in ("Normal", "StudentT", "Cauchy", "Laplace", "LogNormal")
        is_fitted = not is_plain or (
            parents - scales and (scales or math.prod(sites[name].shape) > 1)
        )
        return bool(is_last and (has_room or is_fitted))

    outcomes = [k for k, site in sites.items() if site.is_unobserved and looks_like_an_outcome(k)]
    if not outcomes and not structure.observed:
        return None
    message = "Nothing is observed, so the posterior is the prior."
    if structure.observed:
        message = (
            f"No parameter reaches the observed {quoted(structure.observed)}, so the posterior is "
            "the prior."
        )
    if outcomes:
        place = sites[outcomes[-1]].place
        message += (
            f' "{outcomes[-1]}"{f", {place.location}," if place else ""} looks like the outcome, '
            f"and is sampled as a parameter: pass its data as {model.wording.observed}, and check "
            "that they are not None."
        )
    else:
        message += " Use the parameters in its distribution."
    message += " If you meant to sample the prior, all is well."
    return Finding(Kind.NO_DATA, message, tuple(outcomes[-1:] or structure.observed))


def prior_remark(target: Target) -> str | None:
    """For a model without data, where that looks to be meant."""
    is_prior = not target.structure.observed and not no_data(target, target.structure)
    return "Nothing is observed, so this is the prior." if is_prior else None
