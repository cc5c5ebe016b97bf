"""`replay`: finds a transition in a run, and labels its leapfrog steps."""

import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpyro.infer
from numpyro.infer import HMC

from leapwatch._export import to_arviz
from leapwatch._mcmc import MCMC
from leapwatch._measure.recording import Recording
from leapwatch._measure.trajectory import Integrator, Trajectory
from leapwatch._measure.wrapper import untimed

if TYPE_CHECKING:
    import xarray as xr

# Another machine rounds differently, which moves a log-density by less than this.
_LP_TOLERANCE = 0.01


def replay(
    mcmc: MCMC, *, chain: int = 0, draw: int | None = None, divergence: int | None = None
) -> "xr.DataTree":
    """Compute the leapfrog steps of one NUTS or HMC transition again.

    Give either ``draw`` or ``divergence``. Negative indices count from the end.

    Args:
        mcmc: A `MCMC` that has run.
        chain: The chain's index.
        draw: The index of a stored draw. The transition is the one that made it.
        divergence: An index among the chain's divergences after warmup, thinned-out ones included.

    Returns:
        A ``DataTree`` of ``position`` and ``gradients``, by site in unconstrained space, and
        ``stats``, with ``lp``, ``energy`` and ``energy_error``. All lie along ``step``, which is 0
        at the start and negative where NUTS went back in time. Its attributes are ``chain``,
        ``iteration``, ``draw`` (unless thinned out), ``step_size``, ``n_steps``, ``chosen_step``,
        ``diverging``, ``divergence`` (``"none"``, ``"energy-error"``, ``"non-finite-lp"``,
        ``"non-finite-gradient"`` or ``"unknown"``), ``divergent_step`` (if there is one) and
        ``matches_run``.

    Raises:
        ValueError: If the run cannot be replayed, or has no such transition.

    Warns:
        RuntimeWarning: If the path is not the one that the run took. ``matches_run`` is then 0.
    """
    recording = _replayable(mcmc)
    if (draw is None) == (divergence is None):
        raise ValueError(
            "Say which transition to replay, with either draw= or divergence=: "
            "for example replay(mcmc, draw=10) or replay(mcmc, divergence=0)."
        )
    schedule = recording.schedule
    chain = _index("chain", chain, schedule.chains, "the run has {} chain{}")
    stats = recording.tables["sampling"].rows(chain)["stats"]
    # The run may have been made inside jax.enable_x64, and this call outside it.
    with untimed(), jax.enable_x64(stats["step_size"].dtype == np.float64):
        if divergence is None:
            holds = f"chain {chain} has {{}} draw{{}} after warmup"
            draw = _index("draw", draw, len(stats["lp"]), holds)
            iteration = schedule.iteration_of(draw)
            before, after = _around_draw(mcmc, recording, chain, draw)
        else:
            iteration, draw, before, after = _find_divergence(mcmc, recording, chain, divergence)
        replayer = _Replayer.of(mcmc)
        path = replayer.integrator.retrace(before, after)

    if path.mismatch:
        warnings.warn(
            f"The replay of iteration {iteration} of chain {chain} is not the path that the run "
            f"took: {path.mismatch}. Rounding errors grow along an unstable trajectory, and "
            "numpyro.enable_x64() before sampling makes them smaller. Otherwise the model or its "
            "data have changed since the run.",
            RuntimeWarning,
            stacklevel=2,
        )
    attrs = {
        "chain": chain,
        "iteration": iteration,
        "draw": draw,
        "step_size": path.step_size,
        "n_steps": len(path.steps) - 1,
        "chosen_step": path.chosen,
        # netCDF has no boolean attributes.
        "diverging": int(after.diverging),
        "divergence": path.divergence,
        "divergent_step": path.divergent_step,
        "matches_run": int(path.mismatch is None),
    }
    return replayer.label(path, {name: x for name, x in attrs.items() if x is not None})


def _replayable(mcmc: Any) -> Recording:
    if not isinstance(mcmc, MCMC):
        given = "a plain numpyro.infer.MCMC"
        if not isinstance(mcmc, numpyro.infer.MCMC):
            given = f"a {type(mcmc).__name__}"
        raise ValueError(
            f"Only a leapwatch.MCMC keeps the model and the sampler states that a replay needs, "
            f"and this is {given}. Sample with leapwatch.MCMC, and pass that object itself."
        )
    if not isinstance(mcmc.sampler, HMC):
        raise ValueError(
            f"Only NUTS and HMC can be replayed, and this run used {type(mcmc.sampler).__name__}."
        )
    if mcmc._recording is None:
        raise ValueError(
            "This MCMC has no run to replay. Call mcmc.run(key, ...) first, outside jit, vmap and "
            "pmap, and with a chain_method that is not a callable."
        )
    return mcmc._recording


