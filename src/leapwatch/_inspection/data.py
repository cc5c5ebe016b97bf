"""Faults that come in with the arguments, wherever the sampler stands."""

import traceback
from collections.abc import Sequence

import numpy as np

from leapwatch._inspection.elements import element, faulty_index, first_index, kind_of, others
from leapwatch._inspection.sites import SiteState
from leapwatch._inspection.target import Point, Target
from leapwatch._model.arguments import numeric_arguments
from leapwatch._model.source import first_place
from leapwatch._report.phrases import sentences, subscript
from leapwatch._report.report import Finding, Kind
from leapwatch._types import Args, Index, Kwargs, ModelFn


def impossible_observations(target: Target, points: Sequence[Point]) -> list[Finding]:
    """Observations that are outside their support at every one of these points."""
    states = target.states(points[0].position)
    outside = {name: flags for name, state in states.items() if np.any(flags := state.impossible())}
    for point in points[1:] if outside else ():
        other = target.states(point.position)
        outside = {name: flags & other[name].impossible() for name, flags in outside.items()}
        # An "observation" computed from latent values is not data.
        outside = {
            name: flags
            for name, flags in outside.items()
            if np.array_equal(states[name].value, other[name].value, equal_nan=True)
        }
    findings = []
    for name, flags in outside.items():
        state = states[name]
        # A support with a NaN bound excludes everything, through no fault of the observation.
        sound = not any(np.isnan(values).any() for values, _ in state.parameters.values())
        if np.any(flags) and (sound or not np.isfinite(state.value).all()):
            findings.append(_impossible(target, name, state, np.asarray(flags)))
    return findings


def rejected_constant(error: ValueError, model: ModelFn, args: Args, kwargs: Kwargs) -> Finding:
    """For a distribution that insists on validation, and so cannot even be traced."""
    frames = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_tb(error.__traceback__)]
    place = first_place(reversed(frames))
    message = str(error).rstrip(".") + f", whatever the latent values, at {place}."
    evidence = _suspects(numeric_arguments(model, args, kwargs), ())
    advice = "Correct the parameter, or drop validate_args=True to learn the site and element."
    kind = Kind.BAD_DATA if evidence else Kind.NONFINITE_VALUE
    return Finding(kind, sentences(message, evidence, advice))


def source_of(target: Target, values: np.ndarray, index: Index) -> str:
    """A sentence that names the argument behind this bad element. Empty if none is known."""
    arguments = numeric_arguments(target.model, target.args, target.kwargs)
    flags = np.zeros(values.shape, bool)
    flags[index] = True
    for label, own in arguments.items():
        if own.size == values.size and np.allclose(own.flat, values.flat, atol=0, equal_nan=True):
            at = index if own.shape == values.shape else first_index(flags.reshape(own.shape))
            return f"Argument {label}{subscript(at)} is {kind_of(own[at])}."
    # NumPy has made these values from the arguments, where no trace can follow.
    return "" if np.isfinite(values[index]).all() else _suspects(arguments, index[:1])


def _suspects(arguments: dict[str, np.ndarray], row: Index) -> str:
    """The arguments that are not finite in this row or, if there is none, in any."""
    found = {label: np.argwhere(~np.isfinite(values)) for label, values in arguments.items()}
    in_row = {label: [at for at in every if tuple(at[:1]) == row] for label, every in found.items()}
    return " ".join(
        f"Argument {label}{subscript(tuple(at))} is {kind_of(arguments[label][tuple(at)])}."
        for label, every in (in_row if any(in_row.values()) else found).items()
        for at in every[:1]
    )


def _impossible(target: Target, name: str, state: SiteState, flags: np.ndarray) -> Finding:
    value, index = np.asarray(state.value), first_index(flags)
    whole = np.broadcast_to(value, flags.shape) if value.ndim <= flags.ndim else value
    observed, source = whole[index], source_of(target, whole, index)
    side = "is outside" if np.any(state.outside) else "has no finite density on the edge of"
    advice = (
        "Correct the data, or choose a distribution that allows it."
        if np.isfinite(observed).all()
        else target.wording.leave_out
    )
    message = (
        f"The observation at {element(name, faulty_index(flags))}{others(flags)} {side} the "
        f"support of {target.sites[name].family} at {target.location(name)}. "
        f"{source or f'It is {kind_of(observed)}.'} {advice}"
    )
    return Finding(Kind.BAD_DATA, message, (name,), faulty_index(flags))
