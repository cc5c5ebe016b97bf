"""`to_arviz` and `open_trace`. ArviZ is imported only when they are called."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpyro.infer

from leapwatch._arguments import local_path
from leapwatch._driver.observations import read_selection, select_sites
from leapwatch._driver.results import Results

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
        mcmc: A `MCMC`, a plain ``numpyro.infer.MCMC`` or the result of `run_blackjax`. For a plain
            one, gradients come from ``z_grad`` if that was collected, and are computed if not.
            The path of a checkpoint or of a saved trace is opened.
        coords: Labels by dimension, as in ArviZ.
        dims: Dimensions by site, as in ArviZ.
        gradients: ``False`` or a list of site names leaves gradients out.
        **options: Any other option of ``arviz.from_numpyro``. ``log_likelihood`` is off by default.

    Returns:
        An ``InferenceData`` under ArviZ 0.x, and a ``DataTree`` under ArviZ 1.x.
    """
    from leapwatch._trace.export import build_trace, names_of, plain_groups
    from leapwatch._trace.from_numpyro import model_sites, numpyro_groups
    from leapwatch._trace.reader import read_recording, read_trace

    selection = read_selection(gradients)
    from_numpyro = isinstance(mcmc, numpyro.infer.MCMC)
    if not from_numpyro and not isinstance(mcmc, Results):
        trace = read_trace(mcmc)
        if coords or dims or options or selection is not True:
            raise ValueError(
                "A trace is given as it was saved: these options need the MCMC itself."
            )
        return trace
    recording = read_recording(mcmc, selection)
    table = recording.tables["sampling"]
    chains = table.common_chains()
    rows = table.block(chains)
    sites = select_sites(selection, rows.get("gradients", ()))
    names = names_of(recording, model_sites(mcmc))
    options.update(coords=coords, dims=dims)
    if from_numpyro:
        groups = numpyro_groups(mcmc, rows["draws"], len(chains), names, options)
    else:
        groups = plain_groups(rows["draws"], {}, names, **options)
    return build_trace(recording, groups, names, sites)


def open_trace(path: str | os.PathLike[str], *, run: int = -1) -> "Trace":
    """Read the trace in a checkpoint, even while another process is writing to it.

    Args:
        path: What was given as ``checkpoint``.
        run: Which call of ``warmup`` or ``run`` to read, where one `MCMC` made several.

    Returns:
        A trace as from `to_arviz`. If the run is not finished, it has a ``stop_reason`` attribute.
    """
    from leapwatch._trace.reader import read_checkpoint

    return read_checkpoint(local_path(path), run)
