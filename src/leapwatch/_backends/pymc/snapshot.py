"""A PyMC model with what can change in it held still: its data, labels and starting point."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import cloudpickle
import numpy as np
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable

from leapwatch._backends.pymc.evaluate import Points, plain_python, values_at
from leapwatch._model.annotations import Annotations
from leapwatch._report.phrases import quoted


class Snapshot(NamedTuple):
    """All that a translation is made from.

    Attributes:
        data: The value of each shared variable.
        starts: Each free variable's initial value, in unconstrained space.
        shifts: By free variable, what to take off its draws. No prior may depend on such a one.
        hidden: Deterministics to leave out.
    """

    model: pm.Model
    data: dict[TensorVariable, np.ndarray]
    starts: dict[str, np.ndarray]
    annotations: Annotations
    shifts: Mapping[str, TensorVariable] = {}
    hidden: tuple[str, ...] = ()

    @property
    def is_stale(self) -> bool:
        """Whether the model's data have changed since."""
        return not all(v.type.values_eq(v.get_value(borrow=True), x) for v, x in self.data.items())

    def with_data_of(self, expressions: Iterable[TensorVariable]) -> "Snapshot":
        """With the shared variables that these use, such as one that only a ``logp`` names."""
        found = {
            variable: variable.get_value()
            for variable in ancestors(expressions)
            if isinstance(variable, SharedVariable)
            and hasattr(variable, "dtype")
            and variable not in self.data
        }
        return self._replace(data=self.data | found)

    def require_continuous(self) -> None:
        if discrete := [name for name, start in self.starts.items() if start.dtype.kind != "f"]:
            raise ValueError(
                f"NUTS cannot sample the discrete {quoted(discrete)}. Sum discrete variables out, "
                "as pm.Mixture and pymc_extras.marginalize do, and drop the missing values of "
                "discrete observations."
            )

    def of_one_fit(self) -> "Snapshot":
        """Without deterministics, and safe from variables that the program adds afterwards."""
        model = object.__new__(type(self.model))
        for name, part in vars(self.model).items():
            if isinstance(part, list):
                part = list(part)
            elif isinstance(part, dict):
                part = dict(part)
            vars(model)[name] = part
        return self._replace(model=model, hidden=tuple(v.name for v in model.deterministics))

    def draws_at(self, points: Points) -> dict[str, np.ndarray]:
        """The free variables in their own units."""
        free = self.model.free_RVs
        shifted = [rv - self.shifts[rv.name] if rv.name in self.shifts else rv for rv in free]
        with plain_python():
            outputs = dict(zip(self.starts, self.model.replace_rvs_by_values(shifted), strict=True))
            return values_at(self.model, outputs, points, self.data)

    def dumps(self) -> bytes:
        # PyMC's models need cloudpickle.
        return cloudpickle.dumps(self._asdict() | {"annotations": self.annotations._asdict()})

    @classmethod
    def loads(cls, pickled: bytes) -> "Snapshot":
        fields = cloudpickle.loads(pickled)
        return cls(**fields | {"annotations": Annotations(**fields["annotations"])})

    def renewed(self) -> "Snapshot":
        return take_snapshot(self.model)._replace(shifts=self.shifts, hidden=self.hidden)


def take_snapshot(model: pm.Model) -> Snapshot:
    if not model.free_RVs:
        raise ValueError("The model has no free variable, so there is nothing to sample.")
    with plain_python():
        point = model.initial_point(random_seed=0)
        groups = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    starts = {rv.name: point[model.rvs_to_values[rv].name] for rv in model.free_RVs}
    declared = [*model.named_vars.values(), *map(model.rvs_to_values.get, model.observed_RVs)]
    coords, dims = coords_and_dims_for_inferencedata(model)
    dims = {
        name: [dim or f"{name}_dim_{i}" for i, dim in enumerate(own)] for name, own in dims.items()
    }
    arrays = {group: {k: np.array(v) for k, v in own.items()} for group, own in groups.items()}
    return Snapshot(model, {}, starts, Annotations(dims, coords, arrays)).with_data_of(declared)
