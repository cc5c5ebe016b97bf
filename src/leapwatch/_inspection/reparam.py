"""Changes of variables that non-centre a site, and the proof that they keep the posterior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam, Reparam, TransformReparam

from leapwatch._model.model import Model
from leapwatch._model.program import compile_quickly
from leapwatch._model.sites import unwrapped
from leapwatch._pickles import stored
from leapwatch._report.phrases import code
from leapwatch._types import Position

# Past this size the Jacobian is not formed, and is only checked to be the same at two points.
_MOST_FOR_JACOBIAN = 400
_MOST_PRINTED = 30


@stored
class Standardise(Reparam):
    """Samples a multivariate normal or a Gaussian random walk as standard noise."""

    def __call__(self, name: str, fn: dist.Distribution, obs: object) -> tuple[None, jax.Array]:
        inner, noise = unwrapped(fn), dist.Normal().expand(fn.shape()).to_event(fn.event_dim)
        z = numpyro.sample(f"{name}_decentered", noise)
        if isinstance(inner, dist.GaussianRandomWalk):
            return None, jnp.expand_dims(inner.scale, -1) * jnp.cumsum(z, axis=-1)
        return None, inner.loc + jnp.einsum("...ij,...j->...i", inner.scale_tril, z)

    def __repr__(self) -> str:
        return "Standardise()"


@dataclass(frozen=True)
class NonCentring:
    """One site of a model, written in units of its own prior.

    Attributes:
        base: The site that takes a ``LocScaleReparam``, if any: this one, or the normal behind it.
        shape_params: What that has to pass on, such as a Student's ``df``.
        others: The rest of the configuration.
    """

    model: Model
    site: str
    base: str | None
    shape_params: list[str]
    others: Mapping[str, Reparam]

    @classmethod
    def of(cls, model: Model, site: str, position: Position) -> "NonCentring | None":
        """``None`` unless there is one that traces and is shown to keep the posterior."""
        found: list[NonCentring] = []
        try:
            jax.eval_shape(lambda z: found.extend(_for(model, site, z)), position)
            return next((each for each in found if each.keeps_posterior(position)), None)
        except Exception:
            # The user's own code runs here, with a site changed under it, so any error can come.
            # The finding then says that no ready change of variables fits.
            return None

    def config(self, centred: float | np.ndarray = 0) -> dict[str, Reparam]:
        own = {self.base: LocScaleReparam(centred, self.shape_params)} if self.base else {}
        return {**self.others, **own}

    def source(self, centred: float | np.ndarray) -> dict[str, str] | None:
        """The configuration as code, if that needs only NumPyro and is short."""
        if np.size(centred) > _MOST_PRINTED or any(
            isinstance(x, Standardise) for x in self.others.values()
        ):
            return None
        text = dict.fromkeys(self.others, "TransformReparam()")
        if self.base:
            degree = f"np.array({centred.tolist()})" if isinstance(centred, np.ndarray) else "0"
            arguments = f"{degree}, {self.shape_params}" if self.shape_params else degree
            text[self.base] = f"LocScaleReparam({arguments})"
        return text

    def map_from(self, position: Position) -> Callable[[jax.Array], jax.Array]:
        """From standardised values to the site's unconstrained ones, with the other sites fixed."""
        changed, name = self._changed
        rest = {site: value for site, value in position.items() if site != self.site}
        return lambda z: self.model.position_of(changed.draw_of({**rest, name: z}))[self.site]

    @cached_property
    def _changed(self) -> tuple[Model, str]:
        model = self.model
        changed = Model(handlers.reparam(model.fn, self.config()), model.args, model.kwargs)
        (name,) = changed.survey.layout.shapes.keys() - model.survey.layout.shapes.keys()
        return changed, name

    def keeps_posterior(self, position: Position) -> bool:
        (changed, name), shape = self._changed, np.shape(position[self.site])
        new, old = changed.density, self.model.density

        def sides(z: jax.Array, position: Position) -> tuple[jax.Array, jax.Array]:
            to_old = self.map_from(position)
            rest = {site: value for site, value in position.items() if site != self.site}
            volume = 0.0
            if z.size <= _MOST_FOR_JACOBIAN:
                volume = jnp.linalg.slogdet(jax.jacfwd(to_old)(z).reshape(z.size, z.size))[1]
            return new({**rest, name: z}), old({**rest, self.site: to_old(z)}) + volume

        compiled, rng = compile_quickly(sides), np.random.default_rng(0)
        points = rng.uniform(-0.5, 0.5, (2, *shape)).astype(self.model.survey.dtype)
        ours, theirs = np.array([compiled(z, position) for z in points], float).T
        gaps = ours - theirs if points[0].size <= _MOST_FOR_JACOBIAN else np.diff(ours - theirs)
        return bool(np.all(np.abs(gaps) <= 0.02 + 1e-4 * np.abs(ours).max()))


def _for(model: Model, site: str, position: Position) -> list[NonCentring]:
    fn = unwrapped(model.sample_sites(position)[site]["fn"])
    if isinstance(fn, dist.MultivariateNormal | dist.GaussianRandomWalk):
        return [NonCentring(model, site, None, [], {site: Standardise()})]
    name, others = site, {}
    if isinstance(fn, dist.TransformedDistribution):
        name, others, fn = f"{site}_base", {site: TransformReparam()}, unwrapped(fn.base_dist)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(fn)):
            return [NonCentring(model, site, None, [], others)]
    if not {"loc", "scale"} <= fn.arg_constraints.keys():
        return []
    return [
        NonCentring(model, site, name, sorted(fn.arg_constraints.keys() - {"loc", "scale"}), others)
    ]


def as_code(sources: list[dict[str, str] | None]) -> str:
    """Statements that apply these configurations, with their imports."""
    first = "from numpyro.handlers import reparam"
    if None in sources:
        return code(first, "model = reparam(model, finding.reparam)")
    text = ", ".join(f"{k!r}: {v}" for source in sources for k, v in (source or {}).items())
    used = [name for name in ("LocScaleReparam", "TransformReparam") if f": {name}(" in text]
    imports = ["import numpy as np"] if "(np.array(" in text else []
    imports += [first, f"from numpyro.infer.reparam import {', '.join(used)}"]
    return code(*imports, f"model = reparam(model, {{{text}}})")
