"""What a PyMC model declares: for each variable, the expressions that make a site of it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpyro.distributions as dist
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType

from leapwatch._backends.pymc.graph import declared_at
from leapwatch._backends.pymc.snapshot import Snapshot
from leapwatch._model.source import Place

# These priors have the same parameters in NumPyro, whose reparameterisers need its own classes.
_LOCATION_SCALE = {
    "Cauchy": dist.Cauchy,
    "Laplace": dist.Laplace,
    "Logistic": dist.Logistic,
    "LogNormal": dist.LogNormal,
    "Normal": dist.Normal,
    "StudentT": dist.StudentT,
}


@dataclass
class Declared:
    """A variable of the model. Every expression is in terms of PyMC's unconstrained values.

    Attributes:
        value: In its own units; for a potential, its term.
        term: Its log-density, without the Jacobian.
        parameters: What the term takes from other variables, or all that ``native`` takes.
        native: NumPyro's class for its distribution, if that stands in for ``term``.
        unconstrained: The input that the sampler moves.
        constrained: An input in the variable's own units, which ``forward`` maps to that.
    """

    name: str
    role: Literal["free", "observed", "potential", "deterministic"]
    place: Place | None
    value: Variable
    family: str | None = None
    term: Variable | None = None
    parameters: list[Variable] = field(default_factory=list)
    native: type[dist.Distribution] | None = None
    unconstrained: Variable | None = None
    constrained: Variable | None = None
    forward: Variable | None = None
    log_jacobian: Variable | None = None

    @property
    def outputs(self) -> list[Variable]:
        every = [self.value, self.term, self.forward, self.log_jacobian, *self.parameters]
        return [expression for expression in every if expression is not None]


def read_variables(snapshot: Snapshot) -> list[Declared]:
    """Free variables come first, each after those that it depends on."""
    model, shifts = snapshot.model, snapshot.shifts
    # PyMC 5's sample_posterior_predictive leaves each observed variable listed twice.
    observed = dict.fromkeys(model.observed_RVs)
    random = [*sorted(model.free_RVs, key=lambda rv: rv.name in shifts), *observed]
    terms = model.logp([*random, *model.potentials], jacobian=False, sum=False)
    found = [
        _random(model, rv, term, shifts.get(rv.name))
        for rv, term in zip(random, terms, strict=False)
    ]
    found += [
        Declared(v.name, "deterministic", declared_at(v), v)
        for v in model.deterministics
        if v.name not in snapshot.hidden
    ]
    _put_values_in(model, found)
    found += [
        Declared(potential.name, "potential", declared_at(potential), term)
        for potential, term in zip(model.potentials, terms[len(random) :], strict=True)
    ]
    for variable in found:
        if _is_random(variable.outputs):
            raise ValueError(
                f'"{variable.name}" depends on random numbers that are no variable of the model, '
                "as from pm.Minibatch or a bare .dist(). NUTS needs a fixed density: use the whole "
                "data, or give that variable a name."
            )
    return found


def _random(model: pm.Model, rv: Variable, term: Variable, shift: Variable | None) -> Declared:
    value, transform = model.rvs_to_values[rv], model.rvs_to_transforms.get(rv)
    op, is_free = rv.owner.op, rv in model.free_RVs
    # A distribution from pymc.dims wraps the usual one.
    family = type(getattr(op, "core_op", op)).__name__.removesuffix("RV").lstrip("_")
    role: Literal["free", "observed"] = "free" if is_free else "observed"
    # PyTensor records only a few frames. A value is made fewer calls below the user's line.
    place = declared_at(rv) or (None if value in model.data_vars else declared_at(value))
    found = Declared(rv.name, role, place, rv, family)
    found.unconstrained = value if is_free else None
    usual = type(transform) is LogTransform if family == "LogNormal" else transform is None
    is_stock = type(op).__module__.startswith(("pymc.distributions.", "pytensor.tensor."))
    if is_free and usual and is_stock and shift is None and family in _LOCATION_SCALE:
        found.native = _LOCATION_SCALE[family]
        found.parameters = [p.astype(rv.dtype) for p in op.dist_params(rv.owner)]
        return found
    found.term = term
    found.parameters = list(dict.fromkeys(_parameters(rv, set(model.basic_RVs))))
    if transform is None and shift is None:
        return found
    found.constrained = found.forward = rv.type()
    found.log_jacobian = pt.zeros((), rv.dtype)
    if shift is not None:
        found.value, found.forward = rv - shift, found.forward + shift
    if transform is not None:
        found.forward = transform.forward(found.forward, *rv.owner.inputs)
        found.log_jacobian = transform.log_jac_det(value, *rv.owner.inputs)
    return found


def _parameters(rv: Variable, named: Collection[Variable]) -> Iterator[Variable]:
    """Its inputs that vary, and those of nameless distributions in it, such as a mixture's."""
    for each in rv.owner.inputs:
        if not _is_random([each], named):
            if any(v in named for v in ancestors([each], blockers=named)):
                yield each
        elif each.owner:
            yield from _parameters(each, named)


def _is_random(expressions: list[Variable], named: Collection[Variable] = ()) -> bool:
    return any(isinstance(v.type, RandomType) for v in ancestors(expressions, blockers=named))


def _put_values_in(model: pm.Model, variables: list[Declared]) -> None:
    """Replace the random variables in all expressions at once, which keeps what they share."""
    old = [each for v in variables for each in v.outputs if each is not v.term]
    new = dict(zip(old, model.replace_rvs_by_values(old), strict=True))
    for v in variables:
        v.value, v.parameters = new[v.value], [new[each] for each in v.parameters]
        v.forward, v.log_jacobian = new.get(v.forward), new.get(v.log_jacobian)
