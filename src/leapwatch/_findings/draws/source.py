"""What the source must establish before any statistic of its draws means something."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, NotRun, Outcome
from leapwatch._report.phrases import (
    counted,
    quoted,
    which_chains,
)


def detect_origin(evidence: Evidence) -> Outcome:
    if evidence.run.is_markov:
        return PASSED
    return NotRun(
        "nothing says that they are a Markov chain's, and any independent draws pass R-hat"
    )


def detect_unjudged_chains(evidence: Evidence) -> Outcome:
    run = evidence.run
    if left_out := [chain for chain in run.lengths if chain not in run.chains]:
        return NotRun(
            f"there are too few draws of {which_chains(left_out)} here to compare with the others"
        )
    # The results of our own stopped run hold just the stretch that was judged, and any other source
    # holds more. But a chain that is far behind may be slow because of where it has just arrived.
    is_cut = "stop_reason" in run.settings and not run.words.is_foreign
    longest = max(run.lengths.values())
    if longest <= run.length * (2 if is_cut else 1):
        return PASSED
    slowest = min(run.lengths, key=run.lengths.__getitem__)
    return NotRun(
        f"chain {slowest} has only {counted(run.length, 'draw')} of {longest:,}, so the later "
        "draws of the others were not judged"
    )


def detect_unjudged_sites(evidence: Evidence) -> Outcome:
    run = evidence.run
    if run.unexplained:
        return NotRun(
            f"{quoted(run.unexplained)} is constant or not finite in places, and nothing says "
            "whether that is by design"
        )
    return PASSED if run.watched.any() else NotRun("no parameter moves")
