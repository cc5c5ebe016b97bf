"""`wrong-gradient`: a derivative that finite differences contradict."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from leapwatch._compat.jax import enable_x64
from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import Outcome, outcome_of
from leapwatch._inspection.differences import Mismatch, mismatch
from leapwatch._inspection.elements import element
from leapwatch._inspection.inspection import Inspection
from leapwatch._inspection.target import Point, Target
from leapwatch._model.flow import Reach, follow
from leapwatch._model.layout import spaced
from leapwatch._model.program import operations
from leapwatch._model.source import Place, place_of
from leapwatch._report.phrases import quoted
from leapwatch._report.report import Finding, Kind

_POINTS = 8
_DIRECTIONS = 32
_SUSPECTS = {
    "stop_gradient": "Remove stop_gradient: NUTS needs the derivative of the whole density.",
    "custom_jvp_call": "Correct that custom_jvp rule; jax.test_util.check_grads tests one.",
    "custom_vjp_call": "Correct that custom_vjp rule, or tighten the tolerances if it is a solver.",
    **dict.fromkeys(("round", "floor", "ceil"), "Rounding has no slope: use a smooth function."),
}


def detect(evidence: Evidence) -> Outcome:
    model = evidence.model
    found = wrong_gradient(model, model.smooth)
    if evidence.stage is Stage.CHECK:
        # The user's own points may lie below those that a sampler would meet.
        found = found or wrong_gradient(model, model.given)
    return outcome_of(found)


def wrong_gradient(model: Inspection, points: Sequence[Point]) -> Finding | None:
    """Test each coordinate of a small model, and random directions in each site of a large one."""
    target, rng = model.target, model.rng
    if not (points := spaced([point for point in points if point.smooth], _POINTS)):
        return None
    tester = _Tester(target, points, rng)
    spans = [tester.narrow(span) for span in _blocks(target) if tester.failures(span)]
    if not spans:
        return None
    # Sites upstream of one faulty rule all disagree: the last is nearest to it.
    sites = tuple(dict.fromkeys(target.layout.owners[span[0]] for span in reversed(spans)))
    own = [span for span in spans if target.layout.owners[span[0]] == sites[0]]
    unknown = "The cause is unknown. It may be rounding: float64 could not be tried."
    if exact := target.in_float64:
        with enable_x64(True):
            again = _Tester(exact, [exact.at(point.position) for point in points], rng)
            if not any(map(again.failures, spans)):
                return None  # The gap is rounding: see `precision`.
        unknown = "They do so in float64 too. The cause is unknown."
    cause = _suspect(model, sites[0], points[0].position) or unknown
    failures = tester.failures(own[0])
    factor = np.median([np.divide(*failure) for failure in failures]) + 0
    index = target.layout.locate(own[0][0])[1] if len(own) == len(own[0]) == 1 else None
    how = "disagree in a random direction" if len(own[0]) > 1 else "disagree"
    message = (
        f"The gradient is wrong at {element(sites[0], index)}, by a factor of about {factor:.2g}: "
        f"autodiff and finite differences {how} "
        f"at {len(failures)} of {len(points)} points. {cause}"
    )
    if sites[1:]:
        message += f" It also affects {quoted(sites[1:])}."
    return Finding(Kind.WRONG_GRADIENT, message, sites, index)


def _blocks(target: Target) -> list[range]:
    if target.size <= _DIRECTIONS:
        return [range(i, i + 1) for i in range(target.size)]
    spans = [span for span in target.layout.ranges.values() if span]
    per_block = -(-len(spans) // _DIRECTIONS)
    groups = [spans[i : i + per_block] for i in range(0, len(spans), per_block)]
    return [range(group[0].start, group[-1].stop) for group in groups]


class _Tester:
    def __init__(self, target: Target, points: list[Point], rng: np.random.Generator) -> None:
        self.target, self.points = target, points
        self.signs = rng.choice(np.array([-1, 1], np.int8), (len(points), target.size))

    def failures(self, span: range) -> list[Mismatch]:
        """Where autodiff and finite differences disagree, unless that is at one point only."""
        directions = np.zeros(self.signs.shape, np.int8)
        columns = slice(span.start, span.stop)
        directions[:, columns] = self.signs[:, columns] if len(span) > 1 else 1
        pairs = list(zip(self.points, directions, strict=True))
        usual = float(np.median([abs(point.gradient @ direction) for point, direction in pairs]))
        every = (mismatch(self._total, p.position, p.gradient, way, usual) for p, way in pairs)
        found = list(filter(None, every))
        return found if len(found) >= min(2, len(pairs)) else []

    def narrow(self, span: range) -> range:
        """Halve a failing stretch for as long as the fault is in one half, or in several sites."""
        owners = self.target.layout.owners
        while len(span) > 1:
            halves = span[: len(span) // 2], span[len(span) // 2 :]
            failing = [half for half in halves if self.failures(half)]
            if not failing or (len(failing) == 2 and owners[span[0]] == owners[span[-1]]):
                break
            span = failing[-1]
        return span

    def _total(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        point = self.target.at(position)
        return point.value, point.gradient


def _suspect(model: Inspection, site: str, position: np.ndarray) -> str | None:
    """Name an operation of the user's that the site feeds, and that can bend its derivative."""
    target = model.target
    values = target.layout.split(position)
    sources = [Reach(frozenset({site} & {name})) for name in sorted(values)]
    path: list[tuple[JaxprEqn, Place | None]] = []
    follow(
        jax.make_jaxpr(target.density)(values).jaxpr,
        sources,
        lambda equation, _given, _made, place: path.extend(operations([equation], place)),
    )
    places = {place for _, place in path}
    for line, shape in model.clamped:
        if line in places:
            return (
                f"The likely cause is the indexing at {line}: an index is out of bounds for shape "
                f"{shape}. JAX reads the nearest element instead, and gives it no gradient. "
                "Indices count from 0."
            )
    for equation, place in sorted(path, key=lambda pair: not _is_users(pair[0])):
        name = equation.primitive.name
        # JAX's own rules, as in logsumexp, are right. A solver's is as good as its tolerances.
        if name in _SUSPECTS and place and (_is_users(equation) or name == "custom_vjp_call"):
            rule = name.removesuffix("_call")
            return f"The likely cause is the {rule} at {place}. {_SUSPECTS[name]}"
    return None


def _is_users(equation: JaxprEqn) -> bool:
    if inner := equation.params.get("call_jaxpr"):
        return any(place for _, place in operations(inner.jaxpr.eqns))
    place = place_of(equation)
    return place is not None and equation.primitive.name in place.expression
