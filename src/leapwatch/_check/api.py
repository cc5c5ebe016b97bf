"""`check`: looks for faults in a model's code before any sampling."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
from numpyro.infer import init_to_uniform

from leapwatch._arguments import require_key, require_model
from leapwatch._backends.pymc.api import as_model
from leapwatch._compat.jax import refresh_narrowed_arrays
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.model.no_data import no_data, prior_remark
from leapwatch._findings.resolver import examine
from leapwatch._inspection import data
from leapwatch._inspection.inspection import Exploration
from leapwatch._inspection.points import Values, given_positions
from leapwatch._inspection.target import Target
from leapwatch._model.arguments import non_array_advice
from leapwatch._model.model import Model, is_rejection
from leapwatch._model.structure import Structure
from leapwatch._report.phrases import sentences
from leapwatch._report.report import Report
from leapwatch._types import InitStrategy, Kwargs, ModelFn
from leapwatch._wrapper.wrapper import tracing, unwrap

SUBSAMPLING = (
    "has a subsample_size, which NUTS cannot use: drop it. (HMCECS keeps it, but gives only an "
    "approximation, which can be far off.)"
)


def check(
    model: ModelFn,
    model_args: Sequence[object] = (),
    model_kwargs: Kwargs | None = None,
    *,
    init_strategy: InitStrategy = init_to_uniform,
    points: Values | Sequence[Values] | None = None,
    rng_key: jax.Array | None = None,
) -> Report:
    """Look for faults in a model's data, density and gradient, without sampling.

    A fault in the model's numbers becomes a finding. Any other error in the model, such as
    mismatched shapes, is raised as it is.

    Args:
        model: A NumPyro model.
        model_args: Its positional arguments, as for ``mcmc.run``.
        model_kwargs: Its keyword arguments.
        init_strategy: The one that you give to ``NUTS``.
        points: Further places to look, as constrained values by site name: a dict, a list of
            dicts, or stacked draws such as ``mcmc.get_samples()``.
        rng_key: Chooses the random points. By default they are the same at every call.

    Returns:
        A report whose findings lead with the root cause, and are empty for a sound model.
    """
    model = as_model(model)
    refresh_narrowed_arrays()
    require_model(model, model_args)
    if not callable(init_strategy):
        raise TypeError(
            f"init_strategy must be a function such as numpyro.infer.init_to_median, not "
            f"{init_strategy!r}."
        )
    if rng_key is not None:
        require_key(rng_key)
    arguments = unwrap(model), tuple(model_args), model_kwargs or {}
    rng = np.random.default_rng(0 if rng_key is None else np.asarray(jax.random.key_data(rng_key)))
    with tracing(), expecting_bad_numbers():
        try:
            target = Target(*arguments)
        except Exception as error:
            if isinstance(error, ValueError) and is_rejection(error):
                return Report((data.rejected_constant(error, *arguments),), "code")
            # NumPyro cannot sum out an outcome that is a count.
            if "enumerate" in str(error) and (
                lack := no_data(bare := Model(*arguments), Structure(bare))
            ):
                return Report((lack,))
            if advice := non_array_advice(*arguments):
                error.add_note(advice)
            raise
        positions = [] if points is None else given_positions(target, points, rng)
        exploration = Exploration(target, positions, init_strategy, rng)
        found = examine(Evidence(model=exploration))
        summary = _summary(exploration)
    bottleneck = found.shown[0].row.bottleneck if found.shown else None
    return Report(found.findings, bottleneck, (summary,))


def _summary(model: Exploration) -> str:
    target = model.target
    size = f"Dimension {target.size:,}, {target.dtype}, {target.operations:,} traced operations."
    plates = [f'Plate "{name}" {SUBSAMPLING} It was checked whole.' for name in target.subsampled]
    remark = None
    if model.is_too_large:
        remark = "That is too many to compile quickly, so its numbers were not checked."
    elif target.needs_forward_mode:
        remark = "NUTS needs forward_mode_differentiation=True for its while loop."
    return sentences(size, remark, *plates, prior_remark(target))


@contextmanager
def expecting_bad_numbers() -> Iterator[None]:
    """Silence the alarms that the findings replace."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Out-of-support values")
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
