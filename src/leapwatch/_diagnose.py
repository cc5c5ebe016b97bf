"""`diagnose` and `gradient_summary`. ArviZ is imported only when they are called."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro.infer

from leapwatch._explain.report import Report
from leapwatch._export import open_trace, to_arviz
from leapwatch._measure.numpyro_private import has_run
from leapwatch._measure.numpyro_stock import record_stock_run
from leapwatch._measure.recording import Recording
from leapwatch._measure.wrapper import untimed
from leapwatch._replay import replay

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def diagnose(source: Any) -> Report:
    """Say where a run's time went, what is wrong with it, and what to change.

    Args:
        source: A `MCMC` or a ``numpyro.infer.MCMC`` that has run, the result of `run_blackjax`,
            an ArviZ trace, or the path of a netCDF file or a checkpoint. Given an ``MCMC``, the
            model's density and gradient are checked too, and a `MCMC` replays its divergences.

    Returns:
        A report whose findings put wrong answers before slow ones, and are empty for a healthy
        run. Its summary says what could not be looked at.
    """
    from leapwatch._explain.diagnosis.findings import ModelEvidence, examine
    from leapwatch._explain.diagnosis.model import Model
    from leapwatch._explain.diagnosis.reading import read_run
    from leapwatch._explain.diagnosis.verdict import write_report

    groups, model = _groups(source), Model.of(source)
    # Frozen and non-finite draws are among the things that we look for.
    with np.errstate(all="ignore"):
        run = read_run(groups)
        if model is None:
            why = "it needs an MCMC with NUTS, HMC or BarkerMH"
            evidence = ModelEvidence(notes=(f"the model's code ({why})",))
            return write_report(run, examine(run, evidence), evidence, None)
        run = dataclasses.replace(run, flat_order=model.flat_order)
        # The run may have been made inside jax.enable_x64, and this call outside it.
        with untimed(), jax.enable_x64(model.is_double):
            evidence = model.evidence(run, functools.partial(replay, source))
            return write_report(run, examine(run, evidence), evidence, model.cost)


def gradient_summary(source: Any, var_names: str | Sequence[str] | None = None) -> "pd.DataFrame":
    """Tabulate each parameter's draws and gradients, in unconstrained space.

    Args:
        source: Anything that `diagnose` takes.
        var_names: The sites to show. By default, all that have a gradient.

    Returns:
        A row for each scalar. ``mean``, ``sd``, ``grad_mean`` and ``grad_sd`` are over all chains.
        ``sd_product`` is ``sd × grad_sd``, which is 1 for an independent normal and more otherwise.
        ``cov`` is the covariance of draw and gradient. ``z_grad_mean`` and ``z_cov`` count the
        standard errors from ``grad_mean`` to 0 and from ``cov`` to −1. ``inv_mass`` is the median
        chain's inverse mass, and ``best_inv_mass`` is ``sd ÷ grad_sd``.

    Raises:
        ValueError: If the run, or a site in ``var_names``, has no gradients.
    """
    from leapwatch._explain.diagnosis.table import gradient_table

    groups = _groups(source)
    with np.errstate(all="ignore"):
        return gradient_table(groups, [var_names] if isinstance(var_names, str) else var_names)


def _groups(source: Any) -> "dict[str, xr.Dataset]":
    import xarray as xr

    from leapwatch._trace.arviz_versions import groups_of, is_trace

    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            return groups_of(open_trace(path))
        if not path.exists():
            raise FileNotFoundError(f"There is no netCDF file or checkpoint at {source}.")
        with xr.open_datatree(path) as tree:
            return groups_of(tree.load())
    if is_trace(source):
        return groups_of(source)
    if not isinstance(source, numpyro.infer.MCMC) and not hasattr(source, "_recording"):
        raise TypeError(
            "Expected an MCMC that has run, an ArviZ trace, or the path of a netCDF file or a "
            f"checkpoint, not {type(source).__name__}."
        )
    recording = getattr(source, "_recording", None) or _record(source)
    # Given the MCMC itself, ArviZ would run the model to find observed data that we do not need.
    return groups_of(to_arviz(SimpleNamespace(_recording=recording)))


def _record(source: Any) -> Recording:
    if not isinstance(source, numpyro.infer.MCMC) or not has_run(source):
        raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
    # NumPyro's own MCMC does not always keep enough to recover the gradients.
    with contextlib.suppress(ValueError):
        return record_stock_run(source, True)
    return record_stock_run(source, False)
