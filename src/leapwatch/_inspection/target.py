"""The model as the checks probe it: a compiled log-density of one flat vector."""

import math
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import constrain_fn
from numpyro.primitives import Messenger

from leapwatch._compat.jax import enable_x64, with_fresh_arrays
from leapwatch._inspection import sites
from leapwatch._model.model import Model, despite_rejection, is_rejection, unconstrain, with_terms
from leapwatch._model.program import compile_quickly, feeding, operations
from leapwatch._model.sites import owner
from leapwatch._model.structure import Structure
from leapwatch._numerics.curvature import hessian
from leapwatch._types import Args, InitStrategy, Kwargs, Message, ModelFn, Program
from leapwatch._wrapper.wrapper import unwrap

_LONG_PROGRAM = 400


@dataclass(frozen=True)
class Point:
    """A position, and what the model gives there."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    observations_fit: bool
    parameters_fit: bool

    @property
    def defined(self) -> bool:
        return math.isfinite(self.value) and self.observations_fit

    @property
    def smooth(self) -> bool:
        return self.defined and bool(np.isfinite(self.gradient).all())


class Target(Model):
    """A model on one flat vector, with subsampling off. Nothing is compiled until it is needed."""

    def __init__(self, model: ModelFn, args: Args, kwargs: Kwargs) -> None:
        self.model = unwrap(model)
        self.subsampled: list[str] = []
        super().__init__(_WholePlates(self.model, self.subsampled), args, kwargs)
        self.sites, self.layout, self.dtype, enumerated_dim = self.survey
        self._enumerates = enumerated_dim is not None
        if self._enumerates:
            # NumPyro explains a model that cannot be enumerated; funsor would just fail.
            start = partial(self.start, validate_grad=False)
            despite_rejection(lambda: jax.eval_shape(start, jax.random.key(0)))
        self.size = self.layout.size
        if not self.size:
            raise ValueError(
                "The model has no continuous latent site, so there is nothing for NUTS to sample. "
                "Check that some numpyro.sample has no obs=."
            )
        self.blank = jax.ShapeDtypeStruct((self.size,), self.dtype)
        self.program = jax.make_jaxpr(self._log_density)(self.blank)
        self.equations = feeding(self.program.jaxpr.eqns, self.program.jaxpr.outvars[:1])

    def at(self, position: np.ndarray) -> Point:
        position = position.astype(self.dtype, copy=False)
        evaluate = self._forward if self.needs_forward_mode else self._reverse
        found = np.asarray(evaluate(position))
        value, observations_fit, parameters_fit = found[self.size :].tolist()
        gradient = found[: self.size].astype(self.dtype, copy=False)
        return Point(position, value, gradient, bool(observations_fit), bool(parameters_fit))

    def curvature(self, position: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Minus the log-density's second derivatives along these axes, a whole axis each way."""

        def slope(along: np.ndarray) -> np.ndarray:
            return -axes @ self.at(position + along @ axes).gradient.astype(float)

        return hessian(slope, np.zeros(len(axes)), np.ones(len(axes)))

    def states(self, position: np.ndarray) -> dict[str, sites.SiteState]:
        """Every site at a position, in the order in which the model runs."""
        return dict(jax.device_get(self._states(position)))

    def terms_at(self, position: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
        """The log-density of these sites by element. It is quicker than fetching all `states`."""
        states = self._states(position)
        return {name: np.asarray(states[name].log_prob) for name in names}

    def sites_at(self, position: jax.Array) -> dict[str, Message]:
        return self.sample_sites(self.layout.split(position))

    def terms(self, position: jax.Array) -> list[jax.Array]:
        """Each site's log-density by element, in the order of `term_names`."""
        return [sites.term(site) for site in self.sites_at(position).values()]

    def is_rounded_off_support(self, position: np.ndarray) -> bool:
        """Whether a latent value left its support, as ordered values do when they round to one."""
        return any(self._off_support(position))

    @cached_property
    def _off_support(self) -> Program:
        def flags(position: jax.Array) -> list[jax.Array]:
            found = self.sites_at(position)
            return [
                sites.is_off_support(found[name]) for name in found if name in self.layout.shapes
            ]

        return self.compile(flags)

    def is_rejected_at(self, position: np.ndarray) -> bool:
        """Whether NumPyro raises there in the untraced run with which it starts."""
        try:
            model = handlers.seed(self.fn, 0)
            constrain_fn(model, self.args, self.kwargs, self.layout.split(position))
        except ValueError as error:
            if not is_rejection(error):
                raise
            return True
        return False

    def draw(self, strategy: InitStrategy, key: jax.Array) -> jax.Array:
        """The position that an init strategy chooses."""
        return jnp.concatenate([x.ravel() for x in unconstrain(self.run(strategy, key)).values()])

    def owner(self, term: str) -> str:
        return owner(term, self.layout.shapes)

    def location(self, site: str) -> str:
        place = self.sites[site].place if site in self.sites else None
        return place.location if place else self.wording.unknown_line

    def compile(self, function: Program) -> jax.stages.Wrapped:
        # Fusion shortens compilation, except of an unrolled loop, where its cost is quadratic.
        return compile_quickly(function, fuse=len(self.equations) < _LONG_PROGRAM)

    def differentiate(self, function: Program, **options: Any) -> Program:
        return (jax.jacfwd if self.needs_forward_mode else jax.grad)(function, **options)

    def log_density(self, position: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The value, and again with whether observations and parameters fit their constraints."""
        value, *fits = jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, position)
        return value, (value, *fits)

    @cached_property
    def needs_forward_mode(self) -> bool:
        try:
            self._reverse.trace(self.blank)
        except ValueError as error:
            if "Reverse-mode differentiation does not work" not in str(error):
                raise
            return True
        return False

    @cached_property
    def in_float64(self) -> "Target | None":
        """The same model, to be used under ``enable_x64``. None if it insists on float32."""
        if self.dtype == np.float64:
            return self
        with enable_x64(True):
            try:
                wide = Target(*with_fresh_arrays((self.model, self.args, self.kwargs)))
                jax.eval_shape(wide.log_density, wide.blank)
            except (TypeError, ValueError):  # As for a loop whose carry is declared float32.
                return None
        return wide

    @cached_property
    def operations(self) -> int:
        """How many the log-density traces to."""
        return sum(1 for _ in operations(self.equations))

    @cached_property
    def structure(self) -> Structure:
        return Structure(self)

    @cached_property
    def term_names(self) -> list[str]:
        names: list[str] = []
        jax.eval_shape(lambda position: names.extend(self.sites_at(position)), self.blank)
        return names

    @cached_property
    def _reverse(self) -> jax.stages.Wrapped:
        return self._evaluator(jax.grad(self.log_density, has_aux=True))

    @cached_property
    def _forward(self) -> jax.stages.Wrapped:
        return self._evaluator(jax.jacfwd(self.log_density, has_aux=True))

    def _evaluator(self, differentiated: Program) -> jax.stages.Wrapped:
        def evaluate(position: jax.Array) -> jax.Array:
            # Fetching an array costs as much as a small model's gradient, so all go into one.
            gradient, others = differentiated(position)
            return jnp.concatenate([gradient, jnp.stack(others)])

        return self.compile(evaluate)

    @cached_property
    def _states(self) -> Program:
        def states(position: jax.Array) -> dict[str, sites.SiteState]:
            # JAX would sort a plain dict by name.
            found = self.sites_at(position)
            return OrderedDict((name, sites.state_of(site)) for name, site in found.items())

        return self.compile(states)

    def _log_density(self, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        value, trace = with_terms(lambda: self.density(self.layout.split(position)))
        # An observation may be impossible under some values of an enumerated site.
        outside = (
            [] if self._enumerates else [sites.outside_support(site) for site in trace.values()]
        )
        checked = [sites.checked_parameters(site).values() for site in trace.values()]
        return value, _none_of(outside), _none_of([flags for c in checked for _, flags in c])


def _none_of(flags: list[Any]) -> jax.Array:
    return ~jnp.any(jnp.array([jnp.any(f) for f in flags if f is not False], dtype=bool))


class _WholePlates(Messenger):
    """Turns subsampling off, as a fault can be in any row."""

    def __init__(self, model: ModelFn, subsampled: list[str]) -> None:
        super().__init__(model)
        self.subsampled = subsampled

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)
            if msg["name"] not in self.subsampled:
                self.subsampled.append(msg["name"])
