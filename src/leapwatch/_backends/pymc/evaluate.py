"""Evaluates a model with PyMC's own functions, at positions that are given by free variable."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph import Variable, clone_replace
from pytensor.tensor.random.type import RandomType

from leapwatch._compat.pymc import compiled_density

# By free variable, its unconstrained values. The first axis is over the points.
Points = Mapping[str, np.ndarray]


@contextlib.contextmanager
def plain_python() -> Iterator[None]:
    """PyTensor would compile C or Numba code for expressions that are evaluated only once."""
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE", traceback__limit=0):
        yield


def value_names(model: pm.Model) -> dict[str, str]:
    """For each free variable, the name of its unconstrained value, such as ``tau_log__``."""
    return {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}


def split_by_site(flat: np.ndarray, like: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut the last axis into arrays that are shaped as those of ``like``, in their order."""
    ends = np.cumsum([np.size(each) for each in like.values()])
    parts = zip(like, np.split(flat, ends[:-1], axis=-1), strict=True)
    return {site: x.reshape(flat.shape[:-1] + np.shape(like[site])) for site, x in parts}


class OwnDensity:
    """The log-density that a step of PyMC's has compiled, with the data that it has now."""

    def __init__(self, function: Any, sites: Sequence[str]) -> None:
        self._function, self._sites = function, sites
        self._data = {shared: shared.get_value(borrow=True) for shared in function.get_shared()}

    @classmethod
    def of(cls, step: object, model: pm.Model) -> "OwnDensity | None":
        found = compiled_density(step)
        if found is None:
            return None
        function, values = found
        # With a minibatch, a later call would give another gradient than the sampler had.
        if any(isinstance(shared.type, RandomType) for shared in function.get_shared()):
            return None
        return cls(function, [model.values_to_rvs[value].name for value in values])

    def __call__(self, points: Points) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The log-density at each point, and its gradient."""
        function = self._as_sampled()
        count = len(points[self._sites[0]])
        flat = np.hstack([points[site].reshape(count, -1) for site in self._sites])
        flat = flat.astype(function.maker.inputs[0].variable.dtype)
        lp, gradient = np.empty(count, flat.dtype), np.empty_like(flat)
        for row, position in enumerate(flat):
            lp[row], gradient[row] = function(position)
        return lp, split_by_site(gradient, {site: points[site][0] for site in self._sites})

    def _as_sampled(self) -> Any:
        """``pm.set_data`` may have been called since."""
        changed = {}
        for shared, value in self._data.items():
            if shared.get_value(borrow=True) is not value:
                changed[shared] = pytensor.shared(value, shape=shared.type.shape)
        return self._function.copy(swap=changed) if changed else self._function


def values_at(
    model: pm.Model,
    outputs: Mapping[str, Variable],
    points: Points,
    data: Mapping[Variable, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Expressions of the unconstrained values, at each point. ``data`` replaces the model's."""
    constants = {shared: shared.type.make_constant(x) for shared, x in (data or {}).items()}
    inputs = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
    expressions = clone_replace(list(outputs.values()), constants)
    function = pm.compile(list(inputs.values()), expressions, on_unused_input="ignore")
    columns = [points[site].astype(value.dtype) for site, value in inputs.items()]
    rows = [function(*map(np.asarray, position)) for position in zip(*columns, strict=True)]
    return {name: np.array([row[i] for row in rows]) for i, name in enumerate(outputs)}
