"""The groups that ``arviz.from_numpyro`` gives, for whatever draws a run has finished."""

from collections.abc import Mapping

import arviz as az
import numpy as np
import numpyro.infer
import xarray as xr
from numpyro.primitives import Messenger

from leapwatch._compat import numpyro as private
from leapwatch._compat.arviz import Datasets, groups_of
from leapwatch._model.model import Model
from leapwatch._model.sites import Site
from leapwatch._report.phrases import quoted
from leapwatch._trace.export import few_draws_allowed, in_trace_names
from leapwatch._trace.names import Names
from leapwatch._types import Message, ModelFn, Options
from leapwatch._wrapper.wrapper import tracing


def numpyro_groups(
    mcmc: numpyro.infer.MCMC,
    draws: Mapping[str, np.ndarray],
    chains: int,
    names: Names,
    options: Options,
) -> Datasets:
    options = {"log_likelihood": False, **in_trace_names(options, names)}
    model = getattr(mcmc.sampler, "model", None)
    if options["log_likelihood"]:
        sites = model_sites(mcmc)
        if missing := [k for k, site in sites.items() if site.is_unobserved and k not in draws]:
            raise ValueError(
                f"The log-likelihood needs draws of {quoted(missing)}, which this run summed out "
                "or did not keep. Leave out log_likelihood=True, or write a discrete site into its "
                "observation's distribution, as with dist.MixtureSameFamily."
            )
    renamed = private.with_draws(mcmc, model and _Rename(model, names), names.keys(draws), chains)
    # ArviZ finds the observed data at a draw from the prior, where a model need not be valid.
    with tracing(), few_draws_allowed(), numpyro.validation_enabled(False):
        trace = az.from_numpyro(renamed, **options)
    return {"posterior": xr.Dataset(), **groups_of(trace)}


def model_sites(source: object) -> dict[str, Site]:
    """The sites of the model behind a run, if it has one."""
    model = getattr(getattr(source, "sampler", None), "model", None)
    return Model(model, *private.last_arguments(source)).survey.sites if model else {}


class _Rename(Messenger):
    def __init__(self, model: ModelFn, names: Names) -> None:
        super().__init__(model)
        self._names = names

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic"):
            msg["name"] = self._names.variable(msg["name"])
            msg["cond_indep_stack"] = [
                frame._replace(name=self._names.dimension(frame.name))
                for frame in msg["cond_indep_stack"]
            ]
