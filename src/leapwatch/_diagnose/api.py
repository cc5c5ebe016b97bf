"""`diagnose` and `gradient_summary`. ArviZ is imported only when they are called."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from leapwatch._compat.jax import enable_x64
from leapwatch._display.task_bar import TaskBar
from leapwatch._report.report import Report
from leapwatch._wrapper.wrapper import tracing

if TYPE_CHECKING:
    import pandas as pd

    from leapwatch._compat.arviz import Datasets

_QUIET_SECONDS = 2.0


def diagnose(source: object, *, progress_bar: bool = True) -> Report:
    """Say whether a run's draws can be trusted, where its time went, and what to change.

    Args:
        source: A `MCMC` or a ``numpyro.infer.MCMC`` that has run, the result of `run_blackjax`,
            an ArviZ trace (nutpie's and PyMC's too), a CmdStanPy fit, or the path of a checkpoint,
            a netCDF file or a zarr trace; or CmdStan's CSV files, as a path, a folder or a list.
            Given an ``MCMC``, its model is checked too, and a `MCMC` replays its divergences.
        progress_bar: Whether to show progress on stderr, once two seconds have passed.

    Returns:
        A report whose findings put wrong answers before slow ones, and are empty for a healthy
        run. Its summary says what could not be looked at.
    """
    return read_and_diagnose(source, progress_bar)[1]


def read_and_diagnose(source: object, progress_bar: bool) -> tuple["Datasets", Report]:
    """The report with the groups that it is about, since a checkpoint grows between readings."""
    from leapwatch._check.api import expecting_bad_numbers
    from leapwatch._diagnose.columns import read_recent, read_run
    from leapwatch._diagnose.evidence import SampledDensity
    from leapwatch._diagnose.outlook import Outlook
    from leapwatch._diagnose.verdict import write_report
    from leapwatch._geometry.findings import ModelEvidence, examine
    from leapwatch._geometry.provisional import provisional, with_provisional
    from leapwatch._trace.reader import read_groups

    # Frozen and non-finite draws are among the things that we look for.
    with TaskBar("diagnose", 4, progress_bar, _QUIET_SECONDS) as bar, np.errstate(all="ignore"):
        bar.stage("reading the run")
        groups, model = read_groups(source), SampledDensity.of(source)
        run = read_run(groups)
        recent = read_recent(groups) if run.is_young else None
        why = "it needs an MCMC with NUTS, HMC or BarkerMH"
        evidence = ModelEvidence(notes=(f"the model's code ({why})",))
        with contextlib.ExitStack() as stack:
            bar.stage("checking the model")
            if model:
                run = dataclasses.replace(run, flat_order=model.flat_order)
                # The run may have been made inside jax.enable_x64, and this call outside it.
                for context in (tracing(), enable_x64(model.is_double), expecting_bad_numbers()):
                    stack.enter_context(context)
                evidence = model.evidence(run)
            bar.stage("examining the draws")
            found = examine(run, evidence)
            if recent and not evidence.faults:
                latest = dataclasses.replace(recent[0], flat_order=run.flat_order)
                found = with_provisional(found, provisional(latest, recent[1], evidence.adviser))
            bar.stage("finding the bottleneck")
            return groups, write_report(run, found, evidence, model, Outlook.of(groups, run))


def gradient_summary(
    source: object, var_names: str | Sequence[str] | None = None
) -> "pd.DataFrame":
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
    from leapwatch._diagnose.table import gradient_table
    from leapwatch._trace.reader import read_groups

    groups = read_groups(source)
    with np.errstate(all="ignore"):
        return gradient_table(groups, var_names)
