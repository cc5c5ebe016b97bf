"""A NumPyro model as NUTS sees it: a log-density of unconstrained values."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy
from numpyro.primitives import Messenger

from leapwatch._model.layout import Layout
from leapwatch._model.sites import Site, is_latent
from leapwatch._model.source import Place, calling_place
from leapwatch._model.translated import own_start, translation_of
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._types import Args, Array, Density, InitStrategy, Kwargs, Message, ModelFn, Position
from leapwatch._wrapper.wrapper import tracing, unwrap

_T = TypeVar("_T")


class Survey(NamedTuple):
    """What one traced run of a model shows.

    Attributes:
        layout: The unconstrained shapes of the sites that NUTS moves.
        enumerated_dim: The first dimension that is free for summing out discrete sites, if any.
    """

    sites: dict[str, Site]
    layout: Layout
    dtype: np.dtype
    enumerated_dim: int | None


class Model:
    """A model with its arguments. It is not run until something is asked of it."""

    def __init__(self, fn: ModelFn, args: Args, kwargs: Kwargs) -> None:
        self.fn, self.args, self.kwargs = unwrap(fn), args, kwargs
        self.wording = Phrasebook(model_library=getattr(translation_of(fn), "library", ""))

    @cached_property
    def survey(self) -> Survey:
        """Found by tracing alone, so it costs no arithmetic and no solver can fail in it."""
        sites: dict[str, Site] = {}
        latent: list[str] = []
        free: list[int] = []

        def look() -> dict[str, jax.Array]:
            with _Places() as places:
                trace = self.run(init_to_uniform, jax.random.key(0))
            sites.update({name: Site.read(site, places.get(name)) for name, site in trace.items()})
            samples = [site for site in trace.values() if site["type"] == "sample"]
            latent.extend(site["name"] for site in samples if is_latent(site))
            if any(not (site["is_observed"] or is_latent(site)) for site in samples):
                dims = [frame.dim for site in samples for frame in site["cond_indep_stack"]]
                free.append(min(filter(None, dims), default=0) - 1)
            return unconstrain(trace)

        with tracing():
            found = jax.eval_shape(look)
        layout = Layout({name: found[name].shape for name in latent})
        dtype = np.dtype(jnp.result_type(float, *found.values()))
        return Survey(sites, layout, dtype, next(iter(free), None))

    @property
    def density(self) -> Density:
        """The log-density of a position, Jacobians included and discrete sites summed out."""
        fn, enum = _FixedKey(self.fn), self.survey.enumerated_dim is not None
        if enum:
            from numpyro.contrib import funsor  # Optional, as it is for NumPyro.

            fn = funsor.enum(funsor.config_enumerate(fn), self.survey.enumerated_dim)
        return lambda position: -potential_energy(fn, self.args, self.kwargs, position, enum)

    def sample_sites(self, position: Position) -> dict[str, Message]:
        """Every term at a position. Discrete sites are drawn, to keep the shapes users know."""
        enum = self.survey.enumerated_dim is not None
        fn = handlers.seed(self.fn, 0) if enum else _FixedKey(self.fn)
        return with_terms(lambda: potential_energy(fn, self.args, self.kwargs, position))[1]

    def run(self, choose: InitStrategy, key: jax.Array | int = 0) -> dict[str, Message]:
        """The sample and deterministic sites, with values from ``choose`` or else the prior."""

        def run() -> dict[str, Message]:
            fn = handlers.substitute(handlers.seed(self.fn, key), substitute_fn=choose)
            return handlers.trace(fn).get_trace(*self.args, **self.kwargs)

        trace = despite_rejection(run)
        return {k: v for k, v in trace.items() if v["type"] in ("sample", "deterministic")}

    def position_of(self, draw: Mapping[str, Array]) -> dict[str, jax.Array]:
        fixed = Model(_FixedKey(self.fn), self.args, self.kwargs)
        return unconstrain(fixed.run(lambda site: draw.get(site["name"])))

    def draw_of(self, position: Position) -> dict[str, jax.Array]:
        """The values of the latent and deterministic sites, in their own units."""
        fn = handlers.seed(_FixedKey(self.fn), 0)
        return constrain_fn(fn, self.args, self.kwargs, position, return_deterministic=True)

    def start(
        self, key: jax.Array, init_strategy: InitStrategy = init_to_uniform, **options: object
    ) -> Position:
        """Where NUTS would start, given ``initialize_model``'s options."""
        options["init_strategy"] = own_start(self.fn, init_strategy)
        arguments = {"model_args": self.args, "model_kwargs": dict(self.kwargs)}
        return initialize_model(key, self.fn, **arguments, **options).param_info.z


def unconstrain(trace: Mapping[str, Message]) -> dict[str, jax.Array]:
    return {
        name: biject_to(site["fn"].support).inv(site["value"])
        for name, site in trace.items()
        if is_latent(site)
    }


def with_terms(evaluate: Callable[[], _T]) -> tuple[_T, dict[str, Message]]:
    """A density's value, and the sample sites that went into it."""

    def run() -> tuple[_T, dict[str, Message]]:
        with handlers.trace() as trace:
            value = evaluate()
        return value, {name: site for name, site in trace.items() if site["type"] == "sample"}

    return despite_rejection(run)


def is_rejection(error: ValueError) -> bool:
    """Whether NumPyro's validation of a distribution's parameters raised this."""
    return "distribution got invalid" in str(error)


def despite_rejection(run: Callable[[], _T]) -> _T:
    """Validation raises for a bad constant. It stays on otherwise, as it changes the density."""
    try:
        return run()
    except ValueError as error:
        if not is_rejection(error):
            raise
    with numpyro.validation_enabled(False):
        return run()


class _FixedKey(Messenger):
    """Answers `numpyro.prng_key`, as NUTS does, without `seed`'s split at every site."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


class _Places(Messenger):
    """Notes the user's line behind each sample site."""

    def __enter__(self) -> dict[str, Place | None]:
        super().__enter__()
        self._places: dict[str, Place | None] = {}
        return self._places

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] not in self._places:
            self._places[msg["name"]] = calling_place()
