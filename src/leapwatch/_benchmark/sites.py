"""Which ``sample`` and ``factor`` terms a gradient's time goes to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from numpyro.primitives import Messenger

from leapwatch._benchmark.programs import Mode, Repeats
from leapwatch._benchmark.rounds import Budget, difference, time_in_turns
from leapwatch._benchmark.subject import Subject
from leapwatch._model.model import with_terms
from leapwatch._model.sites import owner
from leapwatch._pickles import stored
from leapwatch._timing.running import Estimate
from leapwatch._types import Density, Message, PyTree

# Each group costs a compilation. Past this many sites, only the costly groups are taken apart.
_FEW_SITES = 8
_MAX_SPLITS = 10
_WORTH_SPLITTING = 0.3

Group = tuple[str, ...]


@stored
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


class _Silence(Messenger):
    """Replaces some sites' terms by zeros, so that the compiler drops what only they need."""

    def __init__(self, silent: Callable[[str], bool]) -> None:
        super().__init__()
        self._silent = silent

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and self._silent(msg["name"]):
            msg["fn"] = msg["fn"].mask(False)


def site_names(subject: Subject) -> Group:
    """The model's terms, in the order in which it states them."""
    # JAX would not run the model again for a function that it has already traced.
    density = partial(subject.density)
    _, names = with_terms(lambda: jax.eval_shape(density, subject.position))
    return tuple(dict.fromkeys(owner(name, subject.position) for name in names))


def terms_of(subject: Subject, sites: Collection[str]) -> Density:
    """The density of these sites' terms alone."""
    whole = subject.density

    def density(position: PyTree) -> Any:
        with _Silence(lambda name: owner(name, subject.position) not in sites):
            return whole(position)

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
    subject: Subject, mode: Mode, budget: Budget, say: Callable[[str], None]
) -> list[SiteCost]:
    """The cost of each site's term, costliest first."""
    # A share needs less precision than the headline figure, and there may be twenty of them.
    brief = replace(budget, seconds=budget.seconds / 10, rounds=None, least_rounds=3)

    def time(group: Group) -> Estimate:
        say(", ".join(group))
        loop = Repeats(terms_of(subject, frozenset(group)), subject.position, mode)
        return time_in_turns([loop.run], brief)[0].estimate

    # With no term left the loop still passes over the position, which is no site's doing.
    floor = time(())
    return narrow_down(site_names(subject), lambda group: difference(time(group), floor))
