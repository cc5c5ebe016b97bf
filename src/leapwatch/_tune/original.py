"""The kernel that is being tuned: its density by site, its settings, and kernels made from it."""

import inspect
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import HMC, NUTS

from leapwatch._backends.numpyro.tuned import TunedHMC, TunedNUTS
from leapwatch._compat import numpyro as private
from leapwatch._model.model import Model
from leapwatch._model.structure import Structure
from leapwatch._model.trees import named_leaves
from leapwatch._tune.draws import Sites
from leapwatch._tune.mass import Blocks
from leapwatch._tune.trial import Candidate
from leapwatch._types import Args, Kwargs, Options, Position, PyTree
from leapwatch._wrapper.wrapper import unwrap


class Original:
    """A NUTS or HMC kernel with its arguments. ``like`` is one position of a ``potential_fn``."""

    def __init__(self, kernel: HMC, args: Args, kwargs: Kwargs, like: PyTree) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.is_nuts = isinstance(kernel, NUTS)
        self.settings = private.kernel_settings(kernel)
        self.model = Model(kernel.model, args, kwargs) if kernel.model else None
        if self.model:
            survey = self.model.survey
            like = {
                site: np.zeros(shape, survey.dtype) for site, shape in survey.layout.shapes.items()
            }
        self._structure: Any = jax.tree.structure(like)
        self.shapes = {site: np.shape(leaf) for site, leaf in named_leaves(like).items()}
        self.sites = tuple(self.shapes)
        self.dtype = np.dtype(jnp.result_type(float, *jax.tree.leaves(like)))
        # NumPyro can address blocks only in a flat dict.
        self.has_names = isinstance(like, dict) and tuple(sorted(like)) == self.sites

    @cached_property
    def structure(self) -> Structure | None:
        return Structure(self.model) if self.model else None

    def potential(self, position: Position) -> jax.Array:
        if self.model:
            return -self.model.density(position)
        return unwrap(private.potential_fn(self.kernel))(self.shaped(position))

    def shaped(self, by_site: Position) -> PyTree:
        """In the structure that the kernel's positions have."""
        return self._structure.unflatten(by_site[site] for site in self.sites)

    @property
    def blocks(self) -> Blocks:
        """The kernel's own dense blocks."""
        dense = self.settings["dense_mass"]
        return tuple(map(tuple, dense)) if isinstance(dense, list) else (self.sites,) * bool(dense)

    def copy(self, **changes: object) -> HMC:
        """A new kernel of the same kind, so that the user's own is never initialised."""
        return (NUTS if self.is_nuts else HMC)(**self._arguments() | changes)

    def tuned(
        self, candidate: Candidate, step_size: float, starts: tuple[Sites, Sites], repairs: Options
    ) -> HMC:
        changes = {**repairs, "target_accept_prob": candidate.target_accept_prob}
        if not candidate.keeps_adaptation:
            mass: Any = dict(candidate.mass)
            dense: Any = list(candidate.blocks)
            if not self.has_names:
                dense, mass = bool(dense), mass[self.sites]
            changes |= {"inverse_mass_matrix": mass, "dense_mass": dense, "step_size": step_size}
            changes |= {"adapt_mass_matrix": False, "adapt_step_size": True}
            changes["trajectory_length"] = candidate.trajectory_length
        return (TunedNUTS if self.is_nuts else TunedHMC)(
            centrings=candidate.centrings if candidate.centring else (),
            starts=(self.shaped(starts[0]), self.shaped(starts[1])),
            **self._arguments() | changes,
        )

    def _arguments(self) -> dict[str, Any]:
        names = inspect.signature(NUTS if self.is_nuts else HMC).parameters
        given = {"model": self.kernel.model, "potential_fn": private.potential_fn(self.kernel)}
        return {name: (self.settings | given)[name] for name in names}
