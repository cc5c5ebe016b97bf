"""Runs a traced program one operation at a time, and knows which values come from data alone."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from leapwatch._compat.jax import CALLS, FACTORISATIONS, called, evaluate
from leapwatch._model.program import feeding
from leapwatch._model.source import Place, place_of
from leapwatch._types import Array

LOOPS = {"scan", "while"}

Variables = dict[Var, Any]


class Operand(NamedTuple):
    """``is_constant`` says that no parameter reaches it."""

    array: Any
    is_constant: bool


# An operation's outputs, or None to let it run as it stands.
Rule = Callable[[JaxprEqn, list[Operand], Place | None], Sequence[Array] | None]


class Interpreter(NamedTuple):
    """Offers each operation to ``rule``. Where that declines a call, it steps into the call."""

    rule: Rule
    calls: Collection[str] = CALLS
    locate: Callable[[JaxprEqn], Place | None] = place_of

    def run(
        self, program: Any, given: Sequence[Operand], outer: Place | None = None
    ) -> list[Operand]:
        constants = [Operand(each, True) for each in getattr(program, "consts", ())]
        return self.run_with(getattr(program, "jaxpr", program), [*constants, *given], outer)

    def run_with(
        self, jaxpr: Jaxpr, given: Sequence[Operand], outer: Place | None = None
    ) -> list[Operand]:
        """``given`` starts with the program's constants."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def operands(atoms: Sequence[Any]) -> list[Operand]:
            return [Operand(a.val, True) if isinstance(a, Literal) else known[a] for a in atoms]

        for equation in feeding(jaxpr.eqns, jaxpr.outvars):
            place = self.locate(equation) or outer
            outputs = self._apply(equation, operands(equation.invars), place)
            known.update(zip(equation.outvars, outputs, strict=True))
        return operands(jaxpr.outvars)

    def _apply(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> list[Operand]:
        outputs = self.rule(equation, inputs, place)
        if outputs is None and equation.primitive.name in self.calls:
            return self.run(called(equation), inputs, place)
        if outputs is None:
            outputs = evaluate(equation, arrays(inputs))
        is_constant = are_constant(inputs)
        return [Operand(output, is_constant) for output in outputs]


def arrays(operands: Iterable[Operand]) -> list[Any]:
    return [operand.array for operand in operands]


def are_constant(operands: Iterable[Operand]) -> bool:
    return all(operand.is_constant for operand in operands)


class Staged(NamedTuple):
    """A program's operations, in two parts that can run at different times.

    Attributes:
        handed_on: The variables that ``early`` makes, and that ``late`` or the outputs need.
    """

    early: list[JaxprEqn]
    late: list[JaxprEqn]
    handed_on: list[Var]

    @classmethod
    def of(cls, jaxpr: Jaxpr, early: Sequence[JaxprEqn]) -> "Staged":
        taken = set(map(id, early))
        late = [each for each in feeding(jaxpr.eqns, jaxpr.outvars) if id(each) not in taken]
        used = [*jaxpr.outvars, *(atom for equation in late for atom in equation.invars)]
        needed = {atom for atom in used if isinstance(atom, Var)}
        made = (variable for equation in early for variable in equation.outvars)
        return cls(list(early), late, [variable for variable in made if variable in needed])


def computable(jaxpr: Jaxpr, given: Iterable[Var]) -> list[JaxprEqn]:
    """The operations that need only the program's constants and these inputs."""
    known, found = {*jaxpr.constvars, *given}, []
    for equation in feeding(jaxpr.eqns, jaxpr.outvars):
        is_ready = all(isinstance(atom, Literal) or atom in known for atom in equation.invars)
        if is_ready and not equation.effects:
            known.update(equation.outvars)
            found.append(equation)
    return found


def execute(equations: Sequence[JaxprEqn], known: Variables, wanted: Sequence[Any]) -> list[Any]:
    """The values of ``wanted``, after these operations have run on what is known."""
    known = dict(known)

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for equation in equations:
        known.update(zip(equation.outvars, evaluate(equation, read(equation.invars)), strict=True))
    return read(wanted)


def rough_work(equation: Any) -> float:
    """A count of arithmetic that is only good for deciding what is worth timing."""
    name = equation.primitive.name
    shapes = [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]
    largest = max(map(math.prod, shapes), default=0)
    if name in LOOPS:
        return math.inf
    if name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        return math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted)
    if name in FACTORISATIONS:
        return math.prod(shapes[-1 if name == "triangular_solve" else 0]) * shapes[0][-1]
    return largest