def _index(name: str, index: Any, count: int, holds: str) -> int:
    if isinstance(index, bool) or np.ndim(index) or np.asarray(index).dtype.kind not in "iu":
        raise ValueError(f"{name} must be one integer, not {index!r}.")
    if not -count <= int(index) < count:
        fix = f" Choose from 0 to {count - 1}." if count else ""
        raise ValueError(
            f"{name}={int(index)}, but {holds.format(count or 'no', 's' * (count != 1))}.{fix}"
        )
    return int(index) % count


def _find_divergence(
    mcmc: MCMC, recording: Recording, chain: int, index: int
) -> tuple[int, int | None, Any, Any]:
    """A divergence's iteration, its draw unless it was thinned out, and the states around it."""
    schedule, tally = recording.schedule, recording.tallies[chain]
    stats = recording.tables["sampling"].rows(chain)["stats"]
    # A stopped run may have gone on past its last draw.
    counts = np.append(stats["n_divergences"], int(tally.unkept.get("n_divergences", 0)))
    totals = np.cumsum(counts)
    holds = f"chain {chain} has {{}} divergence{{}} after warmup"
    index = _index("divergence", index, int(totals[-1]), holds)

    draw = int(np.searchsorted(totals, index, side="right"))
    last, stored = schedule.iteration_of(draw), draw < len(stats["lp"])
    if stored and stats["diverging"][draw] and index == totals[draw] - 1:
        return last, draw, *_around_draw(mcmc, recording, chain, draw)

    # The trace only says between which two draws it lies, so we run that stretch again.
    first = schedule.iteration_of(draw - 1) + 1 if draw else schedule.warmup
    seen, after = totals[draw] - counts[draw], mcmc._state_before(chain, first)
    for iteration in range(first, min(last, tally.iteration)):
        before, after = after, mcmc._state_before(chain, iteration + 1)
        seen += bool(after.diverging)
        if seen > index:
            if stored:
                # Only a stored draw can show that we are still on the run's track.
                _around_draw(mcmc, recording, chain, draw)
            return iteration, None, before, after
    raise _off_track(chain, last)


def _around_draw(mcmc: MCMC, recording: Recording, chain: int, draw: int) -> tuple[Any, Any]:
    """The states before and after the transition that made a draw, checked against the record."""
    iteration = recording.schedule.iteration_of(draw)
    before, after = (mcmc._state_before(chain, i) for i in (iteration, iteration + 1))
    stats = recording.tables["sampling"].rows(chain)["stats"]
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
        "recorded. Either the model or its data have changed, or this machine or JAX version "
        "rounds differently. Replay where the run was made, or sample again."
    )


class _Replayer:
    """What all replays of one run share: the compiled step, and the names of the dimensions."""

    def __init__(self, mcmc: MCMC) -> None:
        from leapwatch._trace.arviz_versions import groups_of

        self._request = request = mcmc._request
        self.integrator = Integrator(request.kernel, request.arguments)
        self._posterior = groups_of(to_arviz(mcmc, gradients=False))["posterior"]

    @classmethod
    def of(cls, mcmc: MCMC) -> "_Replayer":
        # Kept on the MCMC, so that both are freed together.
        kept = mcmc._replayer
        if kept is None or kept._request is not mcmc._request:
            kept = mcmc._replayer = cls(mcmc)
        return kept

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code cannot be pickled, and the next replay makes it again.
        return type(None), ()

    def label(self, path: Trajectory, attrs: dict[str, Any]) -> "xr.DataTree":
        import xarray as xr

        stats = {name: ("step", getattr(path, name)) for name in ("lp", "energy", "energy_error")}
        groups = {
            "/": xr.Dataset(attrs=attrs),
            "position": self._by_site(path.positions, path.steps),
            "gradients": self._by_site(path.gradients, path.steps),
            "stats": xr.Dataset(stats, {"step": path.steps}),
        }
        return xr.DataTree.from_dict(groups)

    def _by_site(self, arrays: dict[str, np.ndarray], steps: np.ndarray) -> "xr.Dataset":
        """Labelled as in the trace, except that a site or plate called step becomes step_."""
        import xarray as xr

        from leapwatch._trace.attributes import variable_name

        def free(name: Any) -> str:
            return "step_" if name == "step" else str(name)

        variables, coords = {}, {"step": steps}
        for site, array in arrays.items():
            name, shape = variable_name(site), array.shape[1:]
            like = self._posterior.data_vars.get(name)
            if like is not None and like.shape[2:] == shape:
                axes = {free(dim): like[dim].values for dim in like.dims[2:]}
            else:
                axes = {f"{name}_unconstrained_dim_{i}": np.arange(n) for i, n in enumerate(shape)}
            variables[free(name)] = (("step", *axes), array)
            coords.update(axes)
        return xr.Dataset(variables, coords)
