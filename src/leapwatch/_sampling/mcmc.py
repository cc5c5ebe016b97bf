"""`MCMC`: NumPyro's class, on our driver."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpyro.infer
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import nested_attrgetter

from leapwatch._arguments import local_path, require_counts
from leapwatch._backends.numpyro.handover import untuned_state
from leapwatch._backends.numpyro.kernels import Arguments, Fields, describe
from leapwatch._backends.numpyro.start import Request, setup
from leapwatch._backends.numpyro.tuned import tuned_setup
from leapwatch._checkpoint import identity
from leapwatch._compat import numpyro as private
from leapwatch._compat.jax import refresh_narrowed_arrays, under_transform
from leapwatch._driver.history import History
from leapwatch._driver.launch import Job, Setup, launch
from leapwatch._driver.loop_cache import LoopCache
from leapwatch._driver.observations import read_selection
from leapwatch._driver.pickled import from_plain, to_plain
from leapwatch._driver.results import Results
from leapwatch._driver.state import RunState, Schedule
from leapwatch._model.translated import with_current_data
from leapwatch._model.trees import stack, unstack
from leapwatch._pickles import Released, stored
from leapwatch._report.text import encodable, printable
from leapwatch._sampling.collapse import Collapse
from leapwatch._sampling.failed_start import explain_subsampling, explained
from leapwatch._sampling.run import RunOptions, read_callbacks, run_chains
from leapwatch._timing import clock
from leapwatch._timing.progress import Callback
from leapwatch._types import Args, ChainState, Kwargs, Options, PyTree
from leapwatch._warmup.kernel import TunedHMC, tuned_copy, tuning_of
from leapwatch._warmup.stored import revived
from leapwatch._wrapper.wrapper import tracing

# NumPyro splits each chain in two for R-hat, and needs two draws in each half.
_MIN_DRAWS_FOR_SUMMARY = 4
_PUBLISHED = ("draws", "extra")


class Additions(NamedTuple):
    """What a `watch` adds to one run. ``attrs`` go into its trace."""

    callbacks: tuple[Callback, ...] = ()
    checkpoint: Path | None = None
    tune: bool = False
    bar_delay: float = 0.0
    attrs: Kwargs = MappingProxyType({})


class _Start(NamedTuple):
    """A run's kernel, and where it begins. With a state to ``resume`` it has no warmup."""

    kernel: MCMCKernel
    init_params: PyTree
    resume: ChainState = None


