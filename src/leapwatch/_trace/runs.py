"""The record of a run that is at hand, whether we drove it or NumPyro did."""

from dataclasses import replace

import numpyro.infer

from leapwatch._backends.numpyro.stock import record_stock_run
from leapwatch._compat import numpyro as private
from leapwatch._driver.observations import Selection
from leapwatch._driver.results import state_of
from leapwatch._model.model import Model
from leapwatch._model.sites import Site
from leapwatch._model.translated import precision_of, translation_of
from leapwatch._record.record import Record
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._types import ModelFn


def record_of(source: object, gradients: Selection | None = None) -> Record:
    """Of an ``MCMC`` of ours or NumPyro's, a `BlackjaxRun` or a `PymcFit`.

    For NumPyro's own, ``gradients`` says which to compute: by default all, if they can be had.
    """
    if isinstance(source, PymcFit):
        return source.record()
    if run := state_of(source):
        record = run.record()
    elif isinstance(source, numpyro.infer.MCMC) and private.has_run(source):
        record = record_stock_run(source, gradients).record()
    else:
        raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
    translated = isinstance(source, numpyro.infer.MCMC) and translation_of(
        _model_of(source), private.last_arguments(source)[1]
    )
    dims = {name: site.dims for name, site in model_sites(source).items()}
    coords = dict(translated.annotations.coords) if translated else {}
    return replace(record, dims=dims, coords=coords)


def model_sites(source: object) -> dict[str, Site]:
    """The sites of the model behind a run, if it has one."""
    model = _model_of(source)
    with precision_of(model):
        return Model(model, *private.last_arguments(source)).survey.sites if model else {}


def _model_of(source: object) -> ModelFn | None:
    return private.model_of(getattr(source, "sampler", None))
