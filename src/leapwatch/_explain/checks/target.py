"""A model as NUTS sees it: a log-density on one flat vector of unconstrained values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy
from numpyro.primitives import Messenger

from leapwatch._explain.checks import sites
from leapwatch._explain.checks.program import compile_quickly, feeding
from leapwatch._explain.checks.source import Place, calling_place
from leapwatch._explain.checks.wording import Index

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


def is_rejection(error: ValueError) -> bool:
    """Whether NumPyro's validation of a distribution's parameters raised this."""
    return "distribution got invalid" in str(error)


class Target:
    """A model with its arguments. Nothing is compiled until it is needed."""

    def __init__(self, model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self.places: dict[str, Place | None] = {}
        self.families: dict[str, str] = {}
        self.value_shapes: dict[str, Index] = {}
        self.names: tuple[str, ...] = ()
        self.subsampled: list[str] = []
        self._whole = _WholePlates(model, self.subsampled)
        self._enumerated_dim: int | None = None

        found = jax.eval_shape(self._survey)
        if self._enumerated_dim is not None:
            # NumPyro explains a model that cannot be enumerated; funsor would just fail.
            start = partial(
                initialize_model,
                model=self._whole,
                model_args=args,
                model_kwargs=kwargs,
                validate_grad=False,
            )
            _despite_rejection(lambda: jax.eval_shape(lambda key: start(key)[0], jax.random.key(0)))
        self.shapes = {name: found[name].shape for name in self.value_shapes}
        ends = np.cumsum([0, *(math.prod(shape) for shape in self.shapes.values())]).tolist()
        self.spans = {name: range(*ends[i : i + 2]) for i, name in enumerate(self.shapes)}
        self.size: int = ends[-1]
        if not self.size:
            raise ValueError(
                "The model has no continuous latent site, so there is nothing for NUTS to sample. "
                "Check that some numpyro.sample has no obs=."
            )
        self.dtype = np.dtype(jnp.result_type(*found.values()))
        self.blank = jax.ShapeDtypeStruct((self.size,), self.dtype)
        self.program = jax.make_jaxpr(self._log_density)(self.blank)
        self.equations = feeding(self.program.jaxpr.eqns, self.program.jaxpr.outvars[:1])

    def at(self, position: np.ndarray) -> Point:
        position = position.astype(self.dtype, copy=False)
        gradient, (value, observations_fit, parameters_fit) = self._evaluate(position)
        fits = bool(observations_fit), bool(parameters_fit)
        return Point(position, float(value), np.asarray(gradient), *fits)

    def states(self, position: np.ndarray) -> dict[str, sites.SiteState]:
        """Every site at a position, in the order in which the model runs."""
        return dict(zip(self.term_names, jax.device_get(self._states(position)), strict=True))

    def terms(self, position: jax.Array, changed: Any = ()) -> list[jax.Array]:
        """Each site's log-density by element, in the order of `term_names`."""
        return [sites.term(site) for site in self._sample_sites(position, changed).values()]

    def is_rejected_at(self, position: np.ndarray) -> bool:
        """Whether NumPyro raises there in the untraced run with which it starts."""
        try:
            model = handlers.seed(self._whole, 0)
            constrain_fn(model, self.args, self.kwargs, self.split(position))
        except ValueError as error:
            if not is_rejection(error):
                raise
            return True
        return False

    def draw(self, strategy: Any, key: jax.Array) -> jax.Array:
        """The position that an init strategy chooses."""
        return jnp.concatenate(
            [jnp.ravel(x) for x in _unconstrain(self._run(strategy, key)).values()]
        )

    def split(self, position: Any) -> dict[str, Any]:
        return {
            name: position[span.start : span.stop].reshape(self.shapes[name])
            for name, span in self.spans.items()
        }

    def locate(self, coordinate: int) -> tuple[str, Index]:
        name = next(name for name, span in self.spans.items() if coordinate in span)
        index = np.unravel_index(coordinate - self.spans[name].start, self.shapes[name])
        return name, tuple(map(int, index))

    def location(self, site: str) -> str:
        place = self.places.get(site)
        return place.location if place else "an unknown line"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Fusion shortens compilation, except of an unrolled loop, where its cost is quadratic.
        return compile_quickly(function, fuse=len(self.equations) < _LONG_PROGRAM)

    def differentiate(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return (jax.jacfwd if self.needs_forward_mode else jax.grad)(function, **options)

    def log_density(self, position: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The value, and again with whether observations and parameters fit their constraints."""
        value, *fits = jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, position)
        return value, (value, *fits)

    @cached_property
    def needs_forward_mode(self) -> bool:
        try:
            jax.eval_shape(jax.grad(self.log_density, has_aux=True), self.blank)
        except ValueError as error:
            if "Reverse-mode differentiation does not work" not in str(error):
                raise
            return True
        return False

    @cached_property
    def term_names(self) -> list[str]:
        names: list[str] = []
        jax.eval_shape(lambda position: names.extend(self._sample_sites(position)), self.blank)
        return names

    @cached_property
    def _evaluate(self) -> Callable[..., Any]:
        return self.compile(self.differentiate(self.log_density, has_aux=True))

    @cached_property
    def _states(self) -> Callable[..., Any]:
        return self.compile(lambda x: list(map(sites.state_of, self._sample_sites(x).values())))

    def _run(self, strategy: Any, key: jax.Array) -> dict[str, sites.Site]:
        def run() -> dict[str, sites.Site]:
            model = handlers.seed(_NotePlaces(self._whole, self.places), key)
            model = handlers.substitute(model, substitute_fn=strategy)
            return handlers.trace(model).get_trace(*self.args, **self.kwargs)

        return _despite_rejection(run)

    def _survey(self) -> dict[str, jax.Array]:
        trace = self._run(init_to_uniform, jax.random.key(0))
        self.names = tuple(trace)
        samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
        dims = [frame.dim for site in samples.values() for frame in site["cond_indep_stack"]]
        for name, site in samples.items():
            self.families[name] = sites.family(site["fn"])
            if sites.is_latent(site):
                self.value_shapes[name] = jnp.shape(site["value"])
            elif not site["is_observed"]:
                self._enumerated_dim = min((dim for dim in dims if dim), default=0) - 1
        return _unconstrain(trace)

    def _trace(self, model: Any, values: dict[str, Any], enum: bool) -> tuple[Any, dict[str, Any]]:
        def run() -> tuple[Any, dict[str, Any]]:
            with handlers.trace() as trace:
                energy = potential_energy(model, self.args, self.kwargs, values, enum)
            return -energy, {name: site for name, site in trace.items() if site["type"] == "sample"}

        return _despite_rejection(run)

    def _sample_sites(self, position: jax.Array, changed: Any = ()) -> dict[str, sites.Site]:
        # Discrete sites are drawn, not summed out, so that terms keep the shapes the user knows.
        model = _FixedKey(self._whole)
        if self._enumerated_dim is not None:
            model = handlers.seed(self._whole, 0)
        return self._trace(model, self.split(position) | dict(changed), enum=False)[1]

    def _log_density(self, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        model, enum = _FixedKey(self._whole), self._enumerated_dim is not None
        if enum:
            from numpyro.contrib import funsor  # Optional, as it is for NumPyro.

            model = funsor.enum(funsor.config_enumerate(model), self._enumerated_dim)
        value, trace = self._trace(model, self.split(position), enum)
        # An observation may be impossible under some values of an enumerated site.
        outside = [] if enum else [sites.outside_support(site) for site in trace.values()]
        checked = [sites.checked_parameters(site).values() for site in trace.values()]
        return value, _none_of(outside), _none_of([flags for c in checked for _, flags in c])


def _despite_rejection(run: Callable[[], Any]) -> Any:
    """Validation raises for a bad constant. It stays on otherwise, as it changes the density."""
    try:
        return run()
    except ValueError as error:
        if not is_rejection(error):
            raise
    with numpyro.validation_enabled(False):
        return run()


def _none_of(flags: list[Any]) -> jax.Array:
    return ~jnp.any(jnp.array([jnp.any(f) for f in flags if f is not False], dtype=bool))


def _unconstrain(trace: dict[str, sites.Site]) -> dict[str, jax.Array]:
    return {
        name: biject_to(site["fn"].support).inv(site["value"])
        for name, site in trace.items()
        if sites.is_latent(site)
    }


class _FixedKey(Messenger):
    """Answers `numpyro.prng_key`, as NUTS does, without `seed`'s split at every site."""

    def process_message(self, msg: sites.Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


class _WholePlates(Messenger):
    """Turns subsampling off, as a fault can be in any row."""

    def __init__(self, model: Callable[..., Any], subsampled: list[str]) -> None:
        super().__init__(model)
        self.subsampled = subsampled

    def process_message(self, msg: sites.Site) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)
            if msg["name"] not in self.subsampled:
                self.subsampled.append(msg["name"])


class _NotePlaces(Messenger):
    def __init__(self, model: Callable[..., Any], places: dict[str, Place | None]) -> None:
        super().__init__(model)
        self.places = places

    def process_message(self, msg: sites.Site) -> None:
        if msg["type"] == "sample" and msg["name"] not in self.places:
            self.places[msg["name"]] = calling_place()
