"""The statistics of PyMC's NUTS and of nutpie, and ours."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

# Those that we have too, by either sampler's name for them.
OUR_NAMES = {
    "accept": "acceptance_rate",
    "depth": "tree_depth",
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "maxdepth_reached": "reached_max_treedepth",
    "mean_tree_accept": "acceptance_rate",
    "model_logp": "lp",
    "n_steps": "n_steps",
    "perf_counter_diff": "perf_counter_diff",
    "reached_max_treedepth": "reached_max_treedepth",
    "step_size": "step_size",
    "tree_size": "n_steps",
}


def their_statistics(
    ours: Mapping[str, np.ndarray], dtypes: Mapping[str, DTypeLike], in_warmup: bool
) -> dict[str, np.ndarray]:
    """One for each of ``dtypes``. Those that we lack are NaN, or ``None`` if they are objects."""
    shape = ours["lp"].shape
    known = {name: ours[own] for name, own in OUR_NAMES.items() if own in ours}
    known |= dict.fromkeys(("tune", "tuning"), np.full(shape, in_warmup))
    if in_warmup:
        known["divergences"] = np.zeros(shape)
    else:
        known["divergences"] = np.cumsum(ours["diverging"], axis=-1)
        known["step_size_bar"] = ours["step_size"]
    return {
        name: np.array(known[name], dtype) if name in known else _missing(shape, np.dtype(dtype))
        for name, dtype in dtypes.items()
    }


def _missing(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An integer has no value for this, and gets 0, as it does from nutpie."""
    return np.full(shape, {"f": np.nan, "O": None}.get(dtype.kind, 0), dtype)
