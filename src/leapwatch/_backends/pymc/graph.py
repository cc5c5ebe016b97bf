"""PyTensor expressions, rewritten as for PyMC's JAX samplers and evaluated on demand.

PyMC would make one function of all the inputs, but a NumPyro model learns its values one site at a
time. Here each operation runs when a site first needs it, so that shared work is still done once.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.mode import JAX
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, clone_replace

from leapwatch._model.source import Place, is_users, line_scope
from leapwatch._types import Array, Program

Known: TypeAlias = MutableMapping[Variable, Array]
# JAX wants the branches of these, or their steps, to agree in dtype.
_CONTROL_FLOW = ("Scan", "IfElse", "LazyIfElse")


class Graph:
    """Expressions of some inputs, with each shared variable replaced by its value in ``data``."""

    def __init__(
        self,
        inputs: Mapping[Variable, tuple[int, ...] | None],
        outputs: Sequence[Variable],
        data: Mapping[Variable, np.ndarray],
        checks_bounds: bool,
    ) -> None:
        # This import sets JAX's precision, so it is made only here, once that is seen to.
        from pytensor.link.jax.dispatch import jax_funcify, jax_typify

        self._funcify = jax_funcify
        # With its own shape, no input is consulted for that of another before it has a value.
        shaped = {v: v.type.clone(shape=shape or v.type.shape)() for v, shape in inputs.items()}
        constants = {v: v.type.make_constant(value) for v, value in data.items()}
        frozen = clone_replace(list(outputs), {**shaped, **constants})
        graph = FunctionGraph(list(shaped.values()), frozen, clone=False)
        # PyTensor 2 would fuse the steps of several sites into one. XLA fuses them again.
        JAX.excluding("fusion").optimizer.rewrite(graph)
        self._own = shaped | dict(zip(outputs, graph.outputs, strict=True))
        self._checks_bounds = checks_bounds
        fixed = (v for v in graph.variables if isinstance(v, Constant))
        self._constants = {v: jax_typify(v.data, variable=v) for v in fixed}
        self._steps: dict[Apply, Program] = {}

    def given(self, variable: Variable, value: Array, known: Known) -> Known:
        """What is known once one more variable is. ``known`` itself stays as it is."""
        return ChainMap({self._own[variable]: value}, known)

    def get(self, variable: Variable, known: Known) -> Array | None:
        return known.get(self._own[variable])

    def set(self, variable: Variable, value: Array, known: Known) -> None:
        known[self._own[variable]] = value

    def value(self, variable: Variable, known: Known) -> jax.Array:
        """Evaluate an output. Every step on the way is added to ``known``."""
        every = ChainMap(known, self._constants)
        pending = [wanted := self._own[variable]]
        while pending:
            if pending[-1] in every:
                pending.pop()
                continue
            node = pending[-1].owner
            if missing := [v for v in node.inputs if v not in every]:
                pending += missing
                continue
            arguments = [every[v] for v in node.inputs]
            if type(node.op).__name__ in _CONTROL_FLOW:
                arguments = list(map(_as_declared, node.inputs, arguments))
            try:
                results = self._step(node)(*arguments)
            except (
                NotImplementedError,
                jax.errors.JAXTypeError,
                jax.errors.JAXIndexError,
            ) as error:
                place = declared_at(node.outputs[0])
                where = f", at {place.location}," if place else ""
                # PyTensor's reason may name a package to install, or only repeat the operation.
                reason = str(error).partition("\n")[0].rstrip(".")
                because = "" if str(node.op) in reason else f" ({reason})"
                raise NotImplementedError(f"{node.op}{where} has no JAX form{because}.") from error
            results = results if len(node.outputs) > 1 else [results]
            known.update(zip(node.outputs, results, strict=True))
        return jnp.asarray(every[wanted])

    def _step(self, node: Apply) -> Program:
        if node not in self._steps:
            if isinstance(node.op, CheckParameterValue) and self._checks_bounds:
                step = _checked if node.op.can_be_replaced_by_ninf else lambda value, *_: value
            else:
                # The constants inside a scan or a branch must outlast the trace that is under way.
                with jax.ensure_compile_time_eval():
                    step = self._funcify(node.op, node=node, storage_map={})
            place = declared_at(node.outputs[0])
            self._steps[node] = jax.named_scope(line_scope(place))(step) if place else step
        return self._steps[node]


def _as_declared(variable: Variable, value: Array) -> Array:
    """Where JAX works in float64, so do the values that a float32 model is given."""
    is_single = getattr(variable, "dtype", None) == "float32"
    return jnp.asarray(value, "float32") if is_single else value


def _checked(log_prob: Array, *conditions: Array) -> Array:
    """A parameter out of bounds has no density. A NaN stays, so that it can be traced."""
    valid = jnp.all(jnp.array([jnp.all(condition) for condition in conditions]))
    return log_prob + jnp.where(valid, 0.0, -jnp.inf)


def declared_at(variable: Variable) -> Place | None:
    """The user's line behind a variable, if PyTensor has it on record."""
    stacks = getattr(variable.tag, "trace", ())
    frames = (frame for stack in stacks for frame in reversed(stack))
    return next((Place.at(file, line) for file, line, *_ in frames if is_users(file)), None)
