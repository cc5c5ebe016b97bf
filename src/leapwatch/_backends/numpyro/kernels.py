"""NumPyro's kernels as the driver sees them: how each is stepped, counted and recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.barker import BarkerMHState
from numpyro.infer.hmc import HMCState
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.sa import SAState
from numpyro.util import nested_attrgetter

from leapwatch._backends.numpyro.traits import Traits, traits_of
from leapwatch._compat.numpyro import is_plain_hmc, kernel_settings, model_of, potential_of
from leapwatch._driver import observations
from leapwatch._driver.loop import Sampler
from leapwatch._model.translated import translation_of
from leapwatch._model.trees import is_key, named_leaves
from leapwatch._timing.timing import Unit
from leapwatch._types import Args, Array, ChainState, Groups, Kwargs, PyTree, TracedGroups
from leapwatch._warmup.kernel import TunedHMC, tuning_of

_MASS_SETTINGS = ("adapt_mass_matrix", "regularize_mass_matrix")
# These decide only the first state, or else show in the traced potential.
_NOT_IN_THE_LOOP = ("inverse_mass_matrix", "step_size", "init_strategy")


class Arguments:
    """A model's arguments, split into ``data`` for the loop's inputs and a constant rest."""

    def __init__(self, args: Args, kwargs: Kwargs, traced: bool) -> None:
        self.args, self.kwargs = args, kwargs
        leaves = jax.tree.leaves((args, kwargs))
        # Integers may be shapes, so they stay constant.
        self._slots = [i for i, leaf in enumerate(leaves) if _is_data(leaf, traced)]
        self.data = [leaves[i] for i in self._slots]

    def given(self, data: Sequence[Any]) -> tuple[Args, Kwargs]:
        if not self._slots:
            return self.args, self.kwargs
        leaves, structure = jax.tree.flatten((self.args, self.kwargs))
        for slot, value in zip(self._slots, data, strict=True):
            leaves[slot] = value
        return jax.tree.unflatten(structure, leaves)


def _is_data(leaf: Array, traced: bool) -> bool:
    if isinstance(leaf, jax.Array):
        return traced or not leaf.is_fully_addressable
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return traced and (numeric or isinstance(leaf, float | np.floating))


@dataclass
class Fields:
    """What the user wants kept of each state, and the structure that each field turns out to have.

    Attributes:
        extra: Dotted attributes of the state.
        dropped: Sites to leave out.
    """

    sample: str
    extra: tuple[str, ...]
    dropped: tuple[str, ...]
    gradients: observations.Selection
    postprocess: Callable[[Any], Any] | None
    structures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, kernel: MCMCKernel, extra_fields: Sequence[str], *rest: Any) -> "Fields":
        sample, drop = kernel.sample_field, f"~{kernel.sample_field}."
        names = dict.fromkeys((*kernel.default_fields, *extra_fields))
        extra = tuple(name for name in names if name != sample and not name.startswith(drop))
        dropped = tuple(name.removeprefix(drop) for name in names if name.startswith(drop))
        return cls(sample, extra, dropped, *rest)

    def record(self, state: ChainState, postprocess: Callable[[Any], Any]) -> TracedGroups:
        draw = (self.postprocess or postprocess)(nested_attrgetter(self.sample)(state))
        if unknown := [site for site in self.dropped if site not in draw]:
            raise KeyError(f"extra_fields leaves out {unknown}, but the sites are {list(draw)}.")
        if self.dropped:
            draw = {site: value for site, value in draw.items() if site not in self.dropped}
        groups = {"draws": named_leaves(draw), "extra": {}}
        self.structures[self.sample] = (jax.tree.structure(draw), list(groups["draws"]))
        for name in self.extra:
            leaves, structure = jax.tree.flatten(nested_attrgetter(name)(state))
            plain = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves]
            names = [f"{name}/{i}" for i in range(len(leaves))]
            if jax.tree_util.treedef_is_leaf(structure) and leaves:
                names = [name]
            groups["extra"].update(zip(names, map(jnp.asarray, plain), strict=True))
            self.structures[name] = (structure, names)
        return groups

    def rebuild(self, groups: Groups) -> dict[str, Any]:
        """Stored arrays, back in the structures that NumPyro would return."""
        return {
            name: structure.unflatten(
                groups["draws" if name == self.sample else "extra"][key] for key in keys
            )
            for name, (structure, keys) in self.structures.items()
        }


def describe(kernel: MCMCKernel) -> dict[str, Any]:
    """The sampler's name and the settings that a diagnosis needs."""
    traits = traits_of(kernel)
    found: dict[str, Any] = {"sampler": traits.name}
    if translated := translation_of(model_of(traits.inner)):
        found["model_library"] = translated.library
    if isinstance(kernel, TunedHMC):
        found["tuned"] = 1
    found["gradient_space"] = "unconstrained"
    if traits.is_hmc:
        found["target_accept_prob"] = float(traits.settings["target_accept_prob"])
        # netCDF has no boolean attributes.
        found |= {name: int(traits.settings[name]) for name in _MASS_SETTINGS}
    if traits.depth_caps:
        found["max_tree_depth"] = int(traits.depth_caps[1])
    return found


