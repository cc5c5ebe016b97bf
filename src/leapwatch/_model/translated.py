"""Models that were written in another library: what they know beyond their NumPyro sites."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform

from leapwatch._model.source import Place
from leapwatch._types import InitStrategy, Message

_JITTER = 1.0


class Declaration(NamedTuple):
    """A site as its own library declared it, kept in ``site["infer"]["declaration"]``.

    Attributes:
        start: The unconstrained value round which chains start, for a latent site.
    """

    family: str | None
    place: Place | None
    start: np.ndarray | None = None


class Annotations(NamedTuple):
    """What a trace needs besides the draws. ``data`` holds arrays by group and name."""

    dims: Mapping[str, list[str]]
    coords: Mapping[str, object]
    data: Mapping[str, Mapping[str, np.ndarray]]


class Translated:
    """A NumPyro model that was made from a model of ``library``."""

    library: str
    annotations: Annotations

    @property
    def init_strategy(self) -> InitStrategy:
        """Starts chains where the model's own library would."""
        return init_as_declared


def translation_of(model: object) -> Translated | None:
    """The translated model inside any handlers and wrappers, if there is one."""
    while model is not None and not isinstance(model, Translated):
        model = getattr(model, "__wrapped__", None) or getattr(model, "func", None)
    return model


def declaration_of(site: Message) -> Declaration | None:
    return site.get("infer", {}).get("declaration")


def own_start(model: object, strategy: InitStrategy) -> InitStrategy:
    """A translated model's own way to start, in place of NumPyro's default. Any other stays."""
    return init_as_declared if strategy is init_to_uniform and translation_of(model) else strategy


def init_as_declared(site: Message | None = None) -> object:
    """An init strategy: each site's declared start, with uniform jitter in unconstrained space."""
    if site is None:
        return partial(init_as_declared)
    if site["type"] != "sample" or site["value"] is not None:
        return None
    declared = declaration_of(site)
    if declared is None or declared.start is None:
        return init_to_uniform(site, radius=_JITTER)
    bounds = declared.start - _JITTER, declared.start + _JITTER
    start = jax.random.uniform(site["kwargs"]["rng_key"], declared.start.shape, float, *bounds)
    return biject_to(site["fn"].support)(start)
