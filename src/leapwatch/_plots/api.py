"""The ``plot_*`` functions. matplotlib and ArviZ are imported only when one is called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from leapwatch._replay.api import replay
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._report.phrases import listed

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from leapwatch._compat.arviz import Datasets


def plot_timing(run: object, *, coords: Mapping[str, object] | None = None) -> "Figure":
    """Plot where the time went, with seconds per gradient and gradients per iteration.

    Args:
        run: Anything that `diagnose` takes, if it was timed: by leapwatch, CmdStan or PyMC.
        coords: The chains or draws to show, such as ``{"chain": [0, 1]}``.

    Returns:
        The matplotlib figure.
    """
    require_matplotlib()
    from leapwatch._plots.phases import stretches
    from leapwatch._plots.timing import draw_timing
    from leapwatch._record.attributes import read_timing
    from leapwatch._trace.selection import check_coords

    groups = _groups(run)
    phases = stretches(groups, coords)
    attrs = getattr(groups.get("sample_stats"), "attrs", {})
    timing = read_timing(attrs)[0]
    words = Phrasebook.of(attrs)
    if words.is_foreign and not timing.iteration:
        raise ValueError(
            f"This run has no timed iterations: {words.library} has not recorded their time."
        )
    if not phases or not (words.is_foreign or "perf_counter_diff" in phases[-1].stats):
        raise ValueError(
            "This run has no timed iterations. NumPyro's own MCMC does not clock them: sample with "
            "leapwatch.MCMC, and pass that or its trace from leapwatch.to_arviz."
        )
    check_coords(coords, phases[-1].stats)
    return draw_timing(timing, phases, words)


def plot_gradients(
    run: object,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, object] | None = None,
    max_panels: int = 12,
) -> "Figure":
    """Plot each parameter's gradient against its unconstrained position, with divergences marked.

    Args:
        run: Anything that `diagnose` takes.
        var_names: The sites to show. A leading ``~`` leaves a site out. By default, and without
            ``coords``, those that a diagnosis of the draws blames, if it blames any.
        coords: The labels to show, by dimension.
        max_panels: The most parameters to show. A warning says if there are more.

    Returns:
        The matplotlib figure.
    """
    require_matplotlib()
    from leapwatch._plots import blame
    from leapwatch._plots.gradients import draw_gradients
    from leapwatch._trace import selection
    from leapwatch._trace.reader import read_record

    record = read_record(run)
    groups = _groups(record)
    gradients = _gradients(groups)
    selection.check_coords(coords, gradients)
    findings = blame.findings_in(record) if var_names is None and not coords else ()
    funnel = blame.funnel_pair(findings, gradients)
    first: list[selection.Element] = []
    if findings:
        gradients, first = blame.blamed_elements(findings, gradients)
    gradients = selection.select_coords(selection.select_variables(gradients, var_names), coords)
    positions = selection.select_coords(groups["unconstrained_posterior"], coords)
    # A trace from elsewhere may have no statistics, and so no chains and draws among them.
    draws = {dim: groups["gradients"][dim] for dim in ("chain", "draw")}
    stats = selection.select_coords(groups["sample_stats"].assign_coords(draws), coords)
    limit = max_panels - 1 if funnel and max_panels > 1 else max_panels
    panels, note = selection.choose_panels(gradients, limit, first)
    if findings:
        kinds = listed(list(dict.fromkeys(finding.kind for finding in findings)))
        blamed = f"Sites in the findings: {kinds}"
        note = f"{blamed} ({note})" if note else blamed
    return draw_gradients(positions, gradients, stats, panels, note, funnel)


def plot_gradient_norm(
    run: object,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, object] | None = None,
) -> "Figure":
    """Plot the gradient's norm through warmup and sampling, with divergences marked.

    Args:
        run: Anything that `diagnose` takes.
        var_names: The sites to take the norm over. A leading ``~`` leaves a site out. For a part
            of the gradient, warmup is shown only if the run had ``save_warmup=True``.
        coords: The labels to include, by dimension.

    Returns:
        The matplotlib figure.
    """
    require_matplotlib()
    from leapwatch._plots.gradient_norm import draw_gradient_norm, norm_over
    from leapwatch._plots.phases import stretches
    from leapwatch._trace import selection

    groups = _groups(run)
    phases = stretches(groups, coords)
    if var_names is None and set(coords or ()) <= {"chain", "draw"}:
        if not phases or "gradient_norm" not in phases[-1].stats:
            raise ValueError(f"This run has no gradients. {_how_to_store(groups)}")
        # A watched fit of PyMC's has gradients only after warmup.
        phases = [phase for phase in phases if "gradient_norm" in phase.stats]
        norms = [phase.stats["gradient_norm"].values for phase in phases]
        return draw_gradient_norm(phases, norms, "Norm of the gradient")

    selection.check_coords(coords, _gradients(groups))
    phases = [phase for phase in phases if f"{phase.prefix}gradients" in groups]
    parts = [selection.select_variables(groups[f"{p.prefix}gradients"], var_names) for p in phases]
    if not parts[-1].data_vars:
        raise ValueError(f"var_names={var_names} leaves nothing to plot.")
    norms = [norm_over(selection.select_coords(part, coords)) for part in parts]
    sites = list(map(str, parts[-1].data_vars))
    over = ", ".join(sites) if len(sites) <= 4 else f"{len(sites)} sites"
    cut = (set(coords or ()) - {"chain", "draw"}) & set(parts[-1].dims)
    if cut:
        over = f"part of {over}"
    title = f"Norm of the gradient over {over}"
    return draw_gradient_norm(phases, norms, title)


def plot_trajectory(
    run: Any,
    *,
    chain: int | None = None,
    draw: int | None = None,
    divergence: int | None = None,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, object] | None = None,
    max_panels: int = 12,
) -> "Figure":
    """Plot one transition's energy error and position at each leapfrog step.

    Args:
        run: A `MCMC`, or the result of `replay`. A trace is not enough: it has no model.
        chain: As for `replay`. The first by default.
        draw: As for `replay`.
        divergence: As for `replay`.
        var_names: The sites to show. A leading ``~`` leaves a site out.
        coords: The labels to show, by dimension. ``step`` is one.
        max_panels: The most parameters to show. A warning says if there are more.

    Returns:
        The matplotlib figure.
    """
    require_matplotlib()
    from leapwatch._plots.trajectory import draw_trajectory
    from leapwatch._trace import selection

    path = run
    if "chosen_step" not in getattr(run, "attrs", ()):
        path = replay(run, chain=0 if chain is None else chain, draw=draw, divergence=divergence)
    elif any(index is not None for index in (chain, draw, divergence)):
        raise ValueError(
            "A replay is one transition already. Leave out chain, draw and divergence, or pass "
            "the MCMC instead."
        )
    position = path["position"].to_dataset()
    selection.check_coords(coords, position)
    position = selection.select_coords(selection.select_variables(position, var_names), coords)
    stats = selection.select_coords(path["stats"].to_dataset(), coords)
    panels, note = selection.choose_panels(position, max_panels)
    return draw_trajectory(position, stats, path.attrs, panels, note)


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, which is not installed. Run: pip install matplotlib"
        ) from error


def _groups(run: object) -> "Datasets":
    from leapwatch._trace.reader import read_groups

    return read_groups(run)


def _how_to_store(groups: "Datasets") -> str:
    return Phrasebook.of(groups["posterior"].attrs).for_gradients


def _gradients(groups: "Datasets") -> "xr.Dataset":
    needed = ("gradients", "unconstrained_posterior", "sample_stats")
    if missing := [name for name in needed if name not in groups]:
        raise ValueError(
            f"This run has no stored gradients: its trace lacks {missing}. {_how_to_store(groups)}"
        )
    if not groups["gradients"].sizes["draw"]:
        raise ValueError("This run has no draws after warmup yet. Let it sample first.")
    return groups["gradients"]
