"""`tune`."""

from collections.abc import Sequence

import jax
import numpy as np
from numpyro.infer import HMC

from leapwatch._arguments import require_key, require_model
from leapwatch._backends.numpyro.tuned import TunedHMC
from leapwatch._compat import numpyro as private
from leapwatch._display.task_bar import TaskBar
from leapwatch._tune.original import Original
from leapwatch._tune.result import Tuned
from leapwatch._tune.stages import Tuning
from leapwatch._types import Kwargs, PyTree


def tune(
    kernel: HMC,
    rng_key: jax.Array,
    *,
    model_args: Sequence[object] = (),
    model_kwargs: Kwargs | None = None,
    init_params: PyTree = None,
    run: object = None,
    time_limit: float | None = None,
    progress_bar: bool = True,
) -> Tuned:
    """Try cures for a posterior's geometry in short pilots, and keep what measures best.

    The cures are centring, a mass matrix, starting points and ``target_accept_prob``. None changes
    the posterior. Ctrl-C returns the best so far.

    Args:
        kernel: ``NUTS`` or ``HMC``, with a model or a ``potential_fn``. It is left as it is.
        rng_key: Seeds the pilots.
        model_args: The model's positional arguments, as for ``mcmc.run``.
        model_kwargs: Its keyword arguments.
        init_params: One unconstrained position to start from. A ``potential_fn`` needs it, unless
            ``run`` is an ``MCMC``.
        run: A run of this kernel, finished or not, in place of the first pilot: anything that
            `diagnose` takes.
        time_limit: Seconds after which to return the best so far. A compilation that is under way
            is finished first.
        progress_bar: Whether to show progress on stderr.

    Returns:
        The kernel to sample with, what was tried, and the problems that remain.

    Raises:
        ValueError: If the model's numbers are at fault, with `check`'s finding.
    """
    if isinstance(kernel, TunedHMC):
        raise ValueError("This kernel is tuned already. Pass the kernel as you wrote it.")
    if not private.is_plain_hmc(kernel):
        raise TypeError(
            f"tune takes NUTS(model) or HMC(model) with NumPyro's own kinetic energy, not "
            f"{type(kernel).__name__}."
        )
    require_key(rng_key)
    require_model(kernel.model or private.potential_fn(kernel), model_args)
    if time_limit is not None and not time_limit >= 0:
        raise ValueError(f"time_limit must be zero or more seconds, not {time_limit!r}.")
    if kernel.model is None and init_params is None:
        if (state := getattr(run, "last_state", None)) is None:
            raise ValueError("A potential_fn needs init_params: one position to start from.")
        batched = np.ndim(state.potential_energy) > 0
        init_params = jax.tree.map(lambda z: z[0] if batched else z, state.z)
    original = Original(kernel, tuple(model_args), model_kwargs or {}, init_params)
    with TaskBar("tune", 4, progress_bar) as bar, np.errstate(all="ignore"):
        return Tuning(original, rng_key, bar, time_limit).run(init_params, run)
