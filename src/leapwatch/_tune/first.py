"""The first pilot: the kernel as it was given, or a run that the user has made."""

from dataclasses import replace

import jax
import numpy as np

from leapwatch._driver.results import recording_of
from leapwatch._driver.window import FEWEST_ROWS
from leapwatch._geometry.columns import build_run
from leapwatch._geometry.run import Run
from leapwatch._sampling.mcmc import MCMC, job_of
from leapwatch._timing.progress import Callback
from leapwatch._tune.draws import Draws
from leapwatch._tune.original import Original
from leapwatch._tune.pilots import CHAINS, Halted, time_gradient
from leapwatch._tune.trial import Trial
from leapwatch._types import Options, PyTree

# The shortest warmup in which NumPyro goes through all its stages.
_WARMUP, _DRAWS = 150, 100
# A chain is astray if its region holds this many nats less probability, plus so many a dimension.
_ASTRAY, _ASTRAY_PER_COLUMN = 20.0, 0.5


def run_as_given(
    original: Original, key: jax.Array, starts: PyTree, changes: Options, watch: Callback
) -> tuple[Run, float | None, int]:
    """The draws, their seconds per gradient, and all the gradients that were spent."""
    sizes: Options = {"num_warmup": _WARMUP, "num_samples": _DRAWS, "num_chains": CHAINS}
    mcmc = MCMC(
        original.copy(**changes),
        **sizes,
        progress_bar=False,
        callbacks=watch,
        postprocess_fn=lambda _: {},
    )
    given: Options = {**original.kwargs, "init_params": starts}
    mcmc.run(key, *original.args, **given)
    if mcmc.stop_reason:
        raise Halted(mcmc.stop_reason)
    recording = recording_of(mcmc)
    job = job_of(mcmc)
    assert recording
    assert job
    cost, spent = time_gradient(replace(job, states=recording.states))
    tables = (table.block(range(CHAINS)) for table in recording.tables.values())
    spent += sum(int(rows["stats"]["n_gradients"].sum()) for rows in tables)
    run = build_run(recording.results(), {}, {}, recording.sampler, range(CHAINS), mcmc.timing)
    return run, cost, spent


def read_given(source: object, original: Original) -> Run | None:
    """The user's run, unless it has too few draws with gradients to stand in for a pilot."""
    from leapwatch._diagnose.columns import read_recent, read_run
    from leapwatch._trace.reader import read_groups

    groups = read_groups(source)
    run = read_run(groups)
    if run.settings.get("gradient_space") == "tuned":
        raise ValueError("This run is of a tuned kernel. Pass a run of the kernel as you wrote it.")
    if run.length < FEWEST_ROWS and (recent := read_recent(groups)):
        run = recent[0]
    has_all = set(original.sites) <= set(run.gradient_sites)
    return run if has_all and run.length >= FEWEST_ROWS and run.gradient_count else None


def draws_of(run: Run, original: Original) -> Draws:
    def by_site(columns: np.ndarray) -> dict[str, np.ndarray]:
        spans, shapes = run.layout.spans, run.layout.shapes
        return {s: columns[..., spans[s]].reshape(run.total, *shapes[s]) for s in original.sites}

    return Draws(by_site(run.x), by_site(run.g))


def as_trial(run: Run, original: Original, cost: float | None) -> Trial:
    return Trial(
        None,
        draws_of(run, original),
        len(run.chains),
        int(run.gradient_count or 0),
        int(np.sum(0 if run.divergences is None else run.divergences)),
        cost,
    )


def astray(run: Run) -> np.ndarray:
    """Which chains are frozen, or sit where there is next to no probability beside the others."""
    width = run.g.shape[2]
    ratios = run.of_x.variances[:, :width] / run.of_g.variances
    # A normal's entropy, in the columns that any chain can tell of.
    told = (np.isfinite(ratios) & (ratios > 0)).any(0)
    weights = np.log(ratios[:, told]).sum(1) / 4
    if "lp" in run.stats:
        weights = weights + run.stats["lp"].mean(1, dtype=float)
    known = np.isfinite(weights)
    if not known.any() or "lp" not in run.stats:
        return ~known & known.any()
    return ~(known & (weights > weights[known].max() - _ASTRAY - _ASTRAY_PER_COLUMN * width))
