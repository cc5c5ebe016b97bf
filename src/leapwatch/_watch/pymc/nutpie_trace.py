"""A tuned run as the trace that nutpie would have given."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from nutpie.compiled_pyfunc import from_pyfunc

from leapwatch._backends.pymc.evaluate import plain_python, value_names, values_at
from leapwatch._compat.arviz import Datasets, Trace, groups_of, make_trace
from leapwatch._record.record import Record
from leapwatch._types import Groups, Options
from leapwatch._watch.pymc.fit import Fit
from leapwatch._watch.pymc.nutpie import with_settings
from leapwatch._watch.pymc.statistics import their_statistics


def nutpie_trace(fit: Fit, record: Record, sample: Callable[..., Trace], options: Options) -> Trace:
    """``sample`` is nutpie's, and ``options`` are those that PyMC had for it."""
    like = _example(sample, options)
    dtypes = {str(name): x.dtype for name, x in like["sample_stats"].data_vars.items()}
    # Releases that have this argument keep values such as tau_log__ out of the posterior.
    keeps_values = "store_unconstrained" not in inspect.signature(sample).parameters
    assert record.warmup
    phases = {"": record.block()}
    if options.get("save_warmup", True):
        phases["warmup_"] = record.warmup.block(record.begun)
    sizes = {"num_tune": record.attrs["tuning_steps"], "num_draws": options["draws"]}
    groups = {}
    for prefix, rows in phases.items():
        posterior = _posterior(fit, rows, keeps_values)
        arrays = {
            # nutpie stores even a comparison or an index as float64.
            "posterior": {name: np.asarray(x, float) for name, x in posterior.items()},
            "sample_stats": their_statistics(rows["stats"], dtypes, in_warmup=bool(prefix)),
        }
        for name, own in arrays.items():
            group = _labelled(fit, own, name).assign_attrs(like[prefix + name].attrs)
            groups[prefix + name] = with_settings(group, sizes | {"num_chains": fit.chains})
    return make_trace(groups, {})


def _example(sample: Callable[..., Trace], options: Options) -> Datasets:
    """nutpie's statistics and attributes differ by release, so it is asked for one draw of them."""
    normal = from_pyfunc(
        1,
        make_logp_fn=lambda: lambda x: (-x @ x / 2, -x),
        make_expand_fn=lambda *_: lambda x: {"x": x},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(1,)],
        expanded_names=["x"],
    )
    least = {"draws": 1, "tune": 1, "chains": 1, "progress_bar": False}
    given = {name: value for name, value in options.items() if name != "progress_callback"}
    with warnings.catch_warnings(action="ignore"):
        return groups_of(sample(normal, **given | least))


def _posterior(fit: Fit, rows: Groups, keeps_values: bool) -> dict[str, np.ndarray]:
    """nutpie keeps each untransformed variable, whatever ``var_names`` says."""
    model, wanted = fit.model, fit.arguments["var_names"]
    names, lead = value_names(model), rows["stats"]["lp"].shape
    positions = {site: np.array(rows["positions"][site]) for site in names}
    found = {name: positions[site] for site, name in names.items() if keeps_values or name == site}
    outputs = {v.name: v for v in model.unobserved_value_vars if v.name not in names.values()}
    outputs = {name: v for name, v in outputs.items() if wanted is None or name in wanted}
    if not outputs:
        return found
    points = {site: x.reshape(-1, *x.shape[2:]) for site, x in positions.items()}
    # Transforms alone are too quick to be worth compiling.
    with plain_python() if outputs.keys() <= names.keys() else nullcontext():
        values = values_at(model, outputs, points)
    return found | {name: x.reshape(lead + x.shape[1:]) for name, x in values.items()}


def _labelled(fit: Fit, arrays: dict[str, np.ndarray], group: str) -> xr.Dataset:
    model = fit.model
    coords = {dim: pd.Index(labels) for dim, labels in model.coords.items() if labels is not None}
    dims = {name: list(own) for name, own in model.named_vars_to_dims.items()}
    with warnings.catch_warnings():
        # ArviZ guesses that more chains than draws means swapped axes. We know the order.
        warnings.filterwarnings("ignore", "More chains|Found chain dimension to be longer")
        return az.dict_to_dataset(arrays, coords=coords, dims=dims if group == "posterior" else {})
