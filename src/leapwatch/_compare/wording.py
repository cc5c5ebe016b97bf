"""What a comparison says beneath its table."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from leapwatch._compare.agreement import MOST_PAIRED, Agreement, Pair
from leapwatch._compare.costs import Costs, Gain
from leapwatch._compare.shared import SharedSites
from leapwatch._report.phrases import counted, figure, quoted, rounded
from leapwatch._report.report import Report

_NOTICEABLE = 1.05
_DOUBT = {
    True: "",
    False: ", but its draws cannot be trusted",
    None: ", but it is not known whether its draws can be trusted",
}


class NamedRun(NamedTuple):
    """A run as the sentences speak of it. Its name is in quotes."""

    name: str
    report: Report
    costs: Costs


def speed(first: NamedRun, second: NamedRun) -> str:
    """By seconds where both runs have them, and by gradients where those leave it open."""
    if unknown := [run.name for run in (first, second) if math.isnan(run.costs.ess.value)]:
        return f"There are too few usable draws in {' and '.join(unknown)} to compare speed."
    pairs = ((first, second), (second, first))
    for slow, quick in pairs:
        if (gain := Gain.of(slow.costs.seconds, quick.costs.seconds)).low > 1:
            return (
                f"{quick.name} is {_times(gain)} quicker per effective draw than {slow.name}"
                f"{_DOUBT[quick.report.trustworthy]}.{_factors(slow.costs, quick.costs)}"
            )
    if untimed := [run.name for run in (first, second) if math.isnan(run.costs.seconds.value)]:
        opening = f"No time was recorded for {' or '.join(untimed)}."
    elif first.costs.seconds.is_upper_bound or second.costs.seconds.is_upper_bound:
        opening = "Sampling was too brief for its time to tell the two apart."
    elif (gain := Gain.of(first.costs.seconds, second.costs.seconds)).low and gain.high < math.inf:
        opening = (
            f"Neither is quicker beyond chance: {second.name} has {_times(gain)} the speed of "
            f"{first.name}."
        )
    else:
        opening = "There are too few effective draws to say which is quicker."
    for slow, quick in pairs:
        if (gain := Gain.of(slow.costs.gradients, quick.costs.gradients)).low > 1:
            return (
                f"{opening} {quick.name} needs {_times(gain)} fewer gradients per effective draw "
                f"than {slow.name}{_DOUBT[quick.report.trustworthy]}."
            )
    if uncounted := [run.name for run in (first, second) if math.isnan(run.costs.gradients.value)]:
        return f"{opening} Gradients were not counted in {' or '.join(uncounted)}."
    return (
        f"{opening} In gradients per effective draw, {second.name} and {first.name} are within "
        "chance of each other."
    )


def _times(gain: Gain) -> str:
    if gain.high == math.inf:
        return f"at least {rounded(gain.low)}×"
    return f"{rounded(gain.times)}× ({rounded(gain.low)} to {rounded(gain.high)})"


def _factors(slow: Costs, quick: Costs) -> str:
    count = Gain.of(slow.gradients, quick.gradients)
    cost = Gain.of(slow.per_gradient, quick.per_gradient)
    if math.isnan(count.times * cost.times):
        return ""
    fewer = _either(count.times, "fewer", "as many", "more")
    cheaper = _either(cost.times, "cheaper", "as costly", "costlier")
    if quick.per_gradient.is_upper_bound:
        cheaper = f"{'at least' if cost.times >= _NOTICEABLE else 'at most'} {cheaper}"
    factors = {"geometry": count, "the cost of a gradient": cost}
    causes = [name for name, gain in factors.items() if gain.low > 1]
    lead = f"The gain is in {' and '.join(causes)}: it" if causes else "It"
    return f" {lead} needs {fewer} gradients, and each is {cheaper}."


def _either(times: float, if_more: str, if_same: str, if_less: str) -> str:
    if times >= _NOTICEABLE:
        return f"{rounded(times)}× {if_more}"
    return f"{rounded(1 / times)}× {if_less}" if 1 / times >= _NOTICEABLE else f"about {if_same}"


def posteriors(named: tuple[NamedRun, NamedRun], runs: Pair, found: Agreement) -> str:
    names, layout = [run.name for run in named], runs[0].layout
    both = f"posteriors of {names[1]} and {names[0]}"

    def contrast(column: int, describe: Callable[[np.ndarray], str]) -> str:
        before, after = (describe(run.x[..., column].astype(float)) for run in runs)
        return f"{layout.label(column)} has {after} in {names[1]}, and {before} in {names[0]}."

    if found.agrees:
        return (
            f"The {both} agree within Monte Carlo error in each parameter's location, spread and "
            f"tails{_pairs_compared(found)}. A shift of up to about {rounded(found.resolution)} sd "
            "would not show."
        )
    if found.agrees is None:
        doubt = f"There are too few effective draws to say whether the {both} agree."
        return " ".join([doubt, *(contrast(column, _moments) for column in found.unsettled[:1])])
    if columns := found.apart or found.in_tails:
        sites = quoted(list(dict.fromkeys(layout.owners[columns])))
        fact = f"{'' if found.apart else 'the tails of '}{sites}"
        fact += f" ({counted(len(columns), 'parameter')}). "
        fact += contrast(columns[0], _moments if found.apart else _reach)
    else:
        one, other, before, after = found.in_pairs[0]
        fact = (
            f"how parameters depend on each other. {layout.label(one)} and {layout.label(other)} "
            f"have rank correlation {after:.2f} in {names[1]}, and {before:.2f} in {names[0]}."
        )
    doubted = " and ".join(run.name for run in named if run.report.trustworthy is False)
    cause = f" That may be only because {doubted} cannot be trusted." if doubted else ""
    return f"The {both} differ in {fact}{cause}"


def _pairs_compared(found: Agreement) -> str:
    if found.paired < 2:
        return ""
    which = "each pair" if found.paired < MOST_PAIRED else f"the pairs among {found.paired:,}"
    return f", and in the rank correlation of {which}"


def _moments(draws: np.ndarray) -> str:
    return f"mean {figure(draws.mean())} and sd {figure(draws.std())}"


def _reach(draws: np.ndarray) -> str:
    return f"sd {figure(draws.std())} and draws from {figure(draws.min())} to {figure(draws.max())}"


def doubts(runs: Sequence[NamedRun]) -> Iterator[str]:
    return (f"{run.name}: {run.report.summary[0]}" for run in runs if not run.report.trustworthy)


def terms(shared: SharedSites | None) -> str:
    """What the effective draws and the agreement were measured on."""
    if shared is None:
        return (
            "The runs share no site with one name, one shape and usable draws. So their posteriors "
            "were not compared, and each ESS is of other parameters. To compare them, give each "
            "model a deterministic site for what you care about."
        )
    sites = list(dict.fromkeys(shared.runs[0].layout.owners[shared.compared]))
    left_out = "; ".join(f"{quoted(names)} ({why})" for why, names in shared.left_out.items())
    terms = (
        f"ESS is the least bulk ESS of the {counted(int(shared.compared.sum()), 'parameter')} in "
        f"{quoted(sites)}."
    )
    return f"{terms} Left out: {left_out}." if left_out else terms
