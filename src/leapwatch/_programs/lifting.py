"""Takes a program's data and numbers out of it, so that what is left serves any others.

A compiler that sees the data works out once whatever depends on them alone. To lose none of that,
such steps become a program of their own, whose results are arguments too.
"""

import hashlib
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from leapwatch._compat.jax import called, scan_sizes
from leapwatch._model.source import Place, place_of
from leapwatch._model.trees import is_key
from leapwatch._programs.labels import Unshareable, label_of, literal_of, require_plain
from leapwatch._programs.steps import Routine, Step, Value, pruned

# XLA has a far quicker form for each of these powers.
_QUICK_POWERS = (-1, -0.5, 0.5, 1, 2, 3)
# Derivatives are full of arrays that are filled or padded with zeros, which XLA removes.
_FILLING = ("pad", "broadcast_in_dim")
# A result that is larger than its data is kept only up to this many elements.
_MOST_GROWN = 4_000_000
# Names for ``jax.named_scope``, of which the innermost counts. A sampler's own numbers never
# change, and it compiles sooner with them in sight.
OWN_NUMBERS, USERS_NUMBERS = "leapwatch_own_numbers", "leapwatch_users_numbers"


class Lifted(NamedTuple):
    """A program in two parts, neither of which holds any data.

    Attributes:
        once: From constants, to what depends on them alone.
        main: From the program's own arguments, and then constants and the results of ``once``.
    """

    once: Routine
    main: Routine


def lift(program: ClosedJaxpr, platform: str, folds: bool) -> Lifted:
    """Unless it ``folds``, all of the steps stay in the main part."""
    reader, steps = _Reader(platform, folds), list[Step]()
    arguments = [_variable(var.aval) for var in program.jaxpr.invars]
    outputs = reader.read(program, arguments, steps, _Origin())
    used: dict[Value, None] = {}
    main = pruned(Routine((), steps, outputs), used)
    given = [value for value in used if _is_whole(value) and not value.is_fixed]
    needed: dict[Value, None] = {}
    once = pruned(Routine((), reader.once, [x for x in given if x.data is None]), needed)
    constants = [value for value in needed if value.data is not None]
    return Lifted(once._replace(inputs=constants), main._replace(inputs=[*arguments, *given]))


class _Origin(NamedTuple):
    """The user's line that made an operation, and whether it is under `OWN_NUMBERS`."""

    place: Place | None = None
    is_own: bool = False

    def of(self, equation: JaxprEqn) -> "_Origin":
        """For an operation inside one of this origin."""
        scopes = str(equation.source_info.name_stack)
        own, users = scopes.rfind(OWN_NUMBERS), scopes.rfind(USERS_NUMBERS)
        is_own = self.is_own if own == users else own > users
        return _Origin(None if is_own else place_of(equation) or self.place, is_own)


