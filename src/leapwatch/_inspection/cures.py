"""What to do about the operation that made a NaN or an infinity."""

import numpy as np

from leapwatch._inspection.origin import Origin
from leapwatch._report.phrasebook import Phrasebook

# A covariance that is put together from its entries is no larger than this.
_SMALL_MATRIX = 5
_UNDERFLOWS = {"exp", "logistic", "erfc", "erf", "igamma", "igammac", "reduce_prod", "pow"}


def is_wall(origin: Origin) -> bool:
    forbidden = origin.place and origin.operation == "select_n" and np.isinf(origin.result)
    return bool(forbidden) or "cholesky" in origin.function


def is_rounded_away(origin: Origin) -> bool:
    """Whether exact arithmetic would have given a number."""
    behind = origin.behind
    if origin.operation == "log1p":
        return origin.operands == (-1,)
    if origin.operation not in ("log", "div") or behind is None:
        return False
    cancels = (
        behind.operation in ("sub", "add") and len(behind.operands) == 2 and all(behind.operands)
    )
    return cancels or behind.operation in _UNDERFLOWS


def cure(origin: Origin, words: Phrasebook, in_gradient: bool = False) -> str:
    """With ``in_gradient``, the density itself is finite."""
    behind = origin.behind
    if origin.constant and np.isinf(origin.constant[0]).all() and in_gradient:
        return (
            "An infinite constant, such as a bound, is multiplied by zero in the derivative. Leave "
            "that bound out, as with high=None or low=None, or give it a large finite value."
        )
    if is_rounded_away(origin) and not in_gradient:
        if behind and behind.operation in _UNDERFLOWS:
            return (
                f"Its input, from {behind.function}, has underflowed to zero. Stay on the log "
                "scale: use log_prob, logsumexp, log_sigmoid or log_ndtr."
            )
        return (
            "Its input is a difference, such as 1 − cdf, that rounds to zero far in a tail. "
            f"Compute the tail on the log scale, with a log survival function: {words.log_tail}."
        )
    if in_gradient and (origin.is_domain_error or origin.constant):
        return (
            f"A branch of {words.where} that is not taken, like a masked element, still has its "
            "gradient computed: guard its input too."
        )
    if in_gradient and origin.is_overflow:
        return "That overflows: keep its input moderate, by its prior or by clipping it first."
    if in_gradient:
        return (
            f"The derivative does not exist there, and a later {words.where} or mask does not hide "
            "that. Keep the input away from that value: add a small constant to it, or guard it."
        )
    if origin.is_overflow:
        return "That overflows: rescale its input, or stay on the log scale (logits, logsumexp)."
    if "cholesky" in origin.function:
        how = "give it an LKJ prior"
        if max(origin.shape[-1:], default=0) > _SMALL_MATRIX:
            how = "if it is a kernel matrix, add jitter to its diagonal, or use float64"
        return f"The matrix is not positive definite there: {how}."
    if is_wall(origin):
        return "NUTS cannot see such a wall: declare the constraint in the parameter's prior."
    if origin.operation == "gather" and not origin.constant:
        return "An index is probably past the end: they count from 0."
    return "Keep that operation's input in its domain: correct the data, or constrain the prior."
