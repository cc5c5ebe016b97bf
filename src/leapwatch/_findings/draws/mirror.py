"""`poor-mixing`: chains that agree once the signs of some sites are flipped, as a factor's are."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.mixing import ROUGH_RHAT, some_draws, worst_rhat
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import code, quoted
from leapwatch._report.report import Kind

# A column tells the side that a draw is on if its mean is this many sds from zero in every chain.
_CLEAR = 3.0


def detect(evidence: Evidence) -> Outcome:
    run = evidence.settled
    if evidence.modes is None or (column := _telling_column(run)) is None:
        return PASSED
    draws = some_draws(run)
    key = run.layout.owners[column]
    elements = draws[key].reshape(*draws[key].shape[:2], -1)
    sign = np.sign(elements[..., column - run.layout.spans[key].start])
    agreeing = [site for site, own in draws.items() if worst_rhat(own) <= ROUGH_RHAT]
    flipped = [site for site in run.layout.shapes if site in draws and site not in agreeing]
    for site in flipped:
        if worst_rhat((draws[site].T * sign.T).T) > ROUGH_RHAT:
            return PASSED
    derived = [site for site in agreeing if site not in run.layout.shapes]
    return Failed(_word(run, column, flipped, derived))


def _telling_column(run: Run) -> int | None:
    means = run.of_x.means
    clearness = np.nan_to_num(np.abs(means) / np.sqrt(run.of_x.variances)).min(0)
    clearness[(means > 0).all(0) | (means < 0).all(0)] = 0
    column = int(np.argmax(clearness))
    return column if clearness[column] >= _CLEAR and run.as_given(column) is not None else None


def _word(run: Run, column: int, flipped: list[str], derived: list[str]) -> Draft:
    key, index = run.layout.locate(column)
    element = ", ".join(["...", *map(str, index or ())])
    flipping = code(
        "import numpy as np",
        f"draws = {run.words.draws}",
        f"sign = np.sign(draws[{key!r}][{element}])",
        *(f"draws[{site!r}] = (draws[{site!r}].T * sign.T).T" for site in flipped),
    )
    message = (
        f"The chains sit in separate modes that mirror each other, and agree once the signs of "
        f"{quoted(flipped)} are flipped together. What does not depend on that sign is unharmed."
    )
    if derived:
        message += f" The chains agree on {quoted(derived)} already, so use that as it is."
    advice = "To give every draw the same sign: {flipping}"
    sites = tuple(dict.fromkeys([key, *flipped]))
    facts = {"flipping": flipping}
    return Draft(Kind.POOR_MIXING, message, sites, index, advice=advice, facts=facts)
