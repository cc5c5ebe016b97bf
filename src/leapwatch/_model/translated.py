"""Models that were written in another library: what they know beyond their NumPyro sites."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform

from leapwatch._compat.jax import enable_x64
from leapwatch._model.annotations import Annotations
from leapwatch._model.source import Place
from leapwatch._types import InitStrategy, Kwargs, Message

_JITTER = 1.0
# The keyword argument by which a run holds a translated model to the data that it sampled.
DATA_KEYWORD = "leapwatch_data"


class Declaration(NamedTuple):
    """A site as its own library declared it, kept in ``site["infer"]["declaration"]``.

    Attributes:
        start: The unconstrained value round which chains start, for a latent site.
    """

    family: str | None
    place: Place | None
    start: np.ndarray | None = None


class Translated:
    """A NumPyro model that was made from a model of ``library``."""

    library: str
    is_double: bool

    @property
    def annotations(self) -> Annotations:
        raise NotImplementedError

    def with_data_fixed(self) -> Self:
        """A model that keeps the data of this moment, where this one follows their changes."""
        raise NotImplementedError

    @property
    def init_strategy(self) -> InitStrategy:
        """Starts chains where the model's own library would."""
        return init_as_declared


def translation_of(model: object, kwargs: Kwargs | None = None) -> Translated | None:
    """The translated model inside handlers and wrappers. With a run's ``kwargs``, as it ran."""
    model = (kwargs or {}).get(DATA_KEYWORD, model)
    while model is not None and not isinstance(model, Translated):
        model = getattr(model, "__wrapped__", None) or getattr(model, "func", None)
    return model


def precision_of(model: object) -> AbstractContextManager[object]:
    """Float64 for a translated model that needs it, in this thread and for this block alone."""
    translated = translation_of(model)
    return enable_x64() if translated and translated.is_double else nullcontext()


def with_current_data(model: object, kwargs: Kwargs) -> dict[str, object]:
    """The keyword arguments for a run, such that a later ``pm.set_data`` leaves that run alone."""
    translated = translation_of(model)
    return {**kwargs, DATA_KEYWORD: translated.with_data_fixed()} if translated else dict(kwargs)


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
