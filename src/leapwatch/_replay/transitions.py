"""Finds a transition in a run, and the states on either side of it."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.infer
from numpyro.infer.hmc import HMCState

from leapwatch._backends.numpyro.traits import traits_of
from leapwatch._compat.jax import enable_x64
from leapwatch._driver.results import state_of
from leapwatch._driver.state import RunState
from leapwatch._replay.trajectory import Integrator, Trajectory
from leapwatch._sampling.mcmc import MCMC, derived_from, request_of, state_before
from leapwatch._wrapper.wrapper import tracing

# Another machine rounds differently, which moves a log-density by less than this.
_LP_TOLERANCE = 0.01


class Transition(NamedTuple):
    """One iteration of one chain. ``draw`` is ``None`` if thinning dropped it."""

    chain: int
    iteration: int
    draw: int | None
    diverging: bool
    path: Trajectory


def find_transition(mcmc: MCMC, chain: int, draw: int | None, divergence: int | None) -> Transition:
    run = _replayable(mcmc)
    if (draw is None) == (divergence is None):
        raise ValueError(
            "Say which transition to replay, with either draw= or divergence=: "
            "for example replay(mcmc, draw=10) or replay(mcmc, divergence=0)."
        )
    schedule = run.schedule
    chain = _index("chain", chain, schedule.chains, "the run has {} chain{}")
    stats = run.rows["sampling"].rows(chain, groups=["stats"])["stats"]
    # The run may have been made inside jax.enable_x64, and this call outside it.
    with tracing(), enable_x64(stats["step_size"].dtype == np.float64):
        if divergence is None:
            holds = f"chain {chain} has {{}} draw{{}} after warmup"
            draw = _index("draw", draw, len(stats["lp"]), holds)
            iteration = schedule.iteration_of(draw)
            before, after = _around_draw(mcmc, run, chain, draw)
        else:
            iteration, draw, before, after = _find_divergence(mcmc, run, chain, divergence)
        kept, request = derived_from(mcmc), request_of(mcmc)
        if "integrator" not in kept:
            kept["integrator"] = Integrator(request.kernel, request.arguments)
        path = kept["integrator"].retrace(before, after)
    return Transition(chain, iteration, draw, bool(after.diverging), path)


def _replayable(mcmc: object) -> RunState:
    if not isinstance(mcmc, MCMC):
        given = "a plain numpyro.infer.MCMC"
        if not isinstance(mcmc, numpyro.infer.MCMC):
            given = f"a {type(mcmc).__name__}"
        raise ValueError(
            f"Only a leapwatch.MCMC keeps the model and the sampler states that a replay needs, "
            f"and this is {given}. Sample with leapwatch.MCMC, and pass that object itself."
        )
    traits = traits_of(mcmc.sampler)
    if traits.is_gibbs or not traits.is_hmc:
        raise ValueError(f"Only NUTS and HMC can be replayed, and this run used {traits.name}.")
    if (run := state_of(mcmc)) is None:
        raise ValueError(
            "This MCMC has no run to replay. Call mcmc.run(key, ...) first, outside jit, vmap and "
            "pmap, and with a chain_method that is not a callable."
        )
    if lost := [loss["file"] for loss in run.lost if loss["group"] == "stats"]:
        raise ValueError(
            f"A replay needs the run's statistics, and its checkpoint has lost {lost[0]}. Sample "
            "again, with another checkpoint."
        )
    return run


def _index(name: str, index: Any, count: int, holds: str) -> int:
    if isinstance(index, bool) or np.ndim(index) or np.asarray(index).dtype.kind not in "iu":
        raise ValueError(f"{name} must be one integer, not {index!r}.")
    if not -count <= int(index) < count:
        fix = f" Choose from 0 to {count - 1}." if count else ""
        plural = "" if count == 1 else "s"
        raise ValueError(f"{name}={int(index)}, but {holds.format(count or 'no', plural)}.{fix}")
    return int(index) % count


def _find_divergence(
    mcmc: MCMC, run: RunState, chain: int, index: int
) -> tuple[int, int | None, HMCState, HMCState]:
    """A divergence's iteration, its draw unless it was thinned out, and the states around it."""
    schedule, tally = run.schedule, run.tallies[chain]
    stats = run.rows["sampling"].rows(chain, groups=["stats"])["stats"]
    # A stopped run may have gone on past its last draw.
    counts = np.append(stats["n_divergences"], int(tally.unkept.get("n_divergences", 0)))
    totals = np.cumsum(counts)
    holds = f"chain {chain} has {{}} divergence{{}} after warmup"
    index = _index("divergence", index, int(totals[-1]), holds)

    draw = int(np.searchsorted(totals, index, side="right"))
    last, stored = schedule.iteration_of(draw), draw < len(stats["lp"])
    if stored and stats["diverging"][draw] and index == totals[draw] - 1:
        return last, draw, *_around_draw(mcmc, run, chain, draw)

    # The trace only says between which two draws it lies, so we run that stretch again.
    first = schedule.iteration_of(draw - 1) + 1 if draw else schedule.warmup
    seen, after = totals[draw] - counts[draw], state_before(mcmc, chain, first)
    for iteration in range(first, min(last, tally.iteration)):
        before, after = after, state_before(mcmc, chain, iteration + 1)
        seen += bool(after.diverging)
        if seen > index:
            if stored:
                # Only a stored draw can show that we are still on the run's track.
                _around_draw(mcmc, run, chain, draw)
            return iteration, None, before, after
    raise _off_track(chain, last)


def _around_draw(mcmc: MCMC, run: RunState, chain: int, draw: int) -> tuple[HMCState, HMCState]:
    """The states before and after the transition that made a draw, checked against the record."""
    iteration = run.schedule.iteration_of(draw)
    before, after = (state_before(mcmc, chain, i) for i in (iteration, iteration + 1))
    stats = run.rows["sampling"].rows(chain, groups=["stats"])["stats"]
    recorded = np.array([stats["lp"][draw], stats["energy"][draw]])
    again = np.array([-np.asarray(after.potential_energy), after.energy])
    rounding = 4 * np.finfo(recorded.dtype).eps
    close = np.allclose(again, recorded, rtol=rounding, atol=_LP_TOLERANCE, equal_nan=True)
    if not close or int(after.num_steps) != stats["n_steps"][draw]:
        raise _off_track(chain, iteration)
    return before, after


def _off_track(chain: int, iteration: int) -> ValueError:
    return ValueError(
        f"Running chain {chain} again up to iteration {iteration} does not give what the run "
        "recorded. Either the model or its data have changed, or this rerun rounds differently, "
        "as another machine or JAX version does, and a GPU may from one run to the next. Sample "
        "again here; on a GPU, with XLA_FLAGS=--xla_gpu_deterministic_ops=true."
    )
