"""Two identities that draws from the posterior and their gradients must satisfy.

For a smooth density that vanishes at infinity, integration by parts gives E[g] = 0 and
E[(x − μ) g] = −1: Stein (1981), Annals of Statistics 9(6), lemma 1, for the normal case.
"""

from dataclasses import dataclass

import numpy as np

from leapwatch._geometry.blocks import batches
from leapwatch._geometry.mixing import effective_size
from leapwatch._geometry.run import Run


@dataclass(frozen=True)
class Identities:
    """Each array has a row for E[g] and one for E[(x − μ) g] + 1, and a column for each parameter.

    Attributes:
        error: The standard error, from the ESS.
    """

    miss: np.ndarray
    error: np.ndarray
    ess: np.ndarray


def identities(run: Run, least_miss: float = 0.0, least_score: float = 0.0) -> Identities:
    """The error is NaN where the miss is less than ``least_miss``, as ESS is slow to find."""
    miss, error, ess = np.full((3, 2, run.g.shape[2]), np.nan)
    for part in batches(run.g):
        g = run.g[..., part].astype(float)
        product = (run.x[..., part] - run.of_x.mean[part]) * g + 1
        for row, term in enumerate([g, product]):
            miss[row, part], sd = term.mean((0, 1)), term.std((0, 1))
            unit = sd if term is g else 1.0
            # No error is below that of independent draws by much, so few misses need an ESS.
            least = np.maximum(least_miss * unit, least_score * sd / np.sqrt(run.total))
            large = np.flatnonzero((np.abs(miss[row, part]) >= least) & (sd > 0))
            if len(large):
                found = effective_size(term[..., large] / sd[large])
                ess[row, part.start + large] = found
                error[row, part.start + large] = sd[large] / np.sqrt(found)
    return Identities(miss, error, ess)
