"""`MCMC`: NumPyro's class, on our driver."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpyro.infer
from numpyro.infer.mcmc import MCMCKernel

from leapwatch._arguments import local_path, require_counts
from leapwatch._backends.numpyro.kernels import Arguments, Fields, describe
from leapwatch._backends.numpyro.start import Request, setup
from leapwatch._checkpoint import identity
from leapwatch._compat import numpyro as private
from leapwatch._compat.jax import under_transform
from leapwatch._driver.history import History
from leapwatch._driver.launch import Job, launch
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.observations import read_selection
from leapwatch._driver.recording import Recording, Schedule
from leapwatch._driver.results import Results
from leapwatch._model.trees import stack, unstack
from leapwatch._pickles import stored
from leapwatch._report.text import encodable, printable
from leapwatch._sampling.failed_start import explained
from leapwatch._sampling.run import RunOptions, read_callbacks, run_chains
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback
from leapwatch._types import Args, ChainState, Kwargs, Options, PyTree
from leapwatch._wrapper.wrapper import tracing

# NumPyro splits each chain in two for R-hat, and needs two draws in each half.
_MIN_DRAWS_FOR_SUMMARY = 4


@stored
class MCMC(Results, numpyro.infer.MCMC):
    """``numpyro.infer.MCMC`` with live timing, stored gradients, callbacks and checkpoints.

    For the same key it gives the same draws. Ctrl-C ends a run and keeps what was finished.

    Args:
        sampler: Any NumPyro kernel. The arguments up to ``jit_model_args`` are NumPyro's.
        chain_method: ``"parallel"`` gives each chain a device if there are enough, and otherwise
            shares the cores among threads.
        progress_rate: The most iterations in a chunk. By default a chunk takes about 0.1 s.
        callbacks: Functions to call with a `Progress` after each chunk, one at a time, in the
            thread that called ``run``. One may raise `StopSampling`.
        gradients: Whether to store each draw's gradient and unconstrained position, or the names
            of the sites to store them for.
        save_warmup: Whether to store warmup's draws and gradients. Its statistics always are.
        checkpoint: A folder to save the run in as it goes. The same run started again goes on
            from there.
    """

    progress_bar: bool

    def __init__(
        self,
        sampler: MCMCKernel,
        *,
        num_warmup: int,
        num_samples: int,
        num_chains: int = 1,
        thinning: int = 1,
        postprocess_fn: Callable[[Any], Any] | None = None,
        chain_method: str | Callable[..., Any] = "parallel",
        progress_bar: bool = True,
        progress_rate: int | None = None,
        jit_model_args: bool = False,
        callbacks: Callback | Iterable[Callback] | None = (),
        gradients: bool | Sequence[str] = True,
        save_warmup: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        require_counts(0, num_warmup=num_warmup, num_samples=num_samples)
        require_counts(1, num_chains=num_chains, thinning=thinning)
        if progress_rate is not None:
            require_counts(1, progress_rate=progress_rate)
        super().__init__(
            sampler,
            num_warmup=int(num_warmup),
            num_samples=int(num_samples),
            num_chains=int(num_chains),
            thinning=int(thinning),
            postprocess_fn=postprocess_fn,
            # NumPyro would warn of too few devices, and we need none.
            chain_method="sequential" if chain_method == "parallel" else chain_method,
            progress_bar=progress_bar,
            jit_model_args=jit_model_args,
        )
        self.progress_rate = progress_rate and int(progress_rate)
        self._numpyro_would_show_bar = self.progress_bar
        self.chain_method, self.progress_bar = chain_method, progress_bar
        self._callbacks = read_callbacks(callbacks)
        self._gradients = read_selection(gradients)
        self._save_warmup = bool(save_warmup)
        self._checkpoint = None if checkpoint is None else local_path(checkpoint).absolute()
        self._kernel_identity = identity.kernel_identity(sampler) if self._checkpoint else {}
        self._identified = sampler
        self._loops = LoopCache()
        self._recording: Recording | None = None
        self._warmed_up: tuple[Any, Recording] | None = None
        self._job: Job | None = None
        self._derived: dict[str, Any] = {}
        self._shortened: dict[str, tuple[int, int]] = {}

    def run(
        self,
        rng_key: jax.Array,
        *args: object,
        extra_fields: Sequence[str] = (),
        init_params: PyTree = None,
        **kwargs: object,
    ) -> None:
        """Run the sampler, as NumPyro's ``run`` does."""
        self._restore_sizes()
        if self._needs_numpyro():
            with self._as_numpyro():
                given = {"extra_fields": extra_fields, "init_params": init_params, **kwargs}
                return super().run(rng_key, *args, **given)
        warmup = self.num_warmup if self.post_warmup_state is None else 0
        schedule = Schedule(
            self.num_chains, warmup, self.num_samples, self.thinning, self._save_warmup
        )
        return self._drive(schedule, rng_key, args, kwargs, extra_fields, init_params)

    def warmup(
        self,
        rng_key: jax.Array,
        *args: object,
        extra_fields: Sequence[str] = (),
        collect_warmup: bool = False,
        init_params: PyTree = None,
        **kwargs: object,
    ) -> None:
        """Run warmup alone, as NumPyro does. If cut short, it sets no ``post_warmup_state``."""
        self._restore_sizes()
        if self._needs_numpyro():
            with self._as_numpyro():
                given = {"extra_fields": extra_fields, "init_params": init_params, **kwargs}
                return super().warmup(rng_key, *args, collect_warmup=collect_warmup, **given)
        self.post_warmup_state = self._warmed_up = None
        saved = self._save_warmup or collect_warmup
        schedule = Schedule(self.num_chains, self.num_warmup, 0, self.thinning, saved)
        self._drive(schedule, rng_key, args, kwargs, extra_fields, init_params)
        if self._recording and self._recording.finished:
            self.post_warmup_state = self.last_state
            self._warmed_up = (self.last_state, self._recording)
        return None

    def get_samples(self, group_by_chain: bool = False, *, chain: int | None = None) -> Any:
        """The draws, as NumPyro gives them. With ``chain``, all the draws of that one chain.

        After a stop, chains of unequal length are cut to the shortest; ``chain`` gives the rest.
        """
        if chain is None:
            return super().get_samples(group_by_chain)
        if self._recording is None:
            return jax.tree.map(lambda x: x[chain], super().get_samples(group_by_chain=True))
        fields = self._request.fields
        return jax.device_put(fields.rebuild(self._recording.results(chain))[fields.sample])

    @property
    def last_state(self) -> ChainState:
        """The state at the end of the latest run, or ``None`` if its checkpoint had lost that."""
        return None if self._recording and self._recording.states_lost else super().last_state

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print NumPyro's summary of the draws that were finished."""
        if self._recording:
            if self.stop_reason:
                note = self._recording.unequal_note() or ""
                print(encodable(f"Stopped early: {printable(self.stop_reason)}. {note}"))
            leaves = jax.tree.leaves(self.get_samples(group_by_chain=True))
            if leaves and (draws := leaves[0].shape[1]) < _MIN_DRAWS_FOR_SUMMARY:
                print(f"Each chain has {draws} draws, which is too few to summarise.")
                return
        super().print_summary(prob, exclude_deterministic)

    def __getstate__(self) -> dict[str, Any]:
        state: Options = {**super().__getstate__(), "_job": None, "_derived": {}}
        # NumPyro's copies of the draws are views of the recording, and are made again on loading.
        return private.without_draws(state) if self._recording else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_identified": state["sampler"], **state, "_derived": {}})
        if self._recording:
            self._publish(self._recording, super().last_state)

    def _drive(
        self,
        schedule: Schedule,
        key: jax.Array,
        args: Args,
        kwargs: Kwargs,
        extra_fields: Sequence[str],
        init_params: PyTree,
    ) -> None:
        began = clock.now()
        if not isinstance(extra_fields, tuple | list):
            raise TypeError(f"extra_fields must be a tuple or list of names, not {extra_fields!r}.")
        request = Request(
            kernel=self.sampler,
            key=key,
            arguments=Arguments(args, kwargs, traced=private.jits_model_args(self)),
            fields=Fields.read(self.sampler, extra_fields, self._gradients, self.postprocess_fn),
            init_params=init_params,
            resume=self.post_warmup_state,
            num_warmup=int(self.num_warmup),
            chains=int(self.num_chains),
            method=str(self.chain_method),
        )
        recording = Recording(schedule, describe(self.sampler))
        if self._warmed_up and self._warmed_up[0] is request.resume:
            recording.earlier = self._warmed_up[1]
        options = RunOptions(
            callbacks=self._callbacks,
            progress_bar=self.progress_bar,
            max_chunk=self.progress_rate,
            in_order=self.chain_method == "sequential",
        )
        steps = explained(setup(request), request)
        if self._checkpoint:
            options = dataclasses.replace(options, checkpoint=self._open(request, schedule))

        def deliver(job: Job, histories: list[History]) -> None:
            self._recording, self._request = recording, request
            self._job, self._histories, self._derived = job, histories, {}
            states = recording.states
            self._publish(recording, states[0] if len(states) == 1 else stack(states))

        run_chains(steps, recording, self._loops, options, began, deliver)

    def _open(self, request: Request, schedule: Schedule) -> Any:
        from leapwatch._checkpoint.checkpoint import Checkpoint

        assert self._checkpoint is not None
        if self.sampler is not self._identified:
            self._identified = self.sampler
            self._kernel_identity = identity.kernel_identity(self.sampler)
        settings = {
            **self._kernel_identity,
            "num_chains": schedule.chains,
            "num_warmup": self.num_warmup,
            "num_samples": schedule.samples,
            "thinning": schedule.thinning,
            "save_warmup": schedule.save_warmup,
        }
        with tracing():
            return Checkpoint(self._checkpoint, request, *identity.identify(request, settings))

    def _publish(self, recording: Recording, last_state: ChainState) -> None:
        rows, request = recording.results(), self._request
        private.publish(
            self,
            request.arguments.args,
            request.arguments.kwargs,
            request.fields.rebuild(rows),
            last_state,
        )
        if not recording.finished and not self._shortened:
            # ArviZ works out the draws' shape from these two, so they must describe what is left.
            chains, draws = next(iter(rows["stats"].values())).shape[:2]
            sizes = {"num_chains": chains, "num_samples": draws * self.thinning}
            self._shortened = {name: (getattr(self, name), size) for name, size in sizes.items()}
            self.__dict__.update(sizes)

    def _restore_sizes(self) -> None:
        for name, (planned, shortened) in self._shortened.items():
            if getattr(self, name) == shortened:
                setattr(self, name, planned)
        self._shortened = {}

    def _needs_numpyro(self) -> bool:
        """Whether the whole run has to be one JAX computation, which only NumPyro's loop can be."""
        return under_transform() or (callable(self.chain_method) and self.num_chains > 1)

    @contextlib.contextmanager
    def _as_numpyro(self) -> Iterator[None]:
        if self._checkpoint or self._callbacks:
            raise ValueError(
                "Callbacks and checkpoints need the host between chunks, so they cannot work "
                "inside jit, vmap or pmap, or with a callable chain_method. Call run outside the "
                'transform, with chain_method="parallel", "vectorized" or "sequential".'
            )
        ours = self.chain_method, self.progress_bar
        self.progress_bar = self.progress_bar and self._numpyro_would_show_bar
        if self.chain_method == "parallel" and jax.local_device_count() < self.num_chains:
            self.chain_method = "sequential"
        self._recording = self._job = None
        try:
            yield
        finally:
            self.chain_method, self.progress_bar = ours


def state_before(mcmc: MCMC, chain: int, iteration: int) -> Any:
    """The state of one chain just before an iteration of the latest run, counted from zero."""
    if mcmc._job is None:
        with tracing():
            mcmc._job = launch(setup(mcmc._request), mcmc._loops, lambda _: None, clock.now())
    job, batch_size = mcmc._job, mcmc._job.sampler.batch_size
    index = chain if batch_size is None else 0
    state = mcmc._histories[index].state_after(iteration, job.loops[index], job.data[index])
    return state if batch_size is None else unstack(state, batch_size)[chain]


def job_of(mcmc: MCMC) -> Job | None:
    return mcmc._job


def request_of(mcmc: MCMC) -> Request:
    return mcmc._request


def derived_from(mcmc: MCMC) -> dict[str, Any]:
    """A cache that lasts as long as the latest run's results, and is not pickled."""
    return mcmc._derived