@stored
class MCMC(Results, numpyro.infer.MCMC):
    """``numpyro.infer.MCMC`` with live timing, stored gradients, callbacks and checkpoints.

    For the same key it gives the same draws. Ctrl-C raises, and leaves it those that are finished.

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
        checkpoint: A folder to save the run in as it goes. It is a zarr trace. The same run
            started again goes on from there, also with a larger ``num_samples``.
        tune: Whether warmup learns centring, scales and correlations, for NUTS or HMC. It then ends
            once they have settled, so ``num_warmup`` is the most that it takes. The posterior is
            the same, but the draws are no longer NumPyro's.
    """

    progress_bar: bool
    _tune, _added = False, Additions()
    # The states that tuned runs have handed out, each with the one that it stands for.
    _handed: tuple[tuple[ChainState, ChainState], ...] = ()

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
        tune: bool = False,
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
        self._save_warmup, self._tune = bool(save_warmup), bool(tune)
        if tune:
            tuned_copy(sampler)
        self._checkpoint = None if checkpoint is None else local_path(checkpoint).absolute()
        self._kernel_identity = identity.kernel_identity(sampler) if self._checkpoint else {}
        self._identified = sampler
        self._loops = LoopCache()
        self._run: RunState | None = None
        self._warmed_up: tuple[Any, RunState] | None = None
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
        start = self._start(init_params)
        warmup = self.num_warmup if start.resume is None else 0
        schedule = Schedule(
            self.num_chains, warmup, self.num_samples, self.thinning, self._save_warmup
        )
        drive = partial(self._drive, schedule, rng_key, args, kwargs, extra_fields)
        # A checkpoint holds one kernel's draws, and a separate warmup is over.
        is_whole = warmup and not (self._checkpoint or self._added.checkpoint)
        is_ours = start.kernel is not self.sampler and not isinstance(self.sampler, TunedHMC)
        collapse = Collapse() if is_whole and is_ours else None
        began = clock.now()
        drive(start, began, collapse)
        if collapse and self._run and collapse.has_ended(self._run):
            self._restore_sizes()
            drive(_Start(self.sampler, start.init_params), began)
        return None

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
        start = self._start(init_params)
        self._drive(schedule, rng_key, args, kwargs, extra_fields, start, clock.now())
        if self._run and self._run.finished:
            self.post_warmup_state = self.last_state
            self._warmed_up = (self.last_state, self._run)
        return None

    def get_samples(self, group_by_chain: bool = False, *, chain: int | None = None) -> Any:
        """The draws, as NumPyro gives them. With ``chain``, all the draws of that one chain.

        After a stop, chains of unequal length are cut to the shortest; ``chain`` gives the rest.
        """
        if chain is None:
            return super().get_samples(group_by_chain)
        if self._run is None:
            return jax.tree.map(lambda x: x[chain], super().get_samples(group_by_chain=True))
        fields = self._request.fields
        return jax.device_put(fields.rebuild(self._run.results(chain, _PUBLISHED))[fields.sample])

    @property
    def last_state(self) -> ChainState:
        """The state at the end of the latest run, or ``None`` if its checkpoint had lost that."""
        return None if self._run and self._run.states_lost else super().last_state

    def print_summary(self, prob: float = 0.9, exclude_deterministic: bool = True) -> None:
        """Print NumPyro's summary of the draws that were finished."""
        if self._run:
            if self.stop_reason:
                note = self._run.unequal_note() or ""
                print(encodable(f"Stopped early: {printable(self.stop_reason)}. {note}"))
            leaves = jax.tree.leaves(self.get_samples(group_by_chain=True))
            if leaves and (draws := leaves[0].shape[1]) < _MIN_DRAWS_FOR_SUMMARY:
                print(f"Each chain has {draws} draws, which is too few to summarise.")
                return
        super().print_summary(prob, exclude_deterministic)

    def __getattr__(self, name: str) -> Any:
        # The draws may be on disk, so NumPyro's copies of them are made at first use.
        if name not in private.DRAWS or not vars(self).get("_run"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        assert self._run
        private.set_draws(self, self._request.fields.rebuild(self._run.results(groups=_PUBLISHED)))
        return vars(self)[name]

    def __copy__(self) -> "MCMC":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> Options:
        state: Options = super().__getstate__()
        for name in ("_loops", "_job", "_derived"):
            del state[name]
        if self._warmed_up:
            state["_warmed_up"] = self._warmed_up[0], to_plain(self._warmed_up[1])
        if self._run is None:
            return state | {"_request": None, "_histories": []}
        state["_run"], state["_request"] = to_plain(self._run), _plain_request(self._request)
        state["_histories"] = [history.known for history in self._histories]
        kernel = self._request.kernel
        if private.is_plain_hmc(kernel):
            portable = private.without_derived(kernel)
            state = {name: portable if part is kernel else part for name, part in state.items()}
            state["_request"]["kernel"] = portable
        # NumPyro's copies of the draws are views of the record, and are made again on loading.
        return private.without_draws(state)

    def __setstate__(self, state: Options) -> None:
        self.__dict__.update(_from_format_1(state) if "_recording" in state else state)
        state = self.__dict__
        self._loops, self._job, self._derived = LoopCache(), None, {}
        if state["_warmed_up"]:
            self._warmed_up = state["_warmed_up"][0], from_plain(state["_warmed_up"][1])
        if state["_run"]:
            self._run, self._request = from_plain(state["_run"]), _request_from(state["_request"])
            self._run.states = revived(self._run.states)
            self._histories = list(map(History.of, revived(state["_histories"])))
            self._publish(self._run, super().last_state)

    def _drive(
        self,
        schedule: Schedule,
        key: jax.Array,
        args: Args,
        kwargs: Kwargs,
        extra_fields: Sequence[str],
        start: _Start,
        began: float,
        collapse: Collapse | None = None,
    ) -> None:
        if not isinstance(extra_fields, tuple | list):
            raise TypeError(f"extra_fields must be a tuple or list of names, not {extra_fields!r}.")
        kwargs = with_current_data(getattr(self.sampler, "model", None), kwargs)
        refresh_narrowed_arrays()
        request = Request(
            kernel=start.kernel,
            key=key,
            arguments=Arguments(args, kwargs, traced=private.jits_model_args(self)),
            fields=Fields.read(self.sampler, extra_fields, self._gradients, self.postprocess_fn),
            init_params=start.init_params,
            resume=start.resume,
            num_warmup=int(self.num_warmup),
            chains=int(self.num_chains),
            method=str(self.chain_method),
        )
        run = RunState(schedule, describe(request.kernel) | dict(self._added.attrs))
        if self._warmed_up and self._warmed_up[0] is self.post_warmup_state:
            run.earlier = self._warmed_up[1]
        options = RunOptions(
            callbacks=self._callbacks + self._added.callbacks,
            bar_delay=self._added.bar_delay,
            progress_bar=self.progress_bar,
            max_chunk=self.progress_rate,
            in_order=self.chain_method == "sequential",
            collapse=collapse,
        )
        steps = explained(_setup(request), request)
        if path := self._checkpoint or self._added.checkpoint:
            options = dataclasses.replace(options, checkpoint=self._open(path, request, schedule))

        def deliver(job: Job, histories: list[History]) -> None:
            self._run, self._request = run, request
            self._job, self._histories, self._derived = job, histories, {}
            states = run.states
            self._publish(run, self._hand_out(states[0] if len(states) == 1 else stack(states)))

        position = nested_attrgetter(request.fields.sample)
        try:
            run_chains(steps, run, self._loops, options, began, deliver, position)
        except ValueError as error:
            explain_subsampling(error)
            raise

    def _start(self, init_params: PyTree) -> _Start:
        state = self.post_warmup_state
        has_tuning = isinstance(self.sampler, TunedHMC)
        if not (self._tune or self._added.tune or has_tuning):
            return _Start(self.sampler, init_params, state)
        if state is None:
            return _Start(tuned_copy(self.sampler), init_params)
        own = revived(next((own for handed, own in self._handed if handed is state), state))
        if self._run and tuning_of(own):
            return _Start(self._request.kernel, init_params, own)
        # Another object's state holds no change of variables, so one is learned from there.
        if self.num_warmup or has_tuning:
            return _Start(tuned_copy(self.sampler), state.z)
        return _Start(self.sampler, init_params, state)

    def _hand_out(self, state: ChainState) -> ChainState:
        """The latest run's last state, in a form from which any ``MCMC`` can go on."""
        kernel = self._request.kernel
        if not isinstance(kernel, TunedHMC):
            return state
        handed = untuned_state(kernel, state, self._request.num_warmup)
        in_use = [pair for pair in self._handed if pair[0] is self.post_warmup_state]
        self._handed = (*in_use, (handed, state))
        return handed

    def _open(self, path: Path, request: Request, schedule: Schedule) -> Any:
        from leapwatch._checkpoint.checkpoint import Checkpoint

        if self.sampler is not self._identified or not self._kernel_identity:
            self._identified = self.sampler
            self._kernel_identity = identity.kernel_identity(self.sampler)
        settings = {
            **self._kernel_identity,
            "num_chains": schedule.chains,
            "num_warmup": self.num_warmup,
            "thinning": schedule.thinning,
            "tune": self._tune or self._added.tune,
            "save_warmup": schedule.save_warmup,
        }
        return Checkpoint(path, request, schedule, settings)

    def _publish(self, run: RunState, last_state: ChainState) -> None:
        private.publish(
            self, self._request.arguments.args, self._request.arguments.kwargs, last_state
        )
        if not run.finished and not self._shortened:
            # ArviZ works out the draws' shape from these two, so they must describe what is left.
            chains, draws = next(iter(run.results(groups=["stats"])["stats"].values())).shape[:2]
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
        if self._checkpoint or self._callbacks or self._tune:
            raise ValueError(
                "Callbacks, checkpoints and tuning need the host between chunks, so they cannot "
                "work inside jit, vmap or pmap, or with a callable chain_method. Call run "
                'outside the transform, with chain_method="parallel", "vectorized" or '
                '"sequential".'
            )
        ours = self.chain_method, self.progress_bar
        self.progress_bar = self.progress_bar and self._numpyro_would_show_bar
        if self.chain_method == "parallel" and jax.local_device_count() < self.num_chains:
            self.chain_method = "sequential"
        self._run = self._job = None
        self.__dict__.update(private.without_draws({}))
        try:
            yield
        finally:
            self.chain_method, self.progress_bar = ours


# `watch` patches the class, and our own runs are not the user's.
run_unwatched, warm_up_unwatched = MCMC.run, MCMC.warmup


def _setup(request: Request) -> Setup:
    return tuned_setup(request) if isinstance(request.kernel, TunedHMC) else setup(request)


def _plain_request(request: Any) -> Options:
    return _attributes(request) | {
        name: _attributes(getattr(request, name)) for name in ("arguments", "fields")
    }


def _request_from(plain: Options) -> Request:
    arguments = object.__new__(Arguments)
    arguments.__dict__.update(plain["arguments"])
    return dataclasses.replace(
        Request(**plain),
        arguments=arguments,
        fields=Fields(**plain["fields"]),
        resume=revived(plain["resume"]),
    )


def _attributes(value: Any) -> Options:
    return value.state if isinstance(value, Released) else vars(value)


def _from_format_1(state: Options) -> Options:
    new = {"_identified": state["sampler"], **state}
    new["_run"] = new.pop("_recording")
    if new["_run"]:
        new["_request"] = _plain_request(state["_request"])
        new["_histories"] = [h.state["_spread"] | h.state["_pinned"] for h in state["_histories"]]
    return new


def state_before(mcmc: MCMC, chain: int, iteration: int) -> Any:
    """The state of one chain just before an iteration of the latest run, counted from zero."""
    if mcmc._job is None:
        with tracing():
            mcmc._job = launch(_setup(mcmc._request), mcmc._loops, lambda _: None, clock.now())
    job, batch_size = mcmc._job, mcmc._job.sampler.batch_size
    index = chain if batch_size is None else 0
    state = mcmc._histories[index].state_after(iteration, job, index)
    return state if batch_size is None else unstack(state, batch_size)[chain]


@contextlib.contextmanager
def adding(mcmc: MCMC, additions: Additions) -> Iterator[None]:
    mcmc._added = additions
    try:
        yield
    finally:
        del mcmc._added


def take_over(mcmc: MCMC, previous: MCMC) -> None:
    """Give one object what its run needs of another's earlier run."""
    kept = ("_run", "_request", "_warmed_up", "_handed", "_loops")
    mcmc.__dict__.update({name: value for name, value in vars(previous).items() if name in kept})


def request_of(mcmc: MCMC) -> Request:
    return mcmc._request


def derived_from(mcmc: MCMC) -> dict[str, Any]:
    """A cache that lasts as long as the latest run's results, and is not pickled."""
    return mcmc._derived
