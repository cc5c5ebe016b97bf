"""Which factor of the wait to work on: compiling, the cost of a gradient, or their number."""

from typing import NamedTuple

from leapwatch._benchmark.operations import slow_operation
from leapwatch._diagnose.gaps import is_partial
from leapwatch._diagnose.outlook import Outlook
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._findings.detector import Effect
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.resolver import Diagnosis
from leapwatch._geometry.run import Run
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrases import code, percent
from leapwatch._report.report import Bottleneck, Finding, Kind

# A shorter wait is not worth anyone's work, whatever it is spent on.
_LONG_SECONDS = 10
# Starting JAX and compiling the smallest model can take half of this on a slow machine.
_LONG_SETUP = 20
_COSTLY_GRADIENT = 10e-6
# In a short run a gradient this costly is still searched for an operation with a known cure.
_WASTEFUL_GRADIENT = 100e-6
_MODEL_SHARE = 1 / 3
# Generous bounds on a sampler's own work for each gradient, for when the model cannot be timed.
_SAMPLER_SECONDS, _SECONDS_PER_COLUMN, _SECONDS_PER_MATRIX_ENTRY = 20e-6, 50e-9, 1e-9
# Gradients per effective draw grow as dimension^¼ at best: Beskos et al. (2013), arXiv:1001.4460.
_MANY_GRADIENTS = 100
_NOTHING_SEEN = "Nothing is wrong in the part that could be looked at."
_CACHE = code(
    "import jax",
    'jax.config.update("jax_compilation_cache_dir", "jax-cache")',
    'jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)',
)


class Blame(NamedTuple):
    """The bottleneck and why, with any finding that the search for it turned up."""

    bottleneck: Bottleneck
    reason: str
    finding: Finding | None = None


def find_bottleneck(
    evidence: Evidence, found: Diagnosis, model: SampledDensity | None, outlook: Outlook | None
) -> Blame:
    """The model is timed only if the answer depends on it."""
    run, timing = evidence.run, evidence.run.timing
    implied = {each.row.bottleneck for each in found.shown}
    setup = timing.init_seconds + timing.compile_seconds
    running = timing.warmup_seconds + timing.sampling_seconds
    if run.is_rounded and any(finding.kind == Kind.PRECISION for finding in found.findings):
        return Blame(None, "The files keep too few figures to judge by.")
    if "code" in implied:
        return Blame("code", "The model is at fault, and that can look like bad geometry.")
    is_hard = "geometry" in implied
    is_young = run.length < FEWEST_FOR_GEOMETRY
    if outlook and is_young and (is_hard or outlook.wait >= max(_LONG_SECONDS, setup)):
        return Blame(*outlook.bottleneck(is_hard))
    # What is still to come counts as well, unless the run was meant to end here.
    if outlook and not str(run.settings["stop_reason"]).startswith("converged"):
        running += outlook.wait
    if setup >= max(_LONG_SETUP, running) and not found.verdict.biased:
        return _compiling(setup / (setup + running), model)
    if is_hard:
        return Blame("geometry", "Cure the findings before speeding up the code.")
    if any(each.row.effect is Effect.BIASED for each in found.shown):
        return Blame(None, "The finding below may lie in the code or in the geometry.")
    return _without_findings(evidence, found, model, running)


def _compiling(share: float, model: SampledDensity | None) -> Blame:
    fact = f"{percent(share)} of the time went before the first draw."
    if loop := model and model.unrolled_loop():
        return Blame("compile", f"{fact} See the compile finding.", loop)
    return Blame("compile", f"{fact} JAX's cache keeps that work for the next run: {_CACHE}")


def _without_findings(
    evidence: Evidence, found: Diagnosis, model: SampledDensity | None, running: float
) -> Blame:
    run, timing = evidence.run, evidence.run.timing
    if evidence.least_ess is None:
        return Blame(None, "There is too little to judge by.")
    is_long = running >= _LONG_SECONDS and timing.iteration is not None
    if found.verdict.trustworthy is False and not is_long:
        return Blame(None, "Nothing else was found.")
    most = _MANY_GRADIENTS * run.thinning * run.layout.size**0.25
    takes_many = (evidence.cost_per_draw or 0) > most
    if takes_many and (is_long or not timing.iteration or run.lacks_gradients):
        bottleneck: Bottleneck = "geometry" if is_long else None
        return Blame(bottleneck, "Each effective draw takes many gradients; cause unknown.")
    if is_long:
        return _code_or_sampler(run, model, only_with_cure=False)
    is_costly = timing.gradient and timing.gradient.seconds >= _WASTEFUL_GRADIENT
    if model and is_costly and running >= 1:
        blame = _code_or_sampler(run, model, only_with_cure=True)
        if blame.finding:
            return blame
    if not found.verdict.trustworthy or is_partial(run):
        return Blame(None, _NOTHING_SEEN)
    return Blame(None, "The sampling is quick." if timing.iteration else "The sampling is healthy.")


def _code_or_sampler(run: Run, model: SampledDensity | None, only_with_cure: bool) -> Blame:
    paid = run.timing.gradient or run.timing.value
    if paid is None or paid.is_upper_bound:
        return Blame(None, "Nothing was found, and the cost of one evaluation is not known.")
    # Another library's sampler has its own code for the model, whose cost is not JAX's.
    timed = None if run.words.is_foreign else model
    if timed:
        alone = timed.cost()
        # The two are timed apart, so noise can put the part above the whole.
        share = f"{alone} of" if alone.seconds < 0.95 * paid.seconds else "about all of"
        own, fact = alone.seconds, f"The model alone takes {share} each gradient's {paid}"
    else:
        entries = sum(block[0].size for block in run.dense.values())
        sampler = _SAMPLER_SECONDS + _SECONDS_PER_COLUMN * run.layout.size
        own = paid.seconds - sampler - _SECONDS_PER_MATRIX_ENTRY * entries
        fact = f"Each evaluation takes {paid}"
    is_costly = own >= max(_COSTLY_GRADIENT, _MODEL_SHARE * paid.seconds)
    # Waiting for a core lowers the model's share, but its rows repeat all the same.
    finding = model.repeated_rows() if model and (is_costly or own > _WASTEFUL_GRADIENT) else None
    if not (is_costly or finding):
        if not timed:
            return Blame(None, f"{fact}; much of that may be the sampler's own work.")
        rest = "The rest was not measured: it holds the sampler's work, and any wait for a core."
        return Blame(None, f"{fact}. {rest}")
    if timed and not finding:
        rows = timed.operations(alone)
        if not only_with_cure or (rows and rows[0].advice):
            finding = slow_operation(rows)
    geometry = "the geometry is good"
    if run.lacks_gradients:
        geometry = "an effective draw takes few of them"
    reason = f"{fact}, and {geometry}. {run.words.profile} shows where it goes."
    return Blame("code", reason, finding)
