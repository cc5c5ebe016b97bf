"""How sites, elements, counts and numbers are written in findings."""

import numpy as np
from numpy.typing import ArrayLike

from leapwatch._report.phrases import subscript
from leapwatch._types import Index


def element(site: str, index: Index | None = None) -> str:
    """``site "scale", index [3]``."""
    return f'site "{site}"' + (f", index {subscript(index)}" if index else "")


def kind_of(values: ArrayLike) -> str:
    """The worst kind of number among these. Reports get shared, so they never quote the data."""
    values = np.asarray(values, float)
    flags = {
        "NaN": np.isnan(values),
        "infinite": np.isinf(values),
        "negative": values < 0,
        "zero": values == 0,
    }
    return next((kind for kind in flags if flags[kind].any()), "positive")


def first_index(flags: ArrayLike) -> Index:
    flags = np.asarray(flags)
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def faulty_index(flags: ArrayLike) -> Index | None:
    """The first flagged element, or None for a scalar or if they all are flagged."""
    flags = np.asarray(flags)
    return None if flags.size > 1 and flags.all() else first_index(flags) or None


def others(flags: ArrayLike) -> str:
    """`` (and 2 more)``, to follow the element that `faulty_index` chose."""
    flags = np.asarray(flags)
    count = int(flags.sum())
    if count < 2:
        return ""
    return f" (all {count} elements)" if count == flags.size else f" (and {count - 1} more)"
