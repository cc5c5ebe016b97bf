"""`compare`."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from leapwatch._compare import wording
from leapwatch._compare.agreement import FALSE_ALARMS, agreement
from leapwatch._compare.costs import Costs, Gain, Measured, least_ess
from leapwatch._compare.result import Comparison
from leapwatch._compare.shared import shared_sites
from leapwatch._compare.wording import NamedRun
from leapwatch._compat.arviz import is_trace
from leapwatch._diagnose.api import read_and_diagnose
from leapwatch._geometry.columns import run_of
from leapwatch._geometry.run import FEWEST_DRAWS, Run
from leapwatch._record.record import Record
from leapwatch._report.report import Report
from leapwatch._types import Options


def compare(runs: Mapping[str, object], *, progress_bar: bool = True) -> Comparison:
    """Say which run is quicker and why, and whether they sampled the same posterior.

    Args:
        runs: Two or more by name, each anything that `diagnose` takes. The others are compared
            with the first, on the sites that all have under one name and with one shape.
        progress_bar: As for `diagnose`, which is run on each.

    Returns:
        A pandas ``DataFrame`` with a row for each run, which prints with its conclusions. What a
        run did not record is NaN. ``seconds_per_ess`` is ``seconds_per_gradient`` ×
        ``gradients_per_ess``, after warmup. ``speedup`` is the first run's ``seconds_per_ess`` ÷
        this one's, and means little unless the run is ``trustworthy`` and ``agrees``.
    """
    if not isinstance(runs, Mapping) or is_trace(runs):
        raise TypeError(
            f"compare takes runs by name, not a {type(runs).__name__}. "
            'Write compare({"before": old, "after": new}).'
        )
    if len(runs) < 2:
        raise ValueError(f"compare needs two runs or more, not {len(runs)}. For one, use diagnose.")
    read = [_read(name, source, progress_bar) for name, source in runs.items()]
    # Frozen and non-finite draws are expected.
    with np.errstate(all="ignore"):
        rows, summary = _measure([f'"{name}"' for name in runs], *zip(*read, strict=True))
    table = Comparison(rows, index=pd.Index(list(runs), name="run", tupleize_cols=False))
    table.summary = tuple(summary)
    return table


def _read(name: str, source: object, progress_bar: bool) -> tuple[Record, Report]:
    try:
        return read_and_diagnose(source, progress_bar)
    except Exception as error:
        error.add_note(f'This is the run "{name}".')
        raise


def _measure(
    names: Sequence[str], records: Sequence[Record], reports: Sequence[Report]
) -> tuple[list[Options], list[str]]:
    runs = list(map(run_of, records))
    long_enough = [i for i, run in enumerate(runs) if run.length >= FEWEST_DRAWS and run.x.size]
    shared = shared_sites([records[i] for i in long_enough])
    alike = dict(
        zip(long_enough, shared.runs if shared else (runs[i] for i in long_enough), strict=True)
    )
    ess = [least_ess(alike[i]) if i in alike else Measured() for i in range(len(runs))]
    named = list(map(NamedRun, names, reports, map(Costs.of, runs, ess)))

    rows = [_row(run, own, named[0]) for run, own in zip(runs, named, strict=True)]
    summary = []
    for i in range(1, len(runs)):
        summary.append(wording.speed(named[0], named[i]))
        if shared and {0, i} <= alike.keys():
            pair, sizes = (alike[0], alike[i]), (ess[0].value, ess[i].value)
            found = agreement(pair, sizes, shared.compared, FALSE_ALARMS / (len(runs) - 1))
            rows[i]["agrees"] = found.agrees
            summary.append(wording.posteriors((named[0], named[i]), pair, found))
    summary += [*_best_two(named), *wording.doubts(named)]
    if len(alike) > 1:
        summary.append(wording.terms(shared))
    return rows, summary


def _row(run: Run, own: NamedRun, first: NamedRun) -> Options:
    timing, costs = run.timing, own.costs
    gain = Gain.of(first.costs.seconds, costs.seconds)
    if own is first and not math.isnan(gain.times):
        gain = Gain(1.0, 1.0, 1.0)
    return {
        "startup_seconds": timing.init_seconds + timing.compile_seconds or math.nan,
        "warmup_seconds": timing.warmup_seconds or math.nan,
        "seconds_per_gradient": costs.per_gradient.value,
        "gradients_per_ess": costs.gradients.value,
        "seconds_per_ess": costs.seconds.value,
        "ess": costs.ess.value,
        "divergences": math.nan if run.divergences is None else int(run.divergences.sum()),
        "trustworthy": own.report.trustworthy,
        "is_upper_bound": costs.seconds.is_upper_bound,
        "speedup": gain.times,
        "speedup_low": gain.low,
        "speedup_high": gain.high,
        "agrees": None,
    }


def _best_two(runs: Sequence[NamedRun]) -> Iterator[str]:
    """The two best trustworthy runs against each other, unless that has been said."""
    trusted = [run for run in runs if run.report.trustworthy]
    for costs in ([r.costs.seconds for r in trusted], [r.costs.gradients for r in trusted]):
        if len(trusted) > 1 and not np.isnan(values := [cost.value for cost in costs]).any():
            best, second = (trusted[i] for i in np.argsort(values)[:2])
            if best is not runs[0] and second is not runs[0]:
                yield wording.speed(second, best)
            return
