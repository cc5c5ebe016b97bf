"""What can be wrong at one sample site, element by element."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from leapwatch._types import Array, Message

Flags = Array | bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteState:
    """One site at one point.

    Attributes:
        value: The observation, or the latent value.
        log_prob: The site's term, not yet summed.
        outside: Where an unmasked observation is outside the support.
        on_edge: Where a continuous observation is on the support's boundary.
        parameters: By description, each parameter's values and where they break its constraint.
    """

    value: Any
    log_prob: Any
    outside: Flags
    on_edge: Flags
    parameters: dict[str, tuple[np.ndarray, np.ndarray]]

    def by_element(self, flags: Flags) -> np.ndarray:
        """Spread a parameter's flags over the site's elements."""
        try:
            return np.broadcast_to(flags, np.shape(self.log_prob))
        except ValueError:  # The parameter has axes of its own, as in a masked event.
            return np.full(np.shape(self.log_prob), np.any(flags))

    def impossible(self) -> np.ndarray:
        """Observations outside the support, or without a density on its edge, as 1 is for Beta."""
        if any(np.any(bad) or np.isinf(values).any() for values, bad in self.parameters.values()):
            return np.asarray(self.outside)
        edge = self.by_element(self.on_edge) & ~np.isfinite(self.log_prob)
        return edge if edge.any() and not np.any(self.outside) else np.asarray(self.outside)

    def damage(self) -> int:
        """How many elements are at fault, in any way."""
        invalid = sum(np.sum(flags) for _, flags in self.parameters.values())
        return int(np.sum(~np.isfinite(self.log_prob)) + np.sum(self.outside) + invalid)


def term(site: Message) -> jax.Array:
    """The site's log-density, by element even where the user has declared them one event."""
    log_prob = elementwise(site["fn"]).log_prob(site["value"])
    return jnp.asarray(log_prob if site["scale"] is None else log_prob * site["scale"])


def state_of(site: Message) -> SiteState:
    flags = outside_support(site), _on_edge(site)
    return SiteState(site["value"], term(site), *flags, checked_parameters(site))


def outside_support(site: Message) -> Flags:
    return _outside(elementwise(site["fn"]), site["value"]) if site["is_observed"] else False


def is_off_support(latent: Message) -> jax.Array:
    value = latent["value"]
    return jnp.isfinite(value).all() & ~jnp.all(latent["fn"].support(value))


def checked_parameters(site: Message) -> dict[str, Any]:
    """The tests that NumPyro's validation applies, which it skips on traced values."""
    checked = {}
    fn = site["fn"]
    while isinstance(fn, dist.Distribution) and not isinstance(fn, dist.Unit):
        for name, value in fn.get_args().items():
            constraint = fn.arg_constraints[name]
            if value is not None and not constraints.is_dependent(constraint):
                label = f"{name} of {type(fn).__name__}"
                checked[label] = (value, jnp.logical_not(constraint(value)))
        fn = getattr(fn, "base_dist", None)
    return checked


def elementwise(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    return fn


def _on_edge(site: Message) -> Flags:
    support, value = site["fn"].support, jnp.asarray(site["value"])
    if not site["is_observed"] or support is None or constraints.is_dependent(support):
        return False
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.simplex:
        return jnp.any(value == 0, axis=-1)
    if support.is_discrete:
        return False
    low, high = (getattr(support, name, jnp.nan) for name in ("lower_bound", "upper_bound"))
    return (value == low) | (value == high)


def _outside(fn: dist.Distribution, value: Any) -> Flags:
    if isinstance(fn, dist.MaskedDistribution):
        # The mask is private, but a masked term is exactly zero.
        return _outside(fn.base_dist, value) & (fn.log_prob(value) != 0)
    if isinstance(fn, dist.Independent):
        flags = _outside(fn.base_dist, value)
        depth = min(fn.reinterpreted_batch_ndims, jnp.ndim(flags))
        return jnp.any(flags, axis=tuple(range(-depth, 0)))
    if isinstance(fn, dist.ExpandedDistribution):
        return _outside(fn.base_dist, value)
    if isinstance(fn, dist.Unit) or fn.support is None or constraints.is_dependent(fn.support):
        return False
    return jnp.logical_not(fn.support(jnp.asarray(value)))
