"""The groups that ``arviz.from_numpyro`` gives, for whatever draws a run has finished."""

from collections.abc import Mapping

import arviz as az
import numpy as np
import numpyro.infer
import xarray as xr
from numpyro.primitives import Messenger

from leapwatch._compat import numpyro as private
from leapwatch._compat.arviz import Datasets, constant_dataset, groups_of
from leapwatch._model.model import Model
from leapwatch._model.sites import Site
from leapwatch._model.translated import Annotations, translation_of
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
    model = getattr(mcmc.sampler, "model", None)
    if translated := translation_of(model):
        return _translated_groups(mcmc, translated.annotations, draws, chains, names, options)
    return _from_arviz(mcmc, model, draws, chains, names, options)


def _translated_groups(
    mcmc: numpyro.infer.MCMC,
    annotations: Annotations,
    draws: Mapping[str, np.ndarray],
    chains: int,
    names: Names,
    options: Options,
) -> Datasets:
    """The labels and data are those that the model's own library would store."""
    labels = {
        "dims": {**annotations.dims, **(options.get("dims") or {})},
        "coords": {**annotations.coords, **(options.get("coords") or {})},
    }
    # Nothing but the log-likelihood needs the model to be run.
    model = mcmc.sampler.model if options.get("log_likelihood") else None
    groups = _from_arviz(mcmc, model, draws, chains, names, options | labels)
    labels = in_trace_names(labels, names)
    for name, arrays in annotations.data.items():
        if arrays:
            group = constant_dataset(names.keys(arrays), labels["dims"])
            own = {dim: np.asarray(x) for dim, x in labels["coords"].items() if dim in group.dims}
            groups[name] = group.assign_coords(own)
    if "log_likelihood" in groups:
        # A potential is an observed site to NumPyro alone.
        observed = names.keys(annotations.data["observed_data"])
        groups["log_likelihood"] = groups["log_likelihood"][list(observed)]
    return groups


def _from_arviz(
    mcmc: numpyro.infer.MCMC,
    model: ModelFn | None,
    draws: Mapping[str, np.ndarray],
    chains: int,
    names: Names,
    options: Options,
) -> Datasets:
    options = {"log_likelihood": False, **in_trace_names(options, names)}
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


def model_coords(source: object) -> dict[str, object]:
    """The labels of dimensions, which only a translated model declares."""
    translated = translation_of(getattr(getattr(source, "sampler", None), "model", None))
    return dict(translated.annotations.coords) if translated else {}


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
