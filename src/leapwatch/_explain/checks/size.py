"""`compile`: a traced program so long that compiling it is the wait."""

from collections import Counter

from leapwatch._explain.checks.program import feeding, operations
from leapwatch._explain.checks.source import Place
from leapwatch._explain.checks.target import Target
from leapwatch._explain.report import Finding, Kind

LARGE = 2_000
_MANY_SITES = 20


def operation_places(target: Target) -> list[Place | None]:
    """One entry for each operation that the log-density needs."""
    jaxpr = target.program.jaxpr
    return [place for _, place in operations(feeding(jaxpr.eqns, jaxpr.outvars[:1]))]


def large_program(target: Target, places: list[Place | None]) -> Finding | None:
    if len(places) < LARGE:
        return None
    made = Counter(place.location for place in places if place)
    declared = Counter(target.location(site) for site in target.places)
    line, count = declared.most_common(1)[0]
    sites: tuple[str, ...] = ()
    # A site's log_prob is traced after the model has returned, so those operations have no line.
    if count >= _MANY_SITES or not made:
        sites = (next(site for site in target.places if target.location(site) == line),)
        cause = f'{line} declares {count} sites, starting with "{sites[0]}"'
        advice = "one site in a numpyro.plate, or numpyro.contrib.control_flow.scan"
    else:
        line, count = made.most_common(1)[0]
        cause = f"{line} makes {count:,} of them"
        advice = "jax.lax.scan, or whole-array operations"
    message = (
        f"The log-density traces to {len(places):,} operations, and {cause}. JAX unrolls a "
        f"Python loop, so compilation grows with every turn. Use {advice}."
    )
    return Finding(Kind.COMPILE, message, sites)
