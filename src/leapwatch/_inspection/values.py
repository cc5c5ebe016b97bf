"""Which site has no density at a point, and why."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from leapwatch._inspection.cures import cure, is_rounded_away, is_wall
from leapwatch._inspection.data import source_of
from leapwatch._inspection.elements import element, faulty_index, first_index, kind_of, others
from leapwatch._inspection.origin import Origin, find_origin
from leapwatch._inspection.sites import SiteState, checked_parameters
from leapwatch._inspection.target import Point, Target
from leapwatch._report.phrases import figure
from leapwatch._report.report import Finding, Kind
from leapwatch._types import Index

_MASK_ADVICE = (
    "Drop or impute it. A mask is not enough for a predictor, since NumPyro validates masked "
    "parameters too and 0 × NaN is NaN in the gradient: replace the value as well."
)


@dataclass(frozen=True)
class Fault:
    """Why the density fails at one point.

    Attributes:
        fact: What happens and where, as the start of a sentence.
        is_mistake: Whether the model's formula is at fault, and not merely a start that is far out.
        is_wall: Whether the model forbids a whole region, which no retry or rescaling cures.
    """

    site: str | None
    index: Index | None
    fact: str
    cause: str
    advice: str
    is_mistake: bool = False
    is_wall: bool = False
    kind: Kind = Kind.NONFINITE_VALUE

    def finding(self, extent: str) -> Finding:
        message = f"{self.fact} {extent}. {self.cause} {self.advice}"
        if self.kind == Kind.BAD_DATA:
            message = f"{self.cause} {self.fact} {extent}. {self.advice}"
        return Finding(self.kind, message, (self.site,) if self.site else (), self.index)


def undefined_at(target: Target, points: Sequence[Point]) -> Finding | None:
    """Report any failure at points that were asked for."""
    failing = [point for point in points if not point.defined]
    if not failing:
        return None
    fault = explain_value(target, mildest(failing))
    return fault.finding(f"at {len(failing)} of {len(points)} points given")


def mildest(points: Sequence[Point]) -> Point:
    """The point nearest the origin, which is the least likely to fail by mere overflow."""
    return min(points, key=lambda point: np.nan_to_num(np.abs(point.position).max(), nan=np.inf))


def explain_value(target: Target, point: Point, known: Collection[str] = ()) -> Fault:
    """Blame the first site that fails, other than those known to; later ones inherit its NaN."""
    if not np.isfinite(point.position).all():
        site, index = target.layout.locate(int(np.argmin(np.isfinite(point.position))))
        return Fault(
            site,
            index,
            f"There is no unconstrained value for {element(site, index)}",
            f"The value is outside the support of {target.sites[site].family}, or on its edge.",
            "Use a value strictly inside it.",
        )
    states = {k: v for k, v in target.states(point.position).items() if k not in known}
    broken = [name for name, state in states.items() if not np.isfinite(state.log_prob).all()]
    broken = broken or [name for name, state in states.items() if state.damage()]
    if not broken:
        return Fault(
            None,
            None,
            f"The log-density is {figure(point.value)}",
            "Each site's term is finite, so it fails in their sum or for some enumerated value.",
            "Rescale the model, and check every value that a discrete site can take.",
        )
    return _explain_site(target, point, broken[0], states[broken[0]])


def _explain_site(target: Target, point: Point, name: str, state: SiteState) -> Fault:
    site, flags = target.owner(name), ~np.isfinite(state.log_prob)
    label = next((label for label, (_, bad) in state.parameters.items() if np.any(bad)), None)
    values, bad = map(np.asarray, state.parameters[label] if label else (0, state.outside))
    value, origin, remedy = values[first_index(bad)] if label else values, None, _MASK_ADVICE
    if flags.any():
        position, remedy = target.term_names.index(name), "Correct it, drop it or impute it."
        origin = find_origin(
            lambda x: target.terms(x)[position], point.position, first_index(flags)
        )
        fact = f"The log-density is {figure(state.log_prob[first_index(flags)])} at"
    else:
        flags, fact = state.by_element(bad), "NumPyro's validation fails for"
        if label and not np.isfinite(value).all():
            origin = find_origin(
                lambda x: checked_parameters(target.sites_at(x)[name])[label][0],
                point.position,
                first_index(~np.isfinite(values)),
            )
    fact = f"{fact} {element(site, faulty_index(flags))}{others(flags)}, {target.location(site)},"
    fault = partial(Fault, site, faulty_index(flags), fact)

    if origin and origin.is_data:
        return fault(data_behind(target, origin), remedy, True, kind=Kind.BAD_DATA)
    if origin and origin.place and not (label and np.isfinite(values).all()):
        cause = f"It starts in {origin}."
        # No start helps for long where the user's own formula loses a tail.
        is_mistake = origin.is_domain_error or is_rounded_away(origin)
        return fault(cause, cure(origin, target.wording), is_mistake, is_wall(origin))
    if label:
        kind = "invalid" if value.ndim or kind_of(value) == "positive" else kind_of(value)
        cause = f"The {label} is {kind}, which that distribution does not allow."
        if bad.size == values.size > 1 and (source := source_of(target, values, first_index(bad))):
            return fault(f"{source} {cause}", "Correct the data.", True, kind=Kind.BAD_DATA)
        advice = "Give it a prior with the right support, or map it there with a transform."
        return fault(cause, advice, bool(value.ndim == 0 and np.isfinite(value) and value != 0))
    if np.any(state.outside):
        return fault(
            f"The observation is outside the support of {target.sites[site].family} there.",
            "NUTS cannot see such a wall: bound the parameter's prior so that the data always fit.",
            is_wall=True,
        )
    if origin:
        cause = f"It starts inside the distribution, in {origin}."
        return fault(cause, cure(origin, target.wording), origin.is_domain_error)
    return fault("No single operation could be blamed.", "Check that site's parameters.")


def data_behind(target: Target, origin: Origin) -> str:
    """A sentence on the constant that brought a NaN or infinity in."""
    assert origin.constant
    values, index = origin.constant
    return source_of(target, values, index) or (
        f"An array that the model closes over, or computes with NumPy, is "
        f"{kind_of(values[index])} at index {list(index)}."
    )
