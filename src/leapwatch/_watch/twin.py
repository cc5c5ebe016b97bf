"""Makes a watched run with a twin on our driver, and gives its results to the program's object."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpyro.infer

from leapwatch._checkpoint.identity import OtherRun
from leapwatch._compat import numpyro as private
from leapwatch._compat import python
from leapwatch._compat.jax import under_transform
from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._display.stream import is_silenced
from leapwatch._driver.results import state_of
from leapwatch._sampling.mcmc import (
    MCMC,
    Additions,
    adding,
    run_unwatched,
    take_over,
    warm_up_unwatched,
)
from leapwatch._timing import clock
from leapwatch._types import Args, Options
from leapwatch._warmup.kernel import TunedHMC
from leapwatch._watch.block import Block, WatchedRun, bar_delay, next_number, note_loss, notice
from leapwatch._watch.pymc.numpyro import PymcRun

# The program's object holds its twin. Held here, a twin could keep that object alive by its model.
_TWIN = "leapwatch twin"


def watch_call(
    blocks: Sequence[Block], mcmc: Any, method: Callable[..., Any], args: Args, kwargs: Options
) -> Any:
    """``method`` is the one that was called, as it is without the patch."""
    number = next_number(blocks)
    private.restore_sizes(mcmc)
    owing = [block for block in blocks if block.checkpoint or block.saves]
    why, failure = obstacle_to(mcmc), None
    if not why:
        if isinstance(mcmc, MCMC):
            return drive(blocks, number, mcmc, lambda: method(mcmc, *args, **kwargs), "numpyro")
        failure = _run_twin(blocks, number, mcmc, args, kwargs)
        if failure is None:
            return None
        first_line = str(failure).partition("\n")[0].rstrip(".")
        why = f"starting it raised {type(failure).__name__}: {first_line}"
    if not owing:
        notice(f"run {number} is left to NumPyro, because {why}.")
        return method(mcmc, *args, **kwargs)
    if failure:
        # If the model is at fault, the program gets NumPyro's own error, and nothing is owed.
        method(_one_iteration(mcmc), *args, **kwargs)
    loss = f"run {number} cannot be saved, because {why}."
    note_loss(owing, loss)
    raise RuntimeError(
        f"leapwatch: {loss} It was not started. With no checkpoint and no --save, NumPyro runs it."
    ) from failure


def _run_twin(
    blocks: Sequence[Block], number: int, mcmc: numpyro.infer.MCMC, args: Args, kwargs: Options
) -> Exception | None:
    """Gives the error that kept the run from starting, if one did."""
    cache = private.cache_of(mcmc)
    previous, call, twin = cache.get(_TWIN), private.planned_call(mcmc), None
    assert call
    try:
        named = PymcRun.of(mcmc)
        twin = cache[_TWIN] = _twin(mcmc, call.samples, named, previous)
        given = kwargs | (named.options(kwargs) if named else {})
        if call.is_warmup:
            given["collect_warmup"] = call.collects
        start: Callable[..., None] = warm_up_unwatched if call.is_warmup else run_unwatched
        caller = "pymc" if named else "numpyro"
        drive(blocks, number, twin, lambda: start(twin, *args, **given), caller)
    # Whatever kept us from starting, NumPyro may do better. A faulty model raises there too.
    except Exception as error:
        if twin and state_of(twin) is not state_of(previous):
            raise
        private.forget_initialisation(mcmc.sampler)
        if is_from_signal_handler(error):
            raise
        return error
    finally:
        if twin and state_of(twin) is not state_of(previous):
            private.take_results(mcmc, twin)
            if named:
                named.give_positions(mcmc, twin)
    if call.is_warmup and twin.post_warmup_state is None:
        # NumPyro would go on from this state, and keep draws made while it was still adapting.
        private.forget_last_state(mcmc)
    return None


def _one_iteration(mcmc: numpyro.infer.MCMC) -> numpyro.infer.MCMC:
    return numpyro.infer.MCMC(
        private.uninitialised_copy(mcmc.sampler),
        num_warmup=0,
        num_samples=1,
        num_chains=mcmc.num_chains,
        postprocess_fn=mcmc.postprocess_fn,
        chain_method=mcmc.chain_method,
        progress_bar=False,
    )


def obstacle_to(mcmc: Any) -> str | None:
    if python.is_exiting():
        return "Python is exiting"
    if under_transform():
        return "it is inside jit, vmap or pmap"
    if callable(mcmc.chain_method) and mcmc.num_chains > 1:
        return "its chain_method is a function"
    if isinstance(mcmc, MCMC):
        return None
    if not private.is_numpyros_kernel(mcmc.sampler):
        return f"its kernel, {type(mcmc.sampler).__name__}, is not one of NumPyro's own"
    return None if private.planned_call(mcmc) else "it changes how NumPyro's loop runs"


def _twin(
    mcmc: numpyro.infer.MCMC, samples: int, named: PymcRun | None, previous: MCMC | None
) -> MCMC:
    method = mcmc.chain_method
    # NumPyro turns "parallel" into this when it is short of devices, and we need none.
    if callable(method) or (method == "sequential" and jax.local_device_count() < mcmc.num_chains):
        method = "parallel"
    twin = MCMC(
        named.kernel if named else mcmc.sampler,
        num_warmup=mcmc.num_warmup,
        num_samples=samples,
        num_chains=mcmc.num_chains,
        thinning=mcmc.thinning,
        postprocess_fn=named.postprocess if named else mcmc.postprocess_fn,
        chain_method=method,
        jit_model_args=private.jits_model_args(mcmc),
    )
    twin.post_warmup_state = mcmc.post_warmup_state
    if previous:
        take_over(twin, previous)
    return twin


def drive(
    blocks: Sequence[Block], number: int, mcmc: MCMC, start: Callable[[], None], caller: str
) -> None:
    tune = any(block.tune for block in blocks)
    if tune and not (private.is_plain_hmc(mcmc.sampler) or isinstance(mcmc.sampler, TunedHMC)):
        tune = False
        notice(f"run {number} is not tuned, because its kernel is not plain NUTS or HMC.")
    callbacks = tuple(callback for block in blocks for callback in block.callbacks)
    folder = next((block.checkpoint for block in reversed(blocks) if block.checkpoint), None)
    delay = bar_delay(number)
    before, began = state_of(mcmc), clock.now()
    try:
        for attempt, path in enumerate(_paths(folder, number)):
            try:
                with adding(mcmc, Additions(callbacks, path, tune, delay, {"watched": caller})):
                    return start()
            except OtherRun as refusal:
                if refusal.path != path:
                    raise
                if not attempt:
                    notice(_cannot_resume(number, refusal))
    finally:
        state = state_of(mcmc)
        if state and state is not before:
            if state.save_failure:
                loss = f"the checkpoint of run {number} is incomplete: {state.save_failure}."
                note_loss([block for block in blocks if block.checkpoint], loss)
            is_shown = mcmc.progress_bar and not is_silenced() and clock.now() - began >= delay
            for block in blocks:
                block.on_run(WatchedRun(number, copy.copy(mcmc), is_shown))


def _cannot_resume(number: int, refusal: OtherRun) -> str:
    sentence = (
        f"run {number} cannot resume from {refusal.path}, which is from a run with {refusal.cause}."
    )
    if "PRNG" in refusal.cause:
        sentence += " To resume, give it a fixed seed."
    return sentence


def _paths(folder: Path | None, number: int) -> Iterator[Path | None]:
    """Another run's checkpoint is never overwritten, so there are spare names."""
    if folder is None:
        yield None
        return
    yield folder / f"fit_{number:04d}.zarr"
    for spare in itertools.count(1):
        yield folder / f"fit_{number:04d}_{spare}.zarr"
