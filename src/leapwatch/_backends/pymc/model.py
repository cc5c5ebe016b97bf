"""The NumPyro model that stands for a PyMC model: one site for each of its variables."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger
from pytensor.graph import Variable

from leapwatch._backends.pymc.distributions import NO_DRAWS, Map, PymcTransform, Term
from leapwatch._backends.pymc.evaluate import plain_python
from leapwatch._backends.pymc.graph import Graph, Known
from leapwatch._backends.pymc.settings import borrowed_jax_forms, prepare_jax
from leapwatch._backends.pymc.snapshot import Snapshot
from leapwatch._backends.pymc.variables import Declared, read_variables
from leapwatch._model.annotations import Annotations
from leapwatch._model.translated import Declaration, Translated, precision_of
from leapwatch._pickles import stored
from leapwatch._types import Array, Index, Message, Options

# PyMC keeps no list of supports. These let `check` name an observation that is out of place.
_SUPPORTS = {
    family: support
    for families, support in (
        ("Bernoulli", constraints.boolean),
        ("Beta Kumaraswamy", constraints.unit_interval),
        ("BetaBinomial Binomial Categorical NegBinomial Poisson", constraints.nonnegative_integer),
        ("Exponential Gamma HalfNormal InvGamma LogNormal Wald Weibull", constraints.nonnegative),
    )
    for family in families.split()
}


@stored
class PymcModel(Translated):
    """What `from_pymc` gives. It is translated again whenever its data have changed."""

    def __init__(self, library: str, snapshot: Snapshot, follows_data: bool = True) -> None:
        self._describe(library, snapshot, follows_data)
        prepare_jax(self.is_double)
        self._translate(snapshot)

    @classmethod
    def confined(cls, library: str, snapshot: Snapshot) -> Self:
        """A model that leaves JAX's settings alone, and so works only under `precision_of`."""
        model = object.__new__(cls)
        model._describe(library, snapshot, follows_data=False)
        with borrowed_jax_forms(), precision_of(model):
            model._translate(snapshot)
        return model

    def _describe(self, library: str, snapshot: Snapshot, follows_data: bool) -> None:
        snapshot.require_continuous()
        self.library, self._follows_data = library, follows_data
        self.__name__ = snapshot.model.name or "model"
        self.is_double = any(start.dtype == "float64" for start in snapshot.starts.values())

    def __call__(self, *, leapwatch_data: "PymcModel | None" = None) -> None:
        self._require_precision()
        (leapwatch_data or self)._current().run()

    @property
    def annotations(self) -> Annotations:
        return self._current().snapshot.annotations

    def with_data_fixed(self) -> Self:
        self._current()
        fixed = object.__new__(type(self))
        vars(fixed).update(vars(self), _follows_data=False)
        return fixed

    def __repr__(self) -> str:
        free = list(self._translation.snapshot.starts)
        return f"<NumPyro model from PyMC, with free variables {free}>"

    def __getstate__(self) -> Options:
        # The translation is made again on loading.
        return {"library": self.library, "snapshot": self._current().snapshot.dumps()}

    def __setstate__(self, state: Options) -> None:
        PymcModel.__init__(self, state["library"], Snapshot.loads(state["snapshot"]), False)

    def _current(self) -> "_Translation":
        if self._follows_data and self._translation.is_stale:
            self._translate(self._translation.snapshot.renewed())
        return self._translation

    def _translate(self, snapshot: Snapshot) -> None:
        self._require_precision()
        self._translation = _Translation(snapshot)

    def _require_precision(self) -> None:
        if self.is_double and jnp.result_type(float) != jnp.float64:
            raise RuntimeError(
                "This PyMC model works in float64, but JAX has been set back to float32. Call "
                'numpyro.enable_x64(), or build the model with pytensor.config.floatX = "float32".'
            )


