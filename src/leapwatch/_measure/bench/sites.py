"""Which ``sample`` and ``factor`` terms a gradient's time goes to."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
from numpyro import handlers
from numpyro.primitives import Messenger

from leapwatch._estimate.running import Estimate
from leapwatch._measure.bench.loop import Density, Loop, Mode
from leapwatch._measure.bench.rounds import Plan, difference, time_in_turns
from leapwatch._measure.bench.target import Target

# Each group costs a compilation. Past this many sites, only the costly groups are taken apart.
_FEW_SITES = 8
_MAX_SPLITS = 10
_WORTH_SPLITTING = 0.3

Group = tuple[str, ...]


@dataclass(frozen=True)
class SiteCost:
    """The gradient of some sites' terms alone, with all the work that they need.

    Attributes:
        sites: One site, or in a model with many, a run of neighbours.
        gradient: Seconds per gradient of these terms.
        share: Their part of the sum over all rows, from 0 to 1.
    """

    sites: Group
    gradient: Estimate
    share: float


def _owner(name: str, known: Collection[str]) -> str:
    """The user's site behind a Jacobian term, or behind the first steps of an enumerated scan."""
    jacobian = re.fullmatch(r"_(.+)_log_det", name, re.DOTALL)
    name = re.sub(r"^(_PREV_)+", "", name)
    if jacobian and (site := re.sub(r"^(_PREV_)+", "", jacobian[1])) in known:
        return site
    return name


class _Silence(Messenger):
    """Replaces some sites' terms by zeros, so that the compiler drops what only they need."""

    def __init__(self, silent: Callable[[str], bool]) -> None:
        super().__init__()
        self._silent = silent

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and self._silent(msg["name"]):
            msg["fn"] = msg["fn"].mask(False)


def site_names(target: Target) -> Group:
    """The model's terms, in the order in which it states them."""
    with handlers.trace() as trace:
        jax.eval_shape(target.density, target.position)
    names = [name for name, site in trace.items() if site["type"] == "sample"]
    return tuple(dict.fromkeys(_owner(name, target.position) for name in names))


def terms_of(target: Target, sites: Collection[str]) -> Density:
    """The density of these sites' terms alone."""

    def density(position: Any) -> Any:
        with _Silence(lambda name: _owner(name, target.position) not in sites):
            return target.density(position)

    return density


def narrow_down(names: Group, cost: Callable[[Group], Estimate]) -> list[SiteCost]:
    """Cost each site, or if there are many, halve the costliest group again and again."""
    groups = [(name,) for name in names] if len(names) <= _FEW_SITES else _halves(names)
    costs = {group: cost(group) for group in groups}

    def share(group: Group) -> float:
        total = sum(estimate.seconds for estimate in costs.values())
        return costs[group].seconds / total if total else 0.0

    for _ in range(_MAX_SPLITS):
        divisible = [group for group in costs if len(group) > 1]
        if not divisible or share(worst := max(divisible, key=share)) < _WORTH_SPLITTING:
            break
        del costs[worst]
        costs |= {half: cost(half) for half in _halves(worst)}
    ranked = sorted(costs, key=share, reverse=True)
    return [SiteCost(group, costs[group], share(group)) for group in ranked]


def _halves(group: Group) -> list[Group]:
    return [group[: len(group) // 2], group[len(group) // 2 :]]


def time_sites(
    target: Target, mode: Mode, plan: Plan, say: Callable[[str], None]
) -> list[SiteCost]:
    """The cost of each site's term, costliest first."""
    # A share needs less precision than the headline figure, and there may be twenty of them.
    brief = replace(plan, seconds=plan.seconds / 10, rounds=None, least_rounds=3)

    def time(group: Group) -> Estimate:
        say(", ".join(group))
        loop = Loop(terms_of(target, frozenset(group)), target.position, mode)
        return time_in_turns([loop.run], brief)[0].estimate

    # With no term left the loop still passes over the position, which is no site's doing.
    floor = time(())
    return narrow_down(site_names(target), lambda group: difference(time(group), floor))
