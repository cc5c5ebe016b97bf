"""`to_arviz` and `open_trace`. ArviZ is imported only when they are called."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpyro.infer

from leapwatch._measure.numpyro_private import has_run
from leapwatch._measure.observations import read_selection, select_sites
from leapwatch._measure.recording import Recording


def to_arviz(
    mcmc: Any,
    *,
    coords: Any = None,
    dims: Any = None,
    gradients: bool | Sequence[str] = True,
    **options: Any,
) -> Any:
    """Export a run with its gradients, statistics and timing.

    The arrays share memory with the run and are read-only.

    Args:
        mcmc: A `MCMC`, a plain ``numpyro.infer.MCMC`` or the result of `run_blackjax`. For a plain
            one, gradients come from ``z_grad`` if that was collected, and are computed if not.
        coords: Labels by dimension, as in ArviZ.
        dims: Dimensions by site, as in ArviZ.
        gradients: ``False`` or a list of site names leaves gradients out.
        **options: Any other option of ``arviz.from_numpyro``. ``log_likelihood`` is off by default.

    Returns:
        An ``InferenceData`` under ArviZ 0.x, and a ``DataTree`` under ArviZ 1.x.
    """
    from leapwatch._measure.numpyro_stock import record_stock_run
    from leapwatch._trace.export import build_trace, plain_groups
    from leapwatch._trace.from_numpyro import numpyro_groups

    selection = read_selection(gradients)
    recording = getattr(mcmc, "_recording", None)
    from_numpyro = isinstance(mcmc, numpyro.infer.MCMC)
    if not isinstance(recording, Recording):
        if not from_numpyro:
            raise TypeError(f"to_arviz needs an MCMC that has run, not {type(mcmc).__name__}.")
        if not has_run(mcmc):
            raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, ...) first.")
        recording = record_stock_run(mcmc, selection)

    table = recording.tables["sampling"]
    chains = table.common_chains()
    rows = table.block(chains)
    sites = select_sites(selection, rows.get("gradients", ()))
    options.update(coords=coords, dims=dims)
    if from_numpyro:
        groups = numpyro_groups(mcmc, rows["draws"], len(chains), options)
    else:
        groups = plain_groups(rows["draws"], {}, **options)
    return build_trace(recording, groups, sites)


def open_trace(path: str | os.PathLike[str], *, run: int = -1) -> Any:
    """Read the trace in a checkpoint, even while another process is writing to it.

    Args:
        path: What was given as ``checkpoint``.
        run: Which call of ``warmup`` or ``run`` to read, where one `MCMC` made several.

    Returns:
        A trace as from `to_arviz`. If the run is not finished, it has a ``stop_reason`` attribute.
    """
    from leapwatch._trace.export import build_trace, plain_groups
    from leapwatch._trace.store import list_runs

    runs = list_runs(Path(path).expanduser())
    if not runs:
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. A run makes one once it has compiled."
        )
    if not -len(runs) <= run < len(runs):
        raise IndexError(f"run={run}, but the checkpoint at {path} holds {len(runs)}.")
    stored = runs[run]
    recording, left_out = stored.read()
    # The very last save may simply be half written.
    if left_out > 1:
        warnings.warn(f"{path} is damaged: its last {left_out} saves are left out.", stacklevel=2)
    if not recording.schedule.warmup and stored is not runs[0]:
        recording.earlier = runs[0].read()[0]
    table = recording.tables["sampling"]
    draws = table.block(table.common_chains()).get("draws", {})
    groups = plain_groups(draws, stored.observed, dims=stored.header.note["dims"])
    return build_trace(recording, groups)
