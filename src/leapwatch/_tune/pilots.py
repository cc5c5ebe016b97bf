"""Runs candidates on the driver. A loop takes the centring and the matrix as its arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from leapwatch._backends.numpyro.centring import recentred
from leapwatch._driver.driver import Driver, Hooks
from leapwatch._driver.launch import Job, Setup, launch
from leapwatch._driver.loop import Loop, Plan, Sampler
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.recording import Recording, Schedule
from leapwatch._model.program import compile_quickly
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback, Progress, StopSampling
from leapwatch._tune.draws import Draws, Sites
from leapwatch._tune.mass import Blocks, Mass
from leapwatch._tune.original import Original
from leapwatch._tune.trial import Candidate, Trial
from leapwatch._types import Position, Program, PyTree, TracedGroups
from leapwatch._wrapper.wrapper import tracing

CHAINS = 4
# NumPyro ends any warmup with 50 iterations that adapt the step size alone. A trial joins the
# shortest such warmup there, and so gets the step size that a real run would.
WARMUP, _SCHEDULE = 50, 150
_MOST_IN_A_CHUNK = 50
_TIMINGS, _TIMED = 3, Plan(iterations=100, budget=500)
_CLEAR_OF_THE_CALL = 1.5
_HOPELESS = "hopeless"
_KEPT_SETTINGS = ("num_steps", "max_tree_depth", "forward_mode_differentiation")


class Halted(Exception):
    """A time limit or Ctrl-C has ended the tuning. Its argument says which."""


class Pilots:
    """There is one loop for each wiring of the centrings and each shape of the matrix.

    Attributes:
        spent: The gradients of all pilots so far.
    """

    def __init__(self, original: Original, watch: Callback) -> None:
        self._original, self._dtype, self._watch = original, original.dtype, watch
        self._jobs: dict[object, tuple[Job, Program]] = {}
        self._costs: dict[Loop, float | None] = {}
        self.spent = 0

    def run(
        self, candidate: Candidate, starts: Sites, key: jax.Array, length: int, most_steps: float
    ) -> Trial:
        """It is abandoned if a chain needs more than ``most_steps`` gradients an iteration."""
        candidate = replace(
            candidate, centrings=self.cast(candidate.centrings), mass=self.cast(candidate.mass)
        )
        job = self._job(candidate, self.cast(starts), key)
        recording = Recording(Schedule(CHAINS, WARMUP, length), {}, list(job.states))
        spent = np.zeros(CHAINS, int)

        def count(progress: Progress) -> None:
            spent[progress.chain] += progress.stats["n_gradients"].sum()
            if spent.max() > most_steps * (WARMUP + length):
                raise StopSampling(_HOPELESS)

        hooks = Hooks(
            callbacks=(self._watch, count),
            waiting=lambda *_: None,
            save=lambda: None,
            began=clock.now(),
            passive=False,
            limit=lambda: WARMUP + length,
            findings=tuple,
        )
        try:
            Driver(job, recording, in_order=False, max_chunk=_MOST_IN_A_CHUNK).run(hooks)
        except RuntimeError:  # A solver in the model gave up where this candidate led it.
            return Trial(candidate)
        finally:
            self.spent += int(spent.sum())
        if recording.stop_reason not in (None, _HOPELESS):
            raise Halted(recording.stop_reason)
        if spent.max() > most_steps * (WARMUP + length):
            return Trial(candidate)
        if job.loops[0] not in self._costs:
            self._costs[job.loops[0]], timed = time_gradient(replace(job, states=recording.states))
            self.spent += timed
        rows = recording.results()
        x, g = (
            {site: a.reshape(-1, *a.shape[2:]) for site, a in rows[group].items()}
            for group in ("positions", "gradients")
        )
        return Trial(
            candidate,
            Draws(x, g).in_model_space(candidate.centrings),
            CHAINS,
            int(rows["stats"]["n_gradients"].sum()),
            int(rows["stats"]["diverging"].sum()),
            self._costs[job.loops[0]],
            float(np.median([state.adapt_state.step_size for state in recording.states])),
        )

    def cast(self, tree: PyTree) -> Any:
        return jax.tree.map(lambda x: np.asarray(x, self._dtype), tree)

    def _job(self, candidate: Candidate, starts: Sites, key: jax.Array) -> Job:
        data = candidate.centrings, np.asarray(candidate.target_accept_prob, self._dtype)
        shape = tuple(c.wiring for c in candidate.centrings), candidate.blocks
        job, start = self._jobs.get(shape) or (None, None)
        start = start or compile_quickly(partial(self._start, candidate.blocks))
        length, mass = candidate.trajectory_length, candidate.mass
        with tracing():
            states = [
                start({s: z[i] for s, z in starts.items()}, data, mass, length, key, i)
                for i in range(CHAINS)
            ]
            if job is None:
                step = partial(self._step, candidate.blocks)
                sampler = Sampler(step, _record, lambda s: s.num_steps, "gradient", lambda _: {})
                setup = Setup([lambda s=s: s for s in states], lambda _: sampler, data)
                job = launch(setup, LoopCache(), lambda _: None, clock.now())
        self._jobs[shape] = job, start
        return replace(job, states=states, data=[loop.admit_data(data) for loop in job.loops])

    def _kernel(self, blocks: Blocks, data: PyTree) -> tuple[Callable[..., HMCState], Program]:
        """NumPyro's two functions, made while tracing so that ``data`` can be arguments."""
        original, (centrings, target) = self._original, data
        potential = recentred(centrings, original.potential)
        init, sample = hmc(potential, algo="NUTS" if original.is_nuts else "HMC")
        settings = {name: original.settings[name] for name in _KEPT_SETTINGS}
        settings |= {"dense_mass": list(blocks), "target_accept_prob": target}
        return partial(init, num_warmup=_SCHEDULE, adapt_mass_matrix=False, **settings), sample

    def _start(
        self,
        blocks: Blocks,
        z: Position,
        data: PyTree,
        mass: Mass,
        length: float | None,
        key: jax.Array,
        chain: int,
    ) -> HMCState:
        state = self._kernel(blocks, data)[0](
            z,
            step_size=0.25,
            inverse_mass_matrix=dict(mass),
            trajectory_length=length,
            rng_key=jax.random.fold_in(key, chain),
        )
        return state._replace(i=state.i + _SCHEDULE - WARMUP)

    def _step(self, blocks: Blocks, state: HMCState, data: PyTree) -> HMCState:
        init, sample = self._kernel(blocks, data)
        # Only `init` can give `sample` its settings. The compiler drops what it computes.
        init(ParamInfo(state.z, state.potential_energy, state.z_grad))
        return sample(state)


def time_gradient(job: Job) -> tuple[float | None, int]:
    """Seconds per gradient, and the gradients spent on timing it.

    A pilot's own chunks are too short and too crowded to tell.
    """
    loop, data, state = job.loops[0], job.data[0], job.states[0]

    def quickest(plan: Plan) -> tuple[float, int]:
        seconds = []
        for _ in range(_TIMINGS):
            chunk = loop.advance(state, data, loop.take_buffers(), plan)
            loop.return_buffers(chunk.buffers)
            seconds.append(chunk.seconds)
        return min(seconds), chunk.spent

    (call, _), (seconds, gradients) = quickest(Plan(0)), quickest(_TIMED)
    loop.free_buffers()
    cost = (seconds - call) / gradients if seconds > _CLEAR_OF_THE_CALL * call else None
    return cost, _TIMINGS * gradients


def _record(before: HMCState, after: HMCState, data: PyTree) -> TracedGroups:
    return {
        "draws": {},
        "positions": after.z,
        "gradients": jax.tree.map(jnp.negative, after.z_grad),
        "stats": {"diverging": after.diverging},
    }
