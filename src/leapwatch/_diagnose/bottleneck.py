"""Which factor of the wait to work on: compiling, the cost of a gradient, or their number."""

from collections.abc import Sequence
from typing import NamedTuple

from leapwatch._benchmark.operations import slow_operation
from leapwatch._diagnose.gaps import is_partial
from leapwatch._diagnose.outlook import Outlook
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._diagnose.wait import START_UP, Wait, cure_of_start_up
from leapwatch._findings.detector import Effect
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.resolver import Diagnosis
from leapwatch._geometry.run import Run
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrases import sentences
from leapwatch._report.report import Bottleneck, Finding, Kind
from leapwatch._report.text import duration

# A shorter wait is not worth anyone's work, whatever it is spent on.
_LONG_SECONDS = 10
# This much start-up comes before any finding about the geometry. The smallest model can take half.
_LONG_START_UP = 20
_COSTLY_GRADIENT = 10e-6
# A gradient this costly is searched for code with a known cure, even in a short run.
_WASTEFUL_GRADIENT = 100e-6
_MODEL_SHARE = 1 / 3
# Generous bounds on a sampler's own work for each gradient, for when the model cannot be timed.
_SAMPLER_SECONDS, _SECONDS_PER_COLUMN, _SECONDS_PER_MATRIX_ENTRY = 20e-6, 50e-9, 1e-9
# Gradients per effective draw grow as dimension^¼ at best: Beskos et al. (2013), arXiv:1001.4460.
_MANY_GRADIENTS = 100
_NOTHING_SEEN = "Nothing is wrong in the part that could be looked at."


class Blame(NamedTuple):
    """The bottleneck and why, with the findings that the search for it turned up.

    Attributes:
        stage: A part of the wait to name as the bottleneck, where `Bottleneck` has no value for it.
    """

    bottleneck: Bottleneck
    reason: str
    findings: Sequence[Finding] = ()
    stage: str = ""

    def __str__(self) -> str:
        return f"Bottleneck: {self.bottleneck or self.stage or 'none found'}. {self.reason}"


def find_bottleneck(
    evidence: Evidence, found: Diagnosis, model: SampledDensity | None, outlook: Outlook | None
) -> Blame:
    """The model is timed only if the answer depends on it."""
    run, wait = evidence.run, Wait.of(evidence.run.timing)
    is_hard = any(each.row.bottleneck == "geometry" for each in found.shown)
    if fault := _fault(run, found):
        return fault._replace(reason=sentences(fault.reason, wait.remark))
    is_young = run.length < FEWEST_FOR_GEOMETRY
    if outlook and is_young and (is_hard or outlook.wait >= max(_LONG_SECONDS, wait.start_up)):
        return Blame(*outlook.bottleneck(is_hard))
    # What is still to come counts as well, unless the run was meant to end here.
    if outlook and not str(run.settings["stop_reason"]).startswith("converged"):
        wait = wait._replace(running=wait.running + outlook.wait)
    is_biased = bool(found.verdict.biased)
    if wait.start_up >= max(_LONG_START_UP, wait.running) and not is_biased:
        if loop := model and model.unrolled_loop():
            return Blame("compile", sentences(wait.remark, "See the compile finding."), [loop])
        return Blame("compile", sentences(wait.remark, cure_of_start_up(run, model)))
    blame = _in_the_sampling(evidence, found, model, wait, is_hard)
    reason = sentences(wait.remark, blame.reason)
    if blame.bottleneck or is_biased or not wait.is_mostly_overhead:
        return blame._replace(reason=sentences(blame.reason, wait.remark))
    if wait.largest == START_UP:
        return Blame("compile", sentences(reason, cure_of_start_up(run, model)))
    return Blame(None, reason, stage=wait.largest)


def _fault(run: Run, found: Diagnosis) -> Blame | None:
    if run.is_rounded and any(finding.kind == Kind.PRECISION for finding in found.findings):
        return Blame(None, "The files keep too few figures to judge by.")
    if any(each.row.bottleneck == "code" for each in found.shown):
        return Blame("code", "The model is at fault, and that can look like bad geometry.")
    return None


def _in_the_sampling(
    evidence: Evidence, found: Diagnosis, model: SampledDensity | None, wait: Wait, is_hard: bool
) -> Blame:
    run, timing, running = evidence.run, evidence.run.timing, wait.running
    if is_hard:
        return Blame("geometry", "Cure the findings before speeding up the code.")
    if any(each.row.effect is Effect.BIASED for each in found.shown):
        return Blame(None, "The finding below may lie in the code or in the geometry.")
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
    seconds = timing.gradient.seconds if timing.gradient else 0
    if is_long:
        cures = _slow_code(run, model) if seconds >= _COSTLY_GRADIENT else []
        return _code_or_sampler(run, model, cures, only_with_cure=False)
    if model and running >= 1 and seconds >= _WASTEFUL_GRADIENT:
        cures = _slow_code(run, model)
        if cures or model.may_have_a_wasteful_matrix:
            blame = _code_or_sampler(run, model, cures, only_with_cure=True)
            if blame.findings:
                return blame
    if not found.verdict.trustworthy or is_partial(run):
        return Blame(None, _NOTHING_SEEN)
    if not timing.iteration:
        return Blame(None, "The sampling is healthy.")
    return Blame(None, f"Warmup and sampling took only {duration(running)}.")


def _slow_code(run: Run, model: SampledDensity | None) -> list[Finding]:
    # Another library's sampler has its own code for the model, whose cost is not JAX's.
    return model.slow_code(can_time=not run.words.is_foreign) if model else []


def _code_or_sampler(
    run: Run, model: SampledDensity | None, cures: list[Finding], only_with_cure: bool
) -> Blame:
    paid = run.timing.gradient or run.timing.value
    if paid is None or paid.is_upper_bound:
        return Blame(None, "Nothing was found, and the cost of one evaluation is not known.")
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
    # Waiting for a core lowers the model's share, but its code is slow all the same.
    if not (is_costly or (cures and own > _WASTEFUL_GRADIENT)):
        if not timed:
            return Blame(None, f"{fact}. The model's part of that was not measured.")
        rest = "The rest was not measured: it holds the sampler's work, and any wait for a core."
        return Blame(None, f"{fact}. {rest}")
    if timed and not cures:
        rows = timed.operations(alone)
        if not only_with_cure or (rows and rows[0].advice):
            cures = list(filter(None, [slow_operation(rows)]))
    geometry = "the geometry is good"
    if run.lacks_gradients:
        geometry = "an effective draw takes few of them"
    reason = f"{fact}, and {geometry}. {run.words.profile} shows where it goes."
    return Blame("code", reason, cures)
