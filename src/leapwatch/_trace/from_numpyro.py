"""The groups that ``arviz.from_numpyro`` gives, for whatever draws a run has finished."""

from collections.abc import Callable, Mapping
from typing import Any

import arviz as az
import numpy as np
import numpyro.infer
import xarray as xr
from numpyro.primitives import Messenger

from leapwatch._compat.arviz import groups_of
from leapwatch._compat.numpyro import with_draws
from leapwatch._trace.attributes import renamed, variable_name
from leapwatch._trace.export import few_draws_allowed
from leapwatch._types import Message, ModelFn
from leapwatch._wrapper.wrapper import untimed

_KEYED_BY_SITE = (
    "dims",
    "pred_dims",
    "extra_event_dims",
    "prior",
    "posterior_predictive",
    "predictions",
)


def numpyro_groups(
    mcmc: numpyro.infer.MCMC, draws: Mapping[str, np.ndarray], chains: int, options: dict[str, Any]
) -> dict[str, xr.Dataset]:
    options = {"log_likelihood": False, **options}
    options |= {name: renamed(options[name]) for name in _KEYED_BY_SITE if options.get(name)}
    model = getattr(mcmc.sampler, "model", None)
    model = model and _with_trace_names(model)
    # ArviZ finds the observed data at a draw from the prior, where a model need not be valid.
    with untimed(), few_draws_allowed(), numpyro.validation_enabled(False):
        trace = az.from_numpyro(with_draws(mcmc, model, renamed(draws), chains), **options)
    return {"posterior": xr.Dataset(), **groups_of(trace)}


def _with_trace_names(model: ModelFn) -> Callable[..., Any]:
    class Rename(Messenger):
        def process_message(self, msg: Message) -> None:
            if msg["type"] in ("sample", "deterministic"):
                msg["name"] = variable_name(msg["name"])

    return Rename(model)
