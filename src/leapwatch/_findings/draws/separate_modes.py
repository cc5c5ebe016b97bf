"""`poor-mixing`: chains that sit in different modes."""

from dataclasses import replace

import numpy as np

from leapwatch._findings.advice import start_from
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.modes import Modes
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    listed,
    which_chains,
)
from leapwatch._report.report import Kind

# A site is named if its chains' means lie this many of their sds apart.
_APART_SDS = 4.0


def detect_trapped(evidence: Evidence) -> Outcome:
    """All modes but one are negligible."""
    run, modes = evidence.settled, evidence.modes
    if modes is None or not modes.is_lopsided:
        return PASSED
    lost = tuple(sorted(run.chains[i] for group in modes.groups[1:] for i in group))
    advice = "The first holds nearly all the mass of these: start the chains there"
    return Failed(
        start_from(replace(_word(run, modes), chains=lost), advice, run, modes.groups[0][0])
    )


def detect(evidence: Evidence) -> Outcome:
    if evidence.modes is None:
        return PASSED
    advice = (
        "More than one of them may matter, so keep them all. If they mirror each other, constrain "
        "a sign or an order; if not, the chains do not tell their weights."
    )
    return Failed(replace(_word(evidence.settled, evidence.modes), advice=advice))


def _word(run: Run, modes: Modes) -> Draft:
    shown, units = run.means(modes.column)

    def place(group: list[int]) -> str:
        chains = which_chains(sorted(run.chains[i] for i in group))
        return f"{chains} at {shown[group].mean():.3g}"

    message = (
        f"The chains sit in separate modes of {run.layout.label(modes.column)}{units}: "
        f"{listed(list(map(place, modes.groups)))}. A longer run will not help."
    )
    site, index = run.layout.locate(modes.column)
    means, sds = run.of_x.means, np.sqrt(run.of_x.variances)
    others = run.layout.owners[np.ptp(means, axis=0) > _APART_SDS * sds.mean(0)]
    return Draft(Kind.POOR_MIXING, message, tuple(dict.fromkeys([site, *others])), index)
