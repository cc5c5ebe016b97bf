"""`to_arviz` and `open_trace`. ArviZ is imported only when they are called."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpyro.infer

from leapwatch._arguments import local_path
from leapwatch._driver.observations import read_selection, select_sites
from leapwatch._driver.results import Results
from leapwatch._record.record import Record
from leapwatch._trace.pymc_fit import PymcFit

if TYPE_CHECKING:
    from leapwatch._compat.arviz import Trace


def to_arviz(
    mcmc: object,
    *,
    coords: Any = None,
    dims: Any = None,
    gradients: bool | Sequence[str] = True,
    **options: Any,
) -> "Trace":
    """Export a run with its gradients, statistics and timing.

    The arrays share memory with the run and are read-only.

    Args:
        mcmc: A `MCMC`, a plain ``numpyro.infer.MCMC``, a run that `watch` lists or the result of
            `run_blackjax`. For a plain one, gradients come from ``z_grad`` if that was collected,
            and are computed if not.
            The path of a checkpoint or of a saved trace is opened.
        coords: Labels by dimension, as in ArviZ.
        dims: Dimensions by site, as in ArviZ.
        gradients: ``False`` or a list of site names leaves gradients out.
        **options: Any other option of ``arviz.from_numpyro``. ``log_likelihood`` is off by default.

    Returns:
        An ``InferenceData`` under ArviZ 0.x, and a ``DataTree`` under ArviZ 1.x.
    """
    from leapwatch._trace.export import trace_from_record
    from leapwatch._trace.from_numpyro import full_trace
    from leapwatch._trace.reader import read_source
    from leapwatch._trace.runs import record_of

    selection = read_selection(gradients)
    if not isinstance(mcmc, numpyro.infer.MCMC | Results | PymcFit):
        found = read_source(mcmc)
        if coords or dims or options or selection is not True:
            raise ValueError(
                "A trace is given as it was saved: these options need the MCMC itself."
            )
        return trace_from_record(found) if isinstance(found, Record) else found
    record = record_of(mcmc, selection)
    sites = select_sites(selection, record.arrays.get("gradients", ()))
    for phase in filter(None, (record, record.warmup, record.recent)):
        kept = phase.arrays.keys() & {"positions", "gradients"}
        phase.arrays = phase.arrays | {g: {s: phase.arrays[g][s] for s in sites} for g in kept}
    return full_trace(mcmc, record, {**options, "coords": coords, "dims": dims})


def open_trace(path: str | os.PathLike[str], *, run: int = -1) -> "Trace":
    """Read the trace in a checkpoint, even while another process is writing to it.

    Args:
        path: What was given as ``checkpoint``.
        run: Which call of ``warmup`` or ``run`` to read, where one `MCMC` made several.

    Returns:
        A trace as from `to_arviz`. If the run is not finished, it has a ``stop_reason`` attribute.
    """
    from leapwatch._checkpoint.store import open_record
    from leapwatch._trace.export import trace_from_record
    from leapwatch._trace.folders import only_run

    return trace_from_record(open_record(only_run(local_path(path)), run))
