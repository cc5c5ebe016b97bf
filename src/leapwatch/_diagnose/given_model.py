"""Adds gradients to a run that was made without them, from a model that the user passes."""

import json
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from leapwatch._arguments import require_model
from leapwatch._backends.pymc.api import as_model
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._model.model import Model
from leapwatch._model.translated import translation_of
from leapwatch._record.record import Record
from leapwatch._report.phrases import quoted
from leapwatch._types import Position
from leapwatch._wrapper.wrapper import tracing

# Another library's log-density may leave out constants, but it varies as this one does.
_MOST_MISFIT = 0.1


def with_model(record: Record, given: Any) -> tuple[Record, SampledDensity]:
    require_model(fn := as_model(given))
    model, draws = Model(fn, (), {}), record.block(groups=["draws"])["draws"]
    sites = {site: model.survey.sites[site].shape for site in model.survey.layout.shapes}
    if lacking := [
        s for s, shape in sites.items() if s not in draws or draws[s].shape[2:] != shape
    ]:
        raise ValueError(
            f"The run has no draws of {quoted(lacking)} in the model's shapes. Pass the model that "
            "was sampled, with a trace that holds all its free variables."
        )

    def at_draw(draw: Position) -> tuple[Position, jax.Array, Position]:
        position = model.position_of(draw)
        return position, *jax.value_and_grad(model.density)(position)

    values = {site: np.asarray(draws[site], model.survey.dtype) for site in sites}
    with tracing():
        every = jax.jit(lambda all: jax.lax.map(lambda one: jax.lax.map(at_draw, one), all))
        positions, lp, gradients = jax.device_get(every(values))
    stats = record.block(groups=["stats"]).get("stats", {})
    if "lp" in stats:
        # PyMC's JAX samplers have stored the potential under this name.
        misfit = min(np.nanstd(lp + sign * stats["lp"]) for sign in (-1, 1))
        if misfit > _MOST_MISFIT * np.nanstd(lp):
            raise ValueError(
                "This model's log-density at the draws is not the one that the run recorded. Pass "
                "the model that was sampled, with the data that it had then."
            )
    attrs = record.attrs | {"parameters": json.dumps(list(sites))}
    attrs |= {"model_library": found.library} if (found := translation_of(fn)) else {}
    begun = record.begun
    made = replace(
        record,
        arrays={"draws": draws, "positions": positions, "gradients": gradients, "stats": stats},
        lengths=[lp.shape[1]] * len(begun),
        chains=[record.chains[i] for i in begun],
        attrs=attrs | {"chain_lengths": list(record.all_lengths.values())}
        if len(set(record.lengths)) > 1
        else attrs,
        masses={site: x[begun] for site, x in record.masses.items()},
        dense={sites: x[begun] for sites, x in record.dense.items()},
    )
    return made, SampledDensity(fn, ((), {}), {site: x[:, -1] for site, x in positions.items()})
