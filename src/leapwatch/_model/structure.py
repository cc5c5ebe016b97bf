"""Which sites feed which: priors' scales, products downstream, and the likelihood."""

import math
from typing import Any, NamedTuple

import jax
import numpyro.distributions as dist
from jax.extend.core import JaxprEqn

from leapwatch._model.flow import Reach, follow
from leapwatch._model.model import Model
from leapwatch._model.sites import unwrapped
from leapwatch._model.source import Place
from leapwatch._types import Array, Message
from leapwatch._wrapper.wrapper import tracing

_CLAMPS = ("clip(", "maximum(", "minimum(", "relu(")
_FEWEST_ROWS = 5
_PRODUCTS = ("mul", "div", "dot_general")


class Product(NamedTuple):
    """A product, one of whose factors depends on ``site`` and the other on ``by``.

    Attributes:
        is_direct: Whether it multiplies element by element, and no other site is in either factor.
    """

    site: str
    by: str
    size: int
    place: Place | None
    is_direct: bool


class Structure:
    """How a model's latent sites are used, read from its traced program.

    Attributes:
        inputs: For each sample site, the latent sites that its distribution depends on.
        scales: The same, with its location left out.
        steps: For a site, the first comparison, rounding or cast in which its slope is lost.
        clamps: For a site, the first ``clip``, ``maximum`` or ``minimum`` that the user applies.
        summed: The sites that go through a cumulative sum, as the steps of a walk do.
        exponentiated: The sites that go through ``exp``, as a log scale does.
        periodic: The sites that go through a sine or a cosine.
        predictors: For a site, the user's first line that multiplies it by an array of data.
    """

    def __init__(self, model: Model) -> None:
        survey = model.survey
        self.latent = list(survey.layout.shapes)
        self.observed = [k for k, v in survey.sites.items() if v.family and not v.is_unobserved]
        self.products: list[Product] = []
        self.steps: dict[str, Place | None] = {}
        self.clamps: dict[str, Place] = {}
        self.summed: set[str] = set()
        self.exponentiated: set[str] = set()
        self.periodic: set[str] = set()
        self.predictors: dict[str, Place] = {}

        def parameters(*values: jax.Array) -> dict[str, tuple[list[Array], list[Array]]]:
            given = dict(zip(self.latent, values, strict=True))
            trace = model.run(lambda site: given.get(site["name"]))
            return {k: _split(site) for k, site in trace.items() if site["type"] == "sample"}

        blanks = [jax.ShapeDtypeStruct(survey.sites[k].shape, survey.dtype) for k in self.latent]
        with tracing():
            program, shapes = jax.make_jaxpr(parameters, return_shape=True)(*blanks)
        sources = [Reach(frozenset([site]), frozenset([site])) for site in self.latent]
        found = iter(follow(program.jaxpr, sources, self._note))
        self.inputs: dict[str, Reach] = {}
        self.scales: dict[str, frozenset[str]] = {}
        # Outputs come in the order of the sorted names.
        for site in sorted(shapes):
            loc, rest = ([next(found) for _ in part] for part in shapes[site])
            self.inputs[site], self.scales[site] = Reach.join(loc + rest), Reach.join(rest).smooth

    def children(self, site: str) -> list[str]:
        """The other sites whose terms have a slope in this one."""
        return [k for k, reach in self.inputs.items() if site in reach.smooth and k != site]

    @property
    def stepped(self) -> list[str]:
        """The latent sites that move the likelihood, but only in steps."""
        reaching = set().union(*(self.inputs[name].every for name in self.observed))
        return [site for site in self.latent if site in reaching and not self.children(site)]

    def _note(
        self, equation: JaxprEqn, given: list[Reach], made: list[Reach], place: Place | None
    ) -> None:
        name, whole = equation.primitive.name, Reach.join(given).smooth
        for site in whole - Reach.join(made).smooth:
            self.steps.setdefault(site, place)
        if place and any(word in place.expression for word in _CLAMPS):
            self.clamps = dict.fromkeys(whole, place) | self.clamps
        if name == "exp":
            self.exponentiated |= whole
        if name in ("sin", "cos"):
            self.periodic |= whole
        if name == "cumsum":
            self.summed |= whole
        if name in _PRODUCTS:
            result: Any = equation.outvars[0].aval
            left, right = given[0].smooth - given[1].smooth, given[1].smooth - given[0].smooth
            if place and len(whole) == 1 and _has_data(equation, given):
                self.predictors = dict.fromkeys(whole, place) | self.predictors
            is_direct = name == "mul" and all(len(factor.every) == 1 for factor in given)
            pairs = [(a, b) for a in sorted(left) for b in sorted(right)]
            for site, by in [*pairs, *(pair[::-1] for pair in pairs)]:
                self.products.append(Product(site, by, math.prod(result.shape), place, is_direct))


def _has_data(equation: JaxprEqn, given: list[Reach]) -> bool:
    """Whether one factor is a constant with enough elements to be a predictor."""
    shapes = (getattr(factor.aval, "shape", ()) for factor in equation.invars)
    pairs = zip(shapes, given, strict=True)
    return any(math.prod(shape) >= _FEWEST_ROWS and not reach.every for shape, reach in pairs)


def base_of(fn: dist.Distribution) -> dist.Distribution:
    """The distribution before any transform, such as the normal behind a log-normal."""
    while isinstance(fn := unwrapped(fn), dist.TransformedDistribution):
        fn = fn.base_dist
    return fn


def _split(site: Message) -> tuple[list[Array], list[Array]]:
    """The arrays behind a site's term: its location, and all the rest."""
    loc = vars(base_of(site["fn"])).get("loc")
    observed = site["value"] if site["is_observed"] else ()
    leaves = jax.tree.leaves((site["fn"], site["scale"], observed))
    traced = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    copies = [loc, vars(unwrapped(site["fn"])).get("loc")]
    is_loc = [any(leaf is copy for copy in copies) for leaf in traced]
    return (
        [leaf for leaf, flag in zip(traced, is_loc, strict=True) if flag],
        [leaf for leaf, flag in zip(traced, is_loc, strict=True) if not flag],
    )
