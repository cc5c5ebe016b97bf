"""The head of the report: where the time went, and which factor of it to work on."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from leapwatch._geometry import mass_matrix
from leapwatch._geometry.findings import FEWEST_DRAWS, FEWEST_FOR_GEOMETRY, Diagnosis, ModelEvidence
from leapwatch._geometry.run import Run
from leapwatch._report.phrases import counted, percent, quoted, rhat_text, rounded
from leapwatch._report.report import Kind, Report
from leapwatch._report.text import duration
from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import drift_sentence, time_spent

Bottleneck = Literal["code", "geometry", "compile"] | None

# A shorter wait is not worth anyone's work, whatever it is spent on.
_LONG_SECONDS = 10
# Starting JAX and compiling the smallest model can take half of this on a slow machine.
_LONG_SETUP = 20
_COSTLY_GRADIENT = 10e-6
_MODEL_SHARE = 1 / 3
# Generous bounds on a sampler's own work for each gradient, for when the model cannot be timed.
_SAMPLER_SECONDS, _SAMPLER_SECONDS_PER_COLUMN = 20e-6, 50e-9
# Gradients per effective draw grow as dimension^¼ at best: Beskos et al. (2013), arXiv:1001.4460.
_MANY_GRADIENTS = 100
_IN_THE_CODE = {
    Kind.BAD_DATA,
    Kind.NONFINITE_VALUE,
    Kind.NONFINITE_GRADIENT,
    Kind.WRONG_GRADIENT,
    Kind.PRECISION,
}
_ONLY_SLOW = {Kind.CORRELATION, Kind.SCALE, Kind.MAX_DEPTH}


def write_report(
    run: Run, found: Diagnosis, model: ModelEvidence, time_model: Callable[[], Estimate] | None
) -> Report:
    """``time_model`` is called only if the verdict depends on it."""
    bottleneck, reason = _bottleneck(run, found, time_model)
    lines = [
        _time_line(run),
        _product_line(run, found.ess),
        _draws_line(run, found),
        f"Bottleneck: {bottleneck or 'none found'}. {reason}",
    ]
    if gaps := [*_gaps(run), *model.notes]:
        lines.append(f"Not looked at: {'; '.join(gaps)}.")
    return Report(found.findings, bottleneck, tuple(filter(None, lines)))


def _bottleneck(
    run: Run, found: Diagnosis, time_model: Callable[[], Estimate] | None
) -> tuple[Bottleneck, str]:
    timing, kinds = run.timing, {finding.kind for finding in found.findings}
    setup = timing.init_seconds + timing.compile_seconds
    running = timing.warmup_seconds + timing.sampling_seconds
    if kinds & _IN_THE_CODE:
        return "code", "The model's numbers are at fault, and that can look like bad geometry."
    if setup >= max(_LONG_SETUP, running) and kinds <= _ONLY_SLOW:
        return "compile", (
            f"{percent(setup / (setup + running))} of the time went before the first draw. "
            "lw.check(model) finds unrolled loops, and running the same MCMC again reuses the work."
        )
    if kinds == {Kind.BIAS}:
        return None, "The finding below may lie in the code or in the geometry."
    if kinds:
        return "geometry", "Cure the findings before speeding up the code."
    if found.ess is None:
        return None, "There is too little to judge by."
    count = run.gradient_count
    if not timing.iteration:
        return None, "The draws look healthy."
    if running < _LONG_SECONDS:
        return None, "The run is quick and healthy."
    if count and count / found.ess > _MANY_GRADIENTS * run.thinning * run.layout.size**0.25:
        return "geometry", "Each effective draw takes many gradients; cause unknown."
    return _code_or_sampler(run, time_model)


def _code_or_sampler(run: Run, time_model: Callable[[], Estimate] | None) -> tuple[Bottleneck, str]:
    paid = run.timing.gradient or run.timing.value
    if paid is None or paid.is_upper_bound:
        return None, "The draws look healthy, and the cost of one evaluation is not known."
    if time_model:
        alone = time_model()
        own, fact = alone.seconds, f"The model alone takes {alone} of each gradient's {paid}"
    else:
        own = paid.seconds - _SAMPLER_SECONDS - _SAMPLER_SECONDS_PER_COLUMN * run.layout.size
        own -= 1e-9 * sum(block[0].size for block in run.dense.values())
        fact = f"Each evaluation takes {paid}"
    if own >= max(_COSTLY_GRADIENT, _MODEL_SHARE * paid.seconds):
        return "code", f"{fact}, and the geometry is good. lw.benchmark(model) shows where it goes."
    rest = "the rest is" if time_model else "much of that may be"
    return None, f"{fact}; {rest} the sampler's own work."


def _time_line(run: Run) -> str | None:
    timing = run.timing
    if not timing.iteration:
        return None
    line = f"{time_spent(timing)}."
    if (timing.lockstep_waste or 0) >= 0.1:
        line += f" Vectorized chains threw away {percent(timing.lockstep_waste or 0)} of gradients."
    return " ".join(filter(None, [line, drift_sentence(timing)]))


def _product_line(run: Run, ess: float | None) -> str | None:
    if ess is None:
        return None
    timing = run.timing.sampling or run.timing
    if run.gradient_count:
        unit, count, each = "gradient", run.gradient_count, timing.gradient
    elif "n_evaluations" in run.stats:
        unit, count, each = "evaluation", float(run.stats["n_evaluations"].sum()), timing.value
    else:
        unit, count, each = "iteration", run.total * run.thinning, timing.iteration
    per_draw = f"{rounded(count / ess)} {unit}s per effective draw"
    if each is None:
        return f"{per_draw}."
    seconds = "≤ " * each.is_upper_bound + duration(each.seconds * count / ess)
    return f"{seconds} per effective draw = {each} per {unit} × {per_draw}."


def _draws_line(run: Run, found: Diagnosis) -> str:
    facts = [f"{counted(len(run.chains), 'chain')} of {counted(run.length, 'draw')}"]
    if reason := run.settings.get("stop_reason"):
        facts[0] += f" (stopped early: {reason})"
    if found.mixing and found.ess:
        slowest = run.layout.label(int(np.nanargmin(found.mixing.bulk)))
        facts.append(f"least ESS {rounded(found.ess)} ({slowest})")
        facts.append(f"worst R-hat {rhat_text(found.mixing.rhat.max())}")
    if run.divergences is not None:
        facts.append(counted(int(run.divergences.sum()), "divergence"))
    return ", ".join(facts) + "."


def _gaps(run: Run) -> list[str]:
    """What the trace does not hold, and so what was not examined."""
    gaps = [] if run.timing.iteration else ["time (not recorded)"]
    if run.length < FEWEST_DRAWS or not run.layout.size:
        return [*gaps, f"the draws (a chain needs {FEWEST_DRAWS})"]
    without = [site for site in run.layout.shapes if site not in run.gradient_sites]
    if not run.gradient_sites:
        gaps.append("geometry and bias (no gradients)")
    elif run.length < FEWEST_FOR_GEOMETRY:
        gaps.append(f"geometry and bias (a chain needs {FEWEST_FOR_GEOMETRY} draws)")
    else:
        if without:
            gaps.append(f"the geometry of {quoted(without)} (no gradients)")
        if not run.inverse_mass:
            gaps.append("the mass matrix (not recorded)")
        elif not all(mass_matrix.can_estimate(run, block) for block in run.dense):
            gaps.append("a dense block of the mass matrix (too large, or no gradients)")
    if run.gradient_sites and run.gradient_count is None:
        gaps.append("gradient counts and tree depth (not recorded)")
    if len(run.chains) == 1:
        gaps.append("agreement between chains (there is one)")
    return gaps
