"""NumPyro's NUTS and HMC, with the variables and the starting points that `tune` chose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import HMC, NUTS
from numpyro.util import is_prng_key

from leapwatch._backends.numpyro.centring import Recentring, recentred, to_model, to_sampler
from leapwatch._compat.numpyro import WrappedHMC
from leapwatch._model.trees import named_leaves
from leapwatch._pickles import stored
from leapwatch._types import Args, Density, Kwargs, PyTree

# Draws of a pilot, stacked, and how far beyond each a chain may start.
Starts = tuple[PyTree, PyTree]


@stored
class TunedHMC(WrappedHMC):
    """It takes NumPyro's own steps. Only the state's position is in the changed variables."""

    def __init__(
        self, *args: object, centrings: Sequence[Recentring], starts: Starts | None, **settings: Any
    ) -> None:
        super().__init__(*args, **settings)
        self.centrings, self.starts = tuple(centrings), starts

    def wrap_potential(self, potential: Density) -> Density:
        return recentred(self.centrings, potential)

    def first_position(self, key: jax.Array, given: PyTree, found: PyTree) -> PyTree:
        self._require_same_sites(found, () if is_prng_key(key) else key.shape[:1])
        if given is not None or self.starts is None:
            return to_sampler(self.centrings, jax.tree.map(jnp.asarray, found))
        return (_start if is_prng_key(key) else jax.vmap(_start, (0, None)))(key, self.starts)

    def postprocess_fn(self, args: Args, kwargs: Kwargs) -> Callable[[PyTree], PyTree]:
        constrain = super().postprocess_fn(args, kwargs)
        return lambda position: constrain(to_model(self.centrings, position)[0])

    def _require_same_sites(self, found: PyTree, chains: tuple[int, ...]) -> None:
        if found is None or self.starts is None:
            return
        now = {site: jnp.shape(z)[len(chains) :] for site, z in named_leaves(found).items()}
        then = {site: z.shape[1:] for site, z in named_leaves(self.starts[0]).items()}
        if now != then:
            site = next(site for site in then | now if then.get(site) != now.get(site))
            raise ValueError(
                f'This kernel was tuned where "{site}" had shape {then.get(site)}, and here it has '
                f"{now.get(site)}. Run it with the arguments that lw.tune had, or tune again."
            )


@stored
class TunedNUTS(TunedHMC, NUTS):
    """The same for NUTS."""


@jax.jit
def _start(key: jax.Array, starts: Starts) -> PyTree:
    """Further out than a draw from the posterior, as R-hat assumes."""
    rows = len(jax.tree.leaves(starts[0])[0])
    row, share = jnp.divmod(jax.random.uniform(key, maxval=rows), 1)
    row = row.astype(int)
    return jax.tree.map(lambda z, reach: z[row] + (share * reach[row]).astype(z.dtype), *starts)


def centrings_of(kernel: HMC | object) -> tuple[Recentring, ...]:
    """How a kernel's variables differ from its model's. For most they do not."""
    return kernel.centrings if isinstance(kernel, TunedHMC) else ()


def in_model_space(kernel: HMC | object, position: PyTree) -> PyTree:
    return to_model(centrings_of(kernel), jax.tree.map(np.asarray, position))[0]
