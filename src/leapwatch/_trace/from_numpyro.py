"""A trace with the groups that ArviZ itself gives, for whatever draws a run has finished."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import arviz as az
import numpy as np
import numpyro.infer
import xarray as xr
from numpyro.primitives import Messenger

from leapwatch._compat import numpyro as private
from leapwatch._compat.arviz import Datasets, Trace, constant_dataset, groups_of, make_trace
from leapwatch._model.annotations import Annotations
from leapwatch._model.translated import precision_of, translation_of
from leapwatch._record.layout import trace_attributes
from leapwatch._record.names import Names
from leapwatch._record.record import Record
from leapwatch._report.phrases import quoted
from leapwatch._trace.export import groups_from_record
from leapwatch._trace.groups import labels_of
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._trace.runs import model_sites
from leapwatch._types import Message, ModelFn, Options
from leapwatch._wrapper.wrapper import tracing

_DIMS_BY_SITE = ("dims", "pred_dims", "extra_event_dims")
_DRAWS_BY_SITE = ("prior", "posterior_predictive", "predictions")


def full_trace(source: object, record: Record, options: Options) -> Trace:
    """ArviZ applies its ``options`` to the posterior, which lends its labels to our groups."""
    with warnings.catch_warnings():
        # ArviZ guesses that more chains than draws means swapped axes. We know the order.
        warnings.filterwarnings("ignore", "More chains|Found chain dimension to be longer")
        theirs = _arviz_groups(source, record, options)
    posterior = theirs["posterior"]
    labels = labels_of(posterior, record.names)
    record = replace(record, dims=record.dims | labels["dims"], coords=labels["coords"])
    ours = groups_from_record(record)
    origin = int(posterior["chain"][0]) if "chain" in posterior.coords else 0
    for name, group in ours.items():
        # ArviZ may have been set to count from one.
        own = [dim for dim in group.dims if dim not in labels["coords"]] if origin else []
        ours[name] = group.assign_coords({dim: group[dim] + origin for dim in own})
    for name, group in theirs.items():
        if "chain" in group.dims and not name.startswith("prior") and record.missing:
            theirs[name] = group.assign_coords(chain=np.add(record.begun, origin))
    groups, attrs = ours | theirs, trace_attributes(record)
    for name, source in (("posterior", theirs), ("sample_stats", ours)):
        groups[name] = source[name].assign_attrs(posterior.attrs | attrs)
    return make_trace(groups, attrs)


def _arviz_groups(source: object, record: Record, options: Options) -> Datasets:
    draws = {site: np.asarray(x) for site, x in record.block(groups=["draws"])["draws"].items()}
    chains, names = len(record.begun), record.names
    if isinstance(source, PymcFit):
        return _pymc_groups(source.annotations, draws, names, options)
    if not isinstance(source, numpyro.infer.MCMC):
        return {
            "posterior": az.dict_to_dataset(names.keys(draws), **in_trace_names(options, names))
        }
    model = private.model_of(source.sampler)
    if translated := translation_of(model, private.last_arguments(source)[1]):
        return _translated_groups(source, translated.annotations, draws, chains, names, options)
    return _from_arviz(source, model, draws, chains, names, options)


def in_trace_names(options: Options, names: Names) -> Options:
    """ArviZ's options, with our names for the sites and dimensions in them."""
    given = {name: value for name, value in options.items() if value}
    changed: Options = {name: names.dims(given[name]) for name in _DIMS_BY_SITE if name in given}
    changed |= {name: names.keys(given[name]) for name in _DRAWS_BY_SITE if name in given}
    if "coords" in given:
        changed["coords"] = {
            dim if dim in ("chain", "draw") else names.dimension(dim): labels
            for dim, labels in given["coords"].items()
        }
    return options | changed


def _translated_groups(
    mcmc: numpyro.infer.MCMC,
    annotations: Annotations,
    draws: Mapping[str, np.ndarray],
    chains: int,
    names: Names,
    options: Options,
) -> Datasets:
    """The labels and data are those that the model's own library would store."""
    labels = _labels(annotations, options)
    # Nothing but the log-likelihood needs the model to be run.
    model = private.model_of(mcmc.sampler) if options.get("log_likelihood") else None
    with precision_of(private.model_of(mcmc.sampler)):
        groups = _from_arviz(mcmc, model, draws, chains, names, options | labels)
    groups |= _data_groups(annotations, labels, names)
    if "log_likelihood" in groups:
        # A potential is an observed site to NumPyro alone.
        observed = names.keys(annotations.data["observed_data"])
        groups["log_likelihood"] = groups["log_likelihood"][list(observed)]
    return groups


def _pymc_groups(
    annotations: Annotations, draws: Mapping[str, np.ndarray], names: Names, options: Options
) -> Datasets:
    if others := [name for name in options if name not in ("dims", "coords") and options[name]]:
        raise ValueError(
            f"{quoted(others)} cannot be added to a fit of PyMC's sampler. Use the trace that "
            "pm.sample returned, as in pm.compute_log_likelihood(trace)."
        )
    labels = _labels(annotations, options)
    posterior = az.dict_to_dataset(names.keys(draws), **in_trace_names(labels, names))
    return {"posterior": posterior} | _data_groups(annotations, labels, names)


def _labels(annotations: Annotations, options: Options) -> Options:
    return {
        "dims": {**annotations.dims, **(options.get("dims") or {})},
        "coords": {**annotations.coords, **(options.get("coords") or {})},
    }


def _data_groups(annotations: Annotations, labels: Options, names: Names) -> Datasets:
    labels, groups = in_trace_names(labels, names), {}
    for name, arrays in annotations.data.items():
        if arrays:
            group = constant_dataset(names.keys(arrays), labels["dims"])
            own = {dim: np.asarray(x) for dim, x in labels["coords"].items() if dim in group.dims}
            groups[name] = group.assign_coords(own)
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
    with tracing(), numpyro.validation_enabled(False):
        trace = az.from_numpyro(renamed, **options)
    return {"posterior": xr.Dataset(), **groups_of(trace)}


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