class _Translation:
    """The model with one set of data."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._labels = dict(snapshot.model.coords)
        # New data may first be seen in mid-trace, and the constants must outlast that trace.
        with plain_python(), jax.ensure_compile_time_eval():
            self._variables = read_variables(snapshot)
            outputs = [each for variable in self._variables for each in variable.outputs]
            self.snapshot = snapshot.with_data_of(outputs)
            self._graph = self._graph_of(outputs)
        self._shapes: dict[Variable, Index] = {}
        jax.eval_shape(self._try_out, snapshot.starts)
        self._notes = {
            v.name: {
                "declaration": Declaration(v.family, v.place, snapshot.starts.get(v.name)),
                "event_dims": snapshot.annotations.dims.get(v.name, []),
            }
            for v in self._variables
        }

    @property
    def is_stale(self) -> bool:
        return self.snapshot.is_stale or self._labels != self.snapshot.model.coords

    def run(self) -> None:
        # Predictive masks the whole model, and would return the observations as its prediction.
        if numpyro.get_mask() is False:
            raise NotImplementedError(NO_DRAWS)
        known: Known = {}
        with _Annotate(self._notes):
            for variable in self._variables:
                if variable.role == "free":
                    self._sample(variable, known)
                    continue
                value = self._graph.value(variable.value, known)
                if variable.role == "observed":
                    numpyro.sample(
                        variable.name, self._likelihood(variable, value, known), obs=value
                    )
                elif variable.role == "potential":
                    numpyro.factor(variable.name, value)
                else:
                    numpyro.deterministic(variable.name, value)

    def _graph_of(self, outputs: list[Variable]) -> Graph:
        model, data, starts, *_ = self.snapshot
        free = [v for v in self._variables if v.role == "free"]
        inputs: dict[Variable, Index | None] = {v.unconstrained: starts[v.name].shape for v in free}
        inputs |= {v.constrained: None for v in free if v.constrained is not None}
        return Graph(inputs, outputs, data, model.check_bounds)

    def _try_out(self, position: Mapping[str, Array]) -> None:
        """Trace every expression, to learn its shape and to refuse now what would fail later."""
        graph = self._graph
        known: Known = {}
        for v in self._variables:
            try:
                if v.role == "free":
                    graph.set(v.unconstrained, position[v.name], known)
                if v.constrained is not None:
                    graph.set(v.constrained, graph.value(v.value, known), known)
                self._shapes |= {each: graph.value(each, known).shape for each in v.outputs}
            except NotImplementedError as error:
                raise ValueError(
                    f'"{v.name}" cannot be translated. {error} Write it with other operations, or '
                    "register a form with pytensor.link.jax.dispatch.jax_funcify."
                ) from error

    def _sample(self, variable: Declared, known: Known) -> None:
        prior = self._prior(variable, known)
        value = numpyro.sample(variable.name, prior)
        self._graph.set(variable.unconstrained, biject_to(prior.support).inv(value), known)
        self._graph.set(variable.value, value, known)

    def _prior(self, variable: Declared, known: Known) -> dist.Distribution:
        graph, shape = self._graph, self._shapes[variable.value]
        parameters = [graph.value(each, known) for each in variable.parameters]
        if variable.native:
            return variable.native(*parameters, validate_args=False).expand(shape)

        # A transform may be called after the run, when `known` holds this variable's own value.
        before = dict(known)

        def through(source: Variable, output: Variable, value: Array) -> jax.Array:
            return graph.value(output, graph.given(source, value, before))

        def from_unconstrained(output: Variable) -> Map:
            return partial(through, variable.unconstrained, output)

        batch, event = self._split_shape(variable)
        depth = len(event)
        support = _real(depth)
        if variable.constrained is not None:
            support = PymcTransform(
                from_unconstrained(variable.value),
                partial(through, variable.constrained, variable.forward),
                from_unconstrained(variable.log_jacobian),
                (self.snapshot.starts[variable.name].shape, shape),
                depth,
            ).codomain

        def log_prob(value: Array) -> jax.Array:
            if value is graph.get(variable.value, known):
                return graph.value(variable.term, known)
            return from_unconstrained(variable.term)(biject_to(support).inv(value))

        return Term(log_prob, parameters, support, batch, event)

    def _likelihood(self, variable: Declared, data: jax.Array, known: Known) -> Term:
        def log_prob(value: Array) -> jax.Array:
            if value is not data:
                raise ValueError(
                    f'The observations of "{variable.name}" are fixed. Change them in the PyMC '
                    "model, with pm.set_data."
                )
            return self._graph.value(variable.term, known)

        batch, event = self._split_shape(variable)
        parameters = [self._graph.value(each, known) for each in variable.parameters]
        support = _SUPPORTS.get(variable.family or "", _real(len(event)))
        return Term(log_prob, parameters, support, batch, event)

    def _split_shape(self, variable: Declared) -> tuple[Index, Index]:
        """Its batch and event shapes.

        The two parts of a partly observed vector have terms that match neither's elements, so each
        counts as one event.
        """
        shape, batch = self._shapes[variable.value], self._shapes[variable.term]
        return (batch, shape[len(batch) :]) if shape[: len(batch)] == batch else ((), shape)


def _real(depth: int) -> constraints.Constraint:
    return constraints.independent(constraints.real, depth) if depth else constraints.real


class _Annotate(Messenger):
    """Adds to each site's ``infer``, which `numpyro.deterministic` has no argument for."""

    def __init__(self, notes: Mapping[str, Options]) -> None:
        super().__init__()
        self._notes = notes

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self._notes:
            msg["infer"] = {**msg.get("infer", {}), **self._notes[msg["name"]]}
