"""`diagnose` and `gradient_summary`. The diagnosis is imported only when they are called."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from leapwatch._compat.jax import enable_x64
from leapwatch._display.task_bar import TaskBar
from leapwatch._record.record import Record
from leapwatch._report.report import Report
from leapwatch._wrapper.wrapper import tracing

if TYPE_CHECKING:
    import pandas as pd

_QUIET_SECONDS = 2.0


class _Kept(NamedTuple):
    """A report, with the last state of the run that it is about and the detectors left out."""

    state: object
    ignoring: frozenset[str]
    report: Report


# For each MCMC, the latest report on it.
_reports: WeakKeyDictionary[object, _Kept] = WeakKeyDictionary()


def diagnose(source: object, *, model: object = None, progress_bar: bool = True) -> Report:
    """Say whether a run's draws can be trusted, where its time went, and what to change.

    Args:
        source: A `MCMC` or a ``numpyro.infer.MCMC`` that has run, the result of `run_blackjax`,
            an ArviZ trace (nutpie's and PyMC's too), a CmdStanPy fit, or the path of a checkpoint,
            a netCDF file or a zarr trace; or CmdStan's CSV files, as a path, a folder or a list.
            Given an ``MCMC``, its model is checked too, and a `MCMC` replays its divergences.
        model: For a trace or a file, the model that was sampled: PyMC's, Bambi's, or a NumPyro
            model that needs no arguments. It is checked, and gives the gradients at the draws.
        progress_bar: Whether to show progress on stderr, once two seconds have passed.

    Returns:
        A report whose findings put wrong answers before slow ones, and are empty for a healthy
        run. Its summary says what could not be looked at.
    """
    return read_and_diagnose(source, progress_bar, model)[1]


def read_and_diagnose(
    source: object, progress_bar: bool, given: object = None, ignoring: Sequence[str] = ()
) -> tuple[Record, Report]:
    """The report with the record that it is about, since a checkpoint grows between readings.

    ``ignoring`` names the detectors whose outcomes are left out.
    """
    from leapwatch._check.api import expecting_bad_numbers
    from leapwatch._diagnose.given_model import with_model
    from leapwatch._diagnose.outlook import Outlook
    from leapwatch._diagnose.sampled import SampledDensity
    from leapwatch._diagnose.summary import write_report
    from leapwatch._findings.evidence import Evidence
    from leapwatch._findings.provisional import Provisional
    from leapwatch._findings.resolver import detect, resolve, with_latest
    from leapwatch._geometry.columns import latest_run, run_of
    from leapwatch._trace.pymc_fit import PymcFit
    from leapwatch._trace.reader import read_record

    state = getattr(source, "last_state", None) if given is None else None
    kept = None if state is None else _reports.get(source)
    if kept and kept.state is state and kept.ignoring == frozenset(ignoring):
        return read_record(source), kept.report
    # Frozen and non-finite draws are among the things that we look for.
    with TaskBar("diagnose", 4, progress_bar, _QUIET_SECONDS) as bar, np.errstate(all="ignore"):
        bar.stage("reading the run")
        record, model = read_record(source), SampledDensity.of(source)
        if isinstance(source, PymcFit):
            model = SampledDensity.of_fit(source, record)
        if given is not None and model is None:
            record, model = with_model(record, given)
        run = run_of(record)
        recent = latest_run(record) if run.is_young else None
        evidence = Evidence(run)
        with contextlib.ExitStack() as stack:
            bar.stage("reading the model")
            # A tuned run of an earlier release stored its positions in other variables.
            model = None if run.settings.get("gradient_space") == "tuned" else model
            if model:
                run = dataclasses.replace(run, flat_order=model.flat_order)
                # The run may have been made inside jax.enable_x64, and this call outside it.
                for context in (tracing(), enable_x64(model.is_double), expecting_bad_numbers()):
                    stack.enter_context(context)
                evidence = model.evidence(run)
            bar.stage("examining the draws")
            outcomes = detect(evidence)
            if recent:
                latest = dataclasses.replace(recent[0], flat_order=run.flat_order)
                inspection = evidence.model if evidence.has_model else None
                outcomes = with_latest(outcomes, Provisional(latest, recent[1], inspection))
            heeded = {row: outcome for row, outcome in outcomes.items() if row.name not in ignoring}
            found = resolve(heeded, run.words)
            bar.stage("finding the bottleneck")
            report = write_report(evidence, found, model, Outlook.of(record, run))
    if state is not None:
        _reports[source] = _Kept(state, frozenset(ignoring), report)
    return record, report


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
    from leapwatch._trace.reader import read_record

    record = read_record(source)
    with np.errstate(all="ignore"):
        return gradient_table(record, var_names)
