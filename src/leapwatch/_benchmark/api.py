"""`benchmark`: what a model costs on its own, before any sampling."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import jax
from numpyro.infer import init_to_uniform

from leapwatch._arguments import require_counts, require_model
from leapwatch._backends.pymc.api import as_model
from leapwatch._benchmark.alternatives import time_alternatives
from leapwatch._benchmark.operations import SLOW_SECONDS, slow_operation, time_operations
from leapwatch._benchmark.passes import time_passes
from leapwatch._benchmark.programs import Mode
from leapwatch._benchmark.result import Benchmark
from leapwatch._benchmark.rewrites.search import slow_code
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._benchmark.rounds import Budget
from leapwatch._benchmark.sites import time_sites
from leapwatch._benchmark.subject import Subject, from_density, from_model
from leapwatch._benchmark.variants import AXES, environment, variants
from leapwatch._benchmark.verdicts import slow_backward
from leapwatch._compat.jax import all_equations, refresh_narrowed_arrays
from leapwatch._display.task_bar import TaskBar
from leapwatch._inspection.target import Target
from leapwatch._model.model import Model
from leapwatch._report.report import Finding
from leapwatch._types import InitStrategy, Kwargs, ModelFn, Position, PyTree
from leapwatch._wrapper.wrapper import tracing

_SOLVERS = ("while", "custom_vjp")


def benchmark(
    model: ModelFn,
    model_args: Sequence[object] = (),
    model_kwargs: Kwargs | None = None,
    *,
    position: PyTree = None,
    init_strategy: InitStrategy = init_to_uniform,
    forward_mode_differentiation: bool = False,
    rounds: int | None = None,
    cold_rounds: int = 1,
    seconds: float = 2.0,
    by_site: bool = True,
    compare: Collection[str] = (),
    versions: Mapping[str, Callable[..., Any]] | None = None,
    progress_bar: bool = True,
) -> Benchmark:
    """Time a model's log-density and gradient in a compiled loop, without any sampler.

    Args:
        model: A NumPyro model, or with ``position``, a plain log-density.
        model_args: Its positional arguments.
        model_kwargs: Its keyword arguments.
        position: Where to time a plain log-density, which is called as
            ``model(position, *model_args, **model_kwargs)``.
        init_strategy: Where to time a NumPyro model; as for ``NUTS``.
        forward_mode_differentiation: As for ``NUTS``.
        rounds: How many rounds to time, each of about 20 ms or one evaluation. By default, as
            many as the estimate needs to settle, within ``seconds``.
        cold_rounds: How many rounds to run first and leave out.
        seconds: The time budget for measuring each figure, compilation apart.
        by_site: Whether to find the cost of each site and of the heaviest operations, and to try
            the rewrites that cure slow code.
        compare: Alternatives to time: any of ``"mode"``, ``"precision"`` and ``"device"``.
        versions: Other versions of ``model`` to time, by name. They get the same arguments.
        progress_bar: Whether to show progress on stderr.

    Returns:
        The figures. ``.value`` and ``.gradient`` are `Estimate` objects.
    """
    axes = [compare] if isinstance(compare, str) else list(compare)
    versions = {} if versions is None else versions
    model = as_model(model)
    refresh_narrowed_arrays()
    require_model(model, model_args)
    require_counts(0, cold_rounds=cold_rounds)
    require_counts(1, rounds=1 if rounds is None else rounds)
    _check_options(versions, seconds, axes)
    args, kwargs = tuple(model_args), dict(model_kwargs or {})
    budget = Budget(seconds, rounds, cold_rounds)
    forward = forward_mode_differentiation
    mode: Mode = "forward" if forward else "reverse"
    by_site, comparing = bool(by_site) and position is None, bool(axes or versions)

    def build(function: Callable[..., Any]) -> Subject:
        if position is None:
            return from_model(function, args, kwargs, init_strategy, forward)
        return from_density(function, args, kwargs, position)

    sites, operations, rows, cures = [], [], [], []
    with tracing(), TaskBar("benchmark", 2 + by_site + comparing, progress_bar) as bar:
        bar.stage("initialising")
        subject = build(model)
        bar.stage("value and gradient")
        passes = time_passes(subject, mode, budget, bar.say)
        program = jax.make_jaxpr(subject.density)(subject.position)
        has_solver = any(e.primitive.name.startswith(_SOLVERS) for e in all_equations(program.eqns))
        if by_site:
            bar.stage("cost by site")
            sites = time_sites(subject, mode, budget, bar.say)
            bar.say("operations")
            whole = passes.gradient.estimate
            operations = time_operations(
                Model(model, args, kwargs), subject.position, whole, forward
            )
            if whole.seconds >= SLOW_SECONDS:
                bar.say("rewrites")
                cures = _cures(Target(model, args, kwargs), subject.position, forward)
        if comparing:
            bar.stage("alternatives")
            builders = {name: partial(build, version) for name, version in versions.items()}
            changes = list(variants(subject, mode, axes, builders))
            rows = time_alternatives(subject, passes, changes, budget, bar.say)

    value, gradient = passes.value.estimate, passes.gradient.estimate
    dimension = sum(leaf.size for leaf in jax.tree.leaves(subject.position))
    return Benchmark(
        value=value,
        gradient=gradient,
        call=passes.call.estimate,
        spread={name: getattr(passes, name).spread for name in ("value", "gradient", "call")},
        trace_seconds=passes.trace_seconds,
        compile_seconds=passes.compile_seconds,
        peak_bytes=passes.peak_bytes,
        dimension=dimension,
        dtype=passes.dtype,
        mode=mode,
        is_finite=passes.is_finite,
        environment=environment(),
        sites=tuple(sites),
        alternatives=tuple(rows),
        findings=(
            *slow_backward(value, gradient, sites, dimension, forward, has_solver),
            *(cures or filter(None, [slow_operation(operations)])),
        ),
        operations=tuple(operations),
    )


def _cures(target: Target, position: Position, forward: bool) -> list[Finding]:
    # A target has all the rows, and so is not the model that was timed if that takes a subsample.
    return [] if target.subsampled else slow_code(Trial(target, position, forward))


def _check_options(versions: object, seconds: object, axes: list[str]) -> None:
    if not isinstance(versions, Mapping) or not all(map(callable, versions.values())):
        raise TypeError('versions must map names to models: write versions={"new": new_model}.')
    if not isinstance(seconds, Real) or not 0 < float(seconds) < float("inf"):
        raise ValueError(f"seconds must be a finite number above 0, not {seconds!r}.")
    for axis in axes:
        if axis not in AXES:
            raise ValueError(
                f"compare takes any of {AXES}, not {axis!r}. Other models go in versions."
            )