class _Reader:
    """Reads calls in place, and sets aside in ``once`` each step that needs no argument."""

    def __init__(self, platform: str, folds: bool) -> None:
        self._platform, self._folds = platform, folds
        self.once: list[Step] = []
        # A loop runs the model several times. Its work is shared only if its constants are.
        self._constants: dict[Hashable, Value] = {}
        self._folded: dict[Hashable, Sequence[Value]] = {}

    def read(
        self, closed: Any, inputs: Sequence[Value], steps: list[Step], outer: _Origin
    ) -> list[Value]:
        """Add the program's steps to ``steps``, and give its outputs."""
        program = getattr(closed, "jaxpr", closed)
        known = dict(zip(program.invars, inputs, strict=True))
        for var, data in zip(program.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = self._constant(data, var.aval, None)

        def value_of(atom: Any, origin: _Origin, use: Hashable) -> Value:
            if not isinstance(atom, Literal):
                return known[atom]
            if origin.is_own and not np.ndim(atom.val):
                return Value(atom.aval, literal_of(atom), None, True)
            return self._constant(atom.val, atom.aval, origin.place and (origin.place, use))

        for equation in program.eqns:
            origin = outer.of(equation)
            given = [
                value_of(atom, origin, (equation.primitive, i))
                for i, atom in enumerate(equation.invars)
            ]
            made = self._operation(equation, given, steps, origin)
            known.update(zip(equation.outvars, made, strict=True))
        return [value_of(atom, outer, i) for i, atom in enumerate(program.outvars)]

    def _operation(
        self, equation: JaxprEqn, given: list[Value], steps: list[Step], origin: _Origin
    ) -> Sequence[Value]:
        require_plain(equation)
        name, params = equation.primitive.name, equation.params
        # A derivative's rule is of no more use by now.
        if body := called(equation):
            return self.read(body, given, steps, origin)
        if name == "cond" and (platforms := params.get("branches_platforms")):
            branch = next(i for i, own in enumerate(platforms) if not own or self._platform in own)
            return self.read(params["branches"][branch], given[1:], steps, origin)
        if name == "convert_element_type" and given[0].aval.dtype == params["new_dtype"]:
            return given
        outputs = [_variable(var.aval) for var in equation.outvars]
        if name in ("cond", "while", "scan"):
            steps.append(self._control(equation, given, outputs, origin))
            return outputs
        step = Step(equation, label_of(equation), _with_fixed(name, given), outputs)
        if self._folds and not origin.is_own and all(value.freedom is not None for value in given):
            return self._fold(step, steps)
        steps.append(step)
        return outputs

    def _fold(self, step: Step, steps: list[Step]) -> Sequence[Value]:
        """A broadcast is quicker to make again than to read, so it stays among the steps too."""
        key = (step.label, *step.inputs)
        each = [value.freedom or 1 for value in step.inputs]
        for value in step.outputs:
            size = math.prod(value.aval.shape)
            freedom = math.prod(each) if size <= _MOST_GROWN else sum(each)
            # A step is in one part or the other, with all of its results.
            value.freedom = size if len(step.outputs) > 1 else min(freedom, size)
        is_whole = all(map(_is_whole, step.outputs))
        if key not in self._folded:
            self._folded[key] = step.outputs
            self.once.append(step)
        step = step._replace(outputs=self._folded[key])
        if not is_whole:
            steps.append(step)
        return step.outputs

    def _control(
        self, equation: JaxprEqn, given: list[Value], outputs: list[Value], origin: _Origin
    ) -> Step:
        """A loop's or a branch's bodies use what does not change directly, and not as inputs."""
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            bodies = [self._body(branch, given[1:], origin) for branch in params["branches"]]
            return Step(equation, name, given[:1], outputs, bodies)
        if name == "scan":
            fixed, carried = scan_sizes(equation)
            label = f"scan {carried} {params['length']} {params['reverse']} {params['unroll']}"
            body = self._body(params["jaxpr"], given[:fixed], origin)
            return Step(equation, label, given[fixed:], outputs, [body])
        first = params["cond_nconsts"]
        fixed = first + params["body_nconsts"]
        test = self._body(params["cond_jaxpr"], given[:first], origin)
        body = self._body(params["body_jaxpr"], given[first:fixed], origin)
        return Step(equation, name, given[fixed:], outputs, [test, body])

    def _body(self, closed: Any, fixed: list[Value], origin: _Origin) -> Routine:
        inputs = [_variable(var.aval) for var in closed.jaxpr.invars[len(fixed) :]]
        steps: list[Step] = []
        return Routine(inputs, steps, self.read(closed, [*fixed, *inputs], steps, origin))

    def _constant(self, data: Any, aval: Any, origin: Hashable) -> Value:
        """Equal numbers are one only if they have one ``origin``, so that an edit parts none."""
        value = _variable(aval)
        value.freedom = size = math.prod(aval.shape)
        if isinstance(data, jax.Array) and (size > 1 or is_key(data)):
            if len(data.sharding.device_set) > 1:
                raise Unshareable("its data are spread over several devices")
            value.data = data
            return self._constants.setdefault(id(data), value)
        value.data = host = np.asarray(data, aval.dtype, order="C")
        if size > 1:
            origin = hashlib.sha256(host.reshape(-1).view(np.uint8).data).digest()
        else:
            # These are indices, flags and the marks of what is out of bounds.
            is_plain = not jnp.issubdtype(aval.dtype, jnp.inexact) or not np.isfinite(host).all()
            value.is_fixed = is_plain and not aval.shape
            origin = origin and (origin, host.tobytes())
        if not origin:
            return value
        return self._constants.setdefault((origin, aval.dtype, aval.shape), value)


def _variable(aval: Any) -> Value:
    dtype = getattr(aval, "dtype", None)
    if dtype is None or jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype:
        raise Unshareable(f"it has a value of the type {aval}")
    return Value(aval)


def _is_whole(value: Value) -> bool:
    """Whether it needs no argument, and is no larger than the numbers that determine it."""
    return value.freedom == math.prod(value.aval.shape)


def _with_fixed(name: str, inputs: list[Value]) -> list[Value]:
    """With the last input fixed, where that lets the compiler do much less."""
    wanted = _QUICK_POWERS if name == "pow" else (0,) if name in _FILLING else ()
    if not (wanted and isinstance(data := inputs[-1].data, np.ndarray) and data.size == 1):
        return inputs
    return [*inputs[:-1], Value(inputs[-1].aval, data, 1, True)] if data in wanted else inputs
