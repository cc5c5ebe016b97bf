"""`compile`: a traced program so long that compiling it is the wait."""

from collections import Counter

from leapwatch._explain.checks.program import feeding, operations
from leapwatch._explain.checks.source import place_of
from leapwatch._explain.checks.target import Target
from leapwatch._explain.report import Finding, Kind

# One log-beta function is 1,000 operations, so a program of this size needs a loop to be blamed.
_LARGE = 1_500
_TURNS = 30
# Past this size, even the checks would take minutes to compile.
HUGE = 10_000


def program_size(target: Target) -> int:
    return sum(1 for _ in operations(_needed(target)))


def large_program(target: Target, size: int) -> Finding | None:
    if size < _LARGE:
        return None
    opening = f"The log-density traces to {size:,} operations"
    unrolled = "JAX unrolls a Python loop, so compilation grows with every turn."

    # A site's log_prob is traced after the model has returned, so those operations have no line.
    line, count = Counter(map(target.location, target.places)).most_common(1)[0]
    if count >= _TURNS:
        site = next(site for site in target.places if target.location(site) == line)
        message = (
            f'{opening}, and {line} declares {count} sites, starting with "{site}". {unrolled} '
            "Use one site in a numpyro.plate, or numpyro.contrib.control_flow.scan."
        )
        return Finding(Kind.COMPILE, message, (site,))

    made = [(equation, place) for equation, place in operations(_needed(target)) if place]
    # Only a loop reaches the same operation by the same stack of calls again and again.
    stacks = Counter(
        (equation.primitive, *map(tuple, equation.source_info.traceback.raw_frames()))
        for equation, _ in made
        if place_of(equation)
    )
    if max(stacks.values(), default=0) >= _TURNS:
        line, count = Counter(place.location for _, place in made).most_common(1)[0]
        advice = f"{unrolled} Use jax.lax.scan, or whole-array operations."
        return Finding(Kind.COMPILE, f"{opening}, and {line} makes {count:,} of them. {advice}")
    if size > HUGE:
        advice = "Merge sites of one family into one site in a numpyro.plate."
        return Finding(Kind.COMPILE, f"{opening}, with no loop to blame. {advice}")
    return None


def _needed(target: Target) -> list[object]:
    jaxpr = target.program.jaxpr
    return feeding(jaxpr.eqns, jaxpr.outvars[:1])
