"""`no-gradient`: a parameter that moves the likelihood only in steps."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._report.phrases import quoted
from leapwatch._report.report import Finding, Kind


def detect(evidence: Evidence) -> Outcome:
    target = evidence.model.target
    structure = target.structure
    for site in structure.stepped:
        reached = [name for name in structure.observed if site in structure.inputs[name].every]
        place = structure.steps.get(site)
        where = f", at {place}" if place else ""
        message = (
            f'Site "{site}" reaches {quoted(reached)} only through a comparison, rounding or an '
            f"index{where}. The data then give it no gradient, and each step in the density throws "
            f"NUTS off. Smooth the step, as with {target.wording.sigmoid} or interpolation, or "
            "make the site discrete and sum it out."
        )
        return Failed(Finding(Kind.NO_GRADIENT, message, (site, *reached)))
    return PASSED
