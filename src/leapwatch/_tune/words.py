"""Candidates and changes in plain words."""

import numpy as np

from leapwatch._backends.numpyro.centring import Offset, Parent, Recentring
from leapwatch._report.phrases import figure, quoted, subscript
from leapwatch._tune.draws import Sites
from leapwatch._tune.original import Original
from leapwatch._tune.trial import Candidate


def label(candidate: Candidate, original: Original) -> str:
    if candidate.keeps_adaptation:
        return "as given, from the pilot's draws"
    parts = [f"centring {candidate.centring}"] * bool(candidate.centring)
    parts.append("dense mass" if candidate.blocks else "diagonal mass")
    if candidate.target_accept_prob != original.settings["target_accept_prob"]:
        parts.append(f"accept {candidate.target_accept_prob:g}")
    return ", ".join(parts)


def changes(candidate: Candidate, original: Original, draws: Sites) -> list[str]:
    """Each is a sentence that says how to make the change by hand."""
    found = [_centring(c, original, draws) for c in candidate.centrings if candidate.centring]
    if not candidate.keeps_adaptation:
        found.append(_matrix(candidate, original))
        if candidate.trajectory_length != original.settings["trajectory_length"]:
            found.append(
                f"Use trajectory_length={candidate.trajectory_length}, to suit that matrix."
            )
    if candidate.target_accept_prob != original.settings["target_accept_prob"]:
        found.append(f"Use target_accept_prob={candidate.target_accept_prob:g}.")
    return [*found, "Start the chains apart, just beyond draws of the best trial."]


def _matrix(candidate: Candidate, original: Original) -> str:
    fixed = "fixed at an estimate from draws and gradients"
    if not candidate.blocks:
        return f"Use a diagonal mass matrix, {fixed}: each variance is sd(x) ÷ sd(gradient)."
    (sites,) = candidate.blocks
    if sites == original.sites:
        return f"Use a dense mass matrix, {fixed}. The nearest setting is dense_mass=True."
    nearest = f"The nearest setting is dense_mass={[sites]}."
    return f"Use a mass matrix with a dense block for {quoted(sites)}, {fixed}. {nearest}"


def _centring(centring: Recentring, original: Original, draws: Sites) -> str:
    if isinstance(centring, Offset):
        return (
            f'Let "{centring.site}" take up what it shares with {quoted(centring.effects)}: sample '
            "its residual from a regression on them."
        )

    def name(parent: Parent) -> str:
        shape = draws[parent.site].shape[1:]
        index = () if parent.element is None else np.unravel_index(parent.element, shape)
        return unconstrained(parent.site, subscript(tuple(map(int, index))))

    def unconstrained(site: str, index: str = "") -> str:
        is_bounded = original.model and original.model.survey.sites[site].is_bounded
        return f"unconstrained({site}{index})" if is_bounded else site + index

    powers = centring.power[centring.power != 0]
    low, high = np.round([powers.min(), powers.max()], 2)
    amount = f"c = {low:g}" if low == high else f"c from {low:g} to {high:g} by element"
    own, centre = unconstrained(centring.site), float(np.median(centring.centre))
    less = [name(centring.loc)] if centring.loc else []
    if abs(centre) > np.std(draws[centring.site]):
        less.append(figure(centre) if centre > 0 else f"({figure(centre)})")
    offset = f"({' − '.join([own, *less])})" if less else own
    verb = "Non-centre" if np.median(powers) > 0 else "Centre"
    return (
        f'{verb} "{centring.site}": sample {offset} ÷ exp(c × {name(centring.scale)}) in its '
        f"place, with {amount}."
    )
