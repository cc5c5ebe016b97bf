"""`compile`: a traced program so long that compiling it is the wait."""

from collections import Counter

from leapwatch._compat.jax import frames_of
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import Outcome, outcome_of
from leapwatch._inspection.inspection import HUGE
from leapwatch._inspection.target import Target
from leapwatch._model.program import operations
from leapwatch._model.source import is_in_loop, is_library, is_users, place_of
from leapwatch._report.report import Finding, Kind

# One log-beta function is 1,000 operations, so size alone is no fault: there must be a loop.
_TURNS = 30
# A recurrence compiles far more slowly than as many operations in independent sites.
_LARGE_LOOP, _LARGE_WITH_SITES = 500, 1_500


def detect(evidence: Evidence) -> Outcome:
    return outcome_of(large_program(evidence.model.target))


def large_program(target: Target) -> Finding | None:
    size = target.operations
    if size < _LARGE_LOOP:
        return None
    opening = f"The log-density traces to {size:,} operations"
    unrolled = "JAX unrolls a Python loop, so compilation grows with every turn."

    # A site's log_prob is traced after the model has returned, so those operations have no line.
    sampled = [name for name, site in target.sites.items() if site.family]
    line, count = Counter(map(target.location, sampled)).most_common(1)[0]
    if count >= _TURNS and size >= _LARGE_WITH_SITES:
        site = next(site for site in sampled if target.location(site) == line)
        message = (
            f'{opening}, and {line} declares {count} sites, starting with "{site}". {unrolled} '
            f"Use {target.wording.vector_site}, or {target.wording.scan_of_sites}."
        )
        return Finding(Kind.COMPILE, message, (site,))

    equations = [equation for equation, _ in operations(target.equations)]
    # Only a loop reaches the same operation by the same stack of calls again and again.
    made = [((e.primitive, *frames_of(e)), place, e) for e in equations if (place := place_of(e))]
    turns = Counter(stack for stack, _, _ in made)
    looped: Counter[str] = Counter()
    for stack, place, equation in made:
        # A library, such as an ODE solver, has loops of its own that the user cannot rewrite.
        own = (f for f in stack[1:] if is_users(f[0].co_filename) or f[0].co_filename == place.file)
        if turns[stack] >= _TURNS and any(is_in_loop(*frame) for frame in own):
            # What is inside a call has no line of its own, unless it is the user's code.
            inside = (inner for inner, _ in operations([equation]) if not place_of(inner))
            looped[place.location] += 1 + sum(1 for _ in inside)
    if looped.total() >= _LARGE_LOOP:
        line, count = looped.most_common(1)[0]
        advice = f"{unrolled} Use {target.wording.scan}, or whole-array operations."
        return Finding(Kind.COMPILE, f"{opening}, and {line} makes {count:,} of them. {advice}")
    in_libraries = sum(any(is_library(f.co_filename) for f, _ in frames_of(e)) for e in equations)
    if size - in_libraries > HUGE:
        advice = f"Merge sites of one family into {target.wording.vector_site}."
        return Finding(Kind.COMPILE, f"{opening}, with no loop to blame. {advice}")
    return None
