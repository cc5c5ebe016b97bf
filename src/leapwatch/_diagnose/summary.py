"""The head of the report: the verdict, where the time went, and which factor of it to work on."""

import numpy as np

from leapwatch._diagnose.bottleneck import find_bottleneck
from leapwatch._diagnose.gaps import not_looked_at
from leapwatch._diagnose.outlook import Outlook
from leapwatch._diagnose.sampled import SampledDensity
from leapwatch._findings.detector import Effect
from leapwatch._findings.evidence import NO_MODEL, Evidence
from leapwatch._findings.resolver import Diagnosis
from leapwatch._geometry.run import Run
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrases import counted, percent, rhat_text, rounded, sentences
from leapwatch._report.report import Report
from leapwatch._report.text import duration
from leapwatch._timing.timing import drift_sentence, time_spent
from leapwatch._warmup.words import tuning_lines


def write_report(
    evidence: Evidence, found: Diagnosis, model: SampledDensity | None, outlook: Outlook | None
) -> Report:
    run = evidence.run
    blame = find_bottleneck(evidence, found, model, outlook)
    findings = (*found.findings, *blame.findings)
    lines = [
        _opening(run, found),
        model.remark if model else None,
        _time_line(run),
        _product_line(run, evidence.least_ess),
        _draws_line(evidence, found),
        str(outlook) if outlook and run.length < FEWEST_FOR_GEOMETRY else None,
        str(blame),
        *tuning_lines(run.settings),
        _tuning_offer(run, found),
        not_looked_at(run, _notes(run, found, model)),
    ]
    return Report(findings, blame.bottleneck, tuple(filter(None, lines)), found.verdict.trustworthy)


def _opening(run: Run, found: Diagnosis) -> str:
    """The verdict is about the sampling, so a doubt about the model itself goes before it."""
    sentence, is_trusted = str(found.verdict), found.verdict.trustworthy
    doubts = [each.row.reason for each in found.shown if each.row.effect is Effect.NOT_AS_MEANT]
    if doubts:
        sampling = "The sampler did explore it as written." if is_trusted else sentence
        return f"This is probably not the model that you meant: {'; '.join(doubts)}. {sampling}"
    if is_trusted and run.lacks_gradients:
        return f"{sentence[:-1]}, as far as can be told without gradients."
    return sentence


def _tuning_offer(run: Run, found: Diagnosis) -> str | None:
    sampler = run.settings.get("sampler")
    # ArviZ's converter does not name the kernel, but only these two tell it of divergences.
    is_converted = run.settings.get("inference_library") == "numpyro" and "diverging" in run.stats
    is_hamiltonian = sampler in ("NUTS", "HMC") if sampler else is_converted
    # Whatever comes first has to be cured first.
    if not (is_hamiltonian and found.shown and found.shown[0].row.is_tunable) or run.is_tuned:
        return None
    tune = run.words.tune or "lw.MCMC(..., tune=True)"
    return f"Try {tune} first: its warmup learns centring, scales and correlations."


def _notes(run: Run, found: Diagnosis, model: SampledDensity | None) -> list[str]:
    """What the detectors lacked, with the way to give them the model where the user can."""
    notes = list(found.lacking)
    if NO_MODEL in notes and model:
        notes[notes.index(NO_MODEL)] += " (a potential_fn has no model to check)"
    elif NO_MODEL in notes and not run.words.is_foreign:
        notes[notes.index(NO_MODEL)] += " (it needs model=, or an MCMC with NUTS, HMC or BarkerMH)"
    return notes + (model.notes if model else [])


def _time_line(run: Run) -> str | None:
    timing = run.timing
    if not timing.iteration:
        return None
    line = time_spent(timing)
    line += ", summed over chains." if run.words.is_summed else "."
    if (timing.lockstep_waste or 0) >= 0.1:
        line += f" Vectorized chains threw away {percent(timing.lockstep_waste or 0)} of gradients."
    return sentences(line, drift_sentence(timing))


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
    seconds = duration(each.seconds * count / ess)
    if each.is_upper_bound:
        seconds = f"≤ {seconds}"
    return f"{seconds} per effective draw = {each} per {unit} × {per_draw}."


def _draws_line(evidence: Evidence, found: Diagnosis) -> str:
    run, ess = evidence.run, evidence.least_ess
    facts = [f"{counted(len(run.chains), 'chain')} of {counted(run.length, 'draw')}"]
    if reason := run.settings.get("stop_reason"):
        facts[0] += f" (stopped early: {reason})"
    if ess:
        slowest = run.layout.label(int(np.nanargmin(evidence.mixing.bulk)))
        facts.append(f"least bulk ESS {rounded(ess)} ({slowest})")
        facts.append(f"worst R-hat {rhat_text(evidence.mixing.rhat.max())}")
    if run.divergences is not None:
        facts.append(counted(int(run.divergences.sum()), "divergence"))
    line = f"{', '.join(facts)}."
    if found.verdict.trustworthy and evidence.convergence.has_outliers:
        line += f" Among {counted(run.layout.size, 'parameter')}, chance gives such extremes."
    if run.settings.get("gradient_space") == "tuned" and run.gradient_sites:
        line += " Gradients are in lw.tune's recentred space."
    return line
