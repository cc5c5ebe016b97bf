"""A model at the draws of a run that stored the position of every latent site."""

import math
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_value

from leapwatch._geometry.condition import inflation
from leapwatch._geometry.run import Run
from leapwatch._inspection.likelihood import Likelihood
from leapwatch._inspection.target import Target
from leapwatch._model.layout import spaced
from leapwatch._model.program import compile_quickly
from leapwatch._model.sites import unwrapped
from leapwatch._model.structure import Product
from leapwatch._types import Options, Position

_DRAWS = 200
_SHARES = ("Beta", "Kumaraswamy", "LogitNormal", "Dirichlet")
# With fewer elements, a site is a coefficient or two, and not a set of effects.
_FEWEST_EFFECTS = 3


class ModelAtDraws:
    """``x`` and ``g`` hold some draws and their gradients, by draw and the model's own columns."""

    def __init__(self, target: Target, run: Run) -> None:
        self.target, self._run = target, run
        self.columns = run.layout.columns(list(target.layout.shapes))
        rows = [divmod(i, run.length) for i in spaced(range(run.total), _DRAWS)]
        self.x = np.stack([run.x[row][self.columns] for row in rows])
        self.g = np.stack([run.g[row][self.columns] for row in rows])
        self.draws: list[Position] = list(map(target.layout.split, self.x))

    def size(self, site: str) -> int:
        return len(self.target.layout.ranges[site])

    def inflation(self, site: str) -> float:
        """How many times wider the site is than it would be with the others fixed."""
        return float(np.median(inflation(self._run)[self._run.layout.spans[site]]))

    def start_at(self, position: np.ndarray) -> Options:
        """The fix that starts every chain there."""
        target = self.target
        draw = compile_quickly(target.draw_of)(target.layout.split(position))
        values = {site: np.array(draw[site]) for site in target.layout.shapes}
        return {"init_strategy": init_to_value(values=values)}

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.target, self.draws)

    def could_be_a_scale(self, site: str) -> bool:
        """Whether it is positive, or a log scale. A share or an autocorrelation is neither."""
        own = self.target.sites[site]
        if not own.is_bounded:
            return site in self.target.structure.exponentiated
        if own.interval:
            return own.interval[0] >= 0 and own.interval[1] != 1
        # A translated model does not give its intervals.
        draws = self._run.draws.get(site)
        is_positive = draws is None or bool(np.all(draws[0, :_DRAWS] > 0))
        return is_positive and own.family not in _SHARES

    @cached_property
    def scaled(self) -> list[Product]:
        """Standardised sites that a latent scale multiplies: what non-centring leaves."""
        target, structure = self.target, self.target.structure

        def could_be_non_centred(product: Product) -> bool:
            site, scale = product.site, product.by
            is_noise = not structure.inputs[site].every and not target.sites[site].is_bounded
            fits = self.size(scale) == 1 or product.size == self.size(site)
            is_many = self.size(site) >= _FEWEST_EFFECTS
            return is_many and is_noise and fits and self.could_be_a_scale(scale)

        products = list(filter(could_be_non_centred, structure.products))

        def is_standard(position: Position) -> dict[str, jax.Array]:
            trace = target.sample_sites(position)
            priors = {p.site: unwrapped(trace[p.site]["fn"]) for p in products}
            return {
                site: jnp.all(getattr(fn, "loc", 1) == 0) & jnp.all(getattr(fn, "scale", 0) == 1)
                for site, fn in priors.items()
            }

        standard = compile_quickly(is_standard)(self.draws[0]) if products else {}
        return [product for product in products if standard[product.site]]

    def is_only_scaled(self, site: str) -> bool:
        """Whether it is standard noise that meets no other site but as a plain product."""
        own = [product for product in self.target.structure.products if product.site == site]
        return any(p.site == site for p in self.scaled) and all(p.is_direct for p in own)

    @cached_property
    def effects(self) -> list[str]:
        """The sites whose spread is itself a parameter, whether they are centred or not."""
        structure, standardised = self.target.structure, {p.site for p in self.scaled}
        return [s for s in structure.latent if s in standardised or structure.scales[s]]

    @cached_property
    def observations(self) -> int:
        """How many values the likelihood scores."""
        shapes = (self.target.sites[name].shape for name in self.target.structure.observed)
        return sum(map(math.prod, shapes))