def as_sampler(
    kernel: MCMCKernel,
    state: ChainState,
    arguments: Arguments,
    fields: Fields,
    batch_size: int | None,
    warmup: int,
) -> Sampler:
    traits = traits_of(kernel)

    def each_chain(fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn if batch_size is None else jax.vmap(fn, axis_size=batch_size)

    def record(before: ChainState, after: ChainState, data: PyTree) -> TracedGroups:
        postprocess = kernel.postprocess_fn(*arguments.given(data))
        if batch_size is None:
            groups = fields.record(after, postprocess)
        else:
            groups = _record_batch(fields, after, postprocess, batch_size)
        if moving_part(after) is None:
            observations.select_sites(fields.gradients, ())
            diverging = getattr(after, "diverging", None)
            return {**groups, "stats": {} if diverging is None else {"diverging": diverging}}
        observe = each_chain(lambda old, new: _observe(traits, old, new, fields, warmup))
        return {**groups, **observe(moving_part(before), moving_part(after))}

    def fingerprint(state: ChainState, data: PyTree) -> Any:
        potential = potential_of(kernel, *arguments.given(data))
        derive = jax.jacfwd if settings["forward_mode_differentiation"] else jax.grad
        return each_chain(derive(lambda z: (potential(z),) * 2, has_aux=True))(state.z)

    unit, count = _counter(traits, state)
    plain = is_plain_hmc(kernel)
    with np.printoptions(floatmode="unique"):
        settings = {k: v for k, v in kernel_settings(kernel).items() if k not in _NOT_IN_THE_LOOP}
        described = f"{type(kernel)} {warmup} {settings}" if plain else ""
    return Sampler(
        step=lambda state, data: kernel.sample(state, *arguments.given(data)),
        record=record,
        count=count,
        unit=unit,
        adaptation=lambda state: adaptation(state, batch=int(batch_size is not None)),
        batch_size=batch_size,
        fingerprint=fingerprint if plain else None,
        settings=described,
    )


def _record_batch(
    fields: Fields, state: ChainState, postprocess: Any, batch_size: int
) -> dict[str, Any]:
    """Post-process each chain's draw. An ensemble's other fields are shared: each gets a copy."""
    chosen = fields.postprocess or postprocess
    batched = Fields(**{**vars(fields), "postprocess": jax.vmap(chosen, axis_size=batch_size)})
    groups = batched.record(state, postprocess)
    groups["extra"] = {
        name: x if x.shape[:1] == (batch_size,) else jnp.broadcast_to(x, (batch_size, *x.shape))
        for name, x in groups["extra"].items()
    }
    return groups


def moving_part(state: ChainState) -> HMCState | BarkerMHState | SAState | None:
    """The part of a state that has a log-density and an acceptance rate."""
    inner = getattr(state, "hmc_state", state)
    return inner if isinstance(inner, HMCState | BarkerMHState | SAState) else None


def _counter(traits: Traits, state: ChainState) -> tuple[Unit | None, Callable[[Any], Any] | None]:
    part = moving_part(state)
    if isinstance(part, HMCState):
        return "gradient", lambda state: getattr(state, "hmc_state", state).num_steps
    if isinstance(part, BarkerMHState):
        return "gradient", lambda state: 1
    if isinstance(part, SAState):
        return "value", lambda state: 1
    if traits.evaluations:
        return "value", lambda state: traits.evaluations
    return None, None


def _observe(
    traits: Traits, before: ChainState, after: ChainState, fields: Fields, warmup: int
) -> dict[str, Any]:
    stats = {"lp": -after.potential_energy, "acceptance_rate": after.accept_prob}
    if isinstance(after, SAState):
        observations.select_sites(fields.gradients, ())
        return {"stats": {**stats, "diverging": after.diverging}}
    # After a warmup step, the state already holds the next transition's step size.
    stats["step_size"] = before.adapt_state.step_size
    if isinstance(after, HMCState):
        stats.update(n_steps=after.num_steps, energy=after.energy, diverging=after.diverging)
        if traits.depth_caps:
            tuning = tuning_of(after)
            steps, end = after.num_steps, warmup
            if tuning:
                steps, end = tuning.shown.steps, tuning.window.end
            stats["tree_depth"] = depth = observations.tree_depth(steps)
            cap = jnp.where(before.i < end, *traits.depth_caps)
            stats["reached_max_treedepth"] = depth >= cap
        elif after.trajectory_length is not None and not traits.splits_trajectory:
            stats["step_size"] = after.trajectory_length / jnp.maximum(after.num_steps, 1)
    gradient = jax.tree.map(jnp.negative, after.z_grad)
    groups = observations.gradient_groups(after.z, gradient, fields.gradients, fields.dropped)
    groups["stats"].update(stats)
    return groups


def adaptation(state: ChainState, batch: int) -> Groups:
    part = moving_part(state)
    if (
        not isinstance(part, HMCState | BarkerMHState)
        or part.adapt_state.inverse_mass_matrix is None
    ):
        return {}
    shapes = {name: leaf.shape for name, leaf in named_leaves(part.z).items()}
    blocks = part.adapt_state.inverse_mass_matrix
    return observations.mass_groups(
        blocks if isinstance(blocks, dict) else {tuple(shapes): blocks}, shapes, batch
    )
