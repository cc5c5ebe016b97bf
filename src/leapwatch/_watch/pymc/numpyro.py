"""PyMC hands NumPyro a potential of a bare list. This gives that list the model's names."""

import copy
from collections import OrderedDict
from typing import Any

import jax
import numpy as np
import numpyro.infer

from leapwatch._backends.pymc.api import from_pymc
from leapwatch._compat import numpyro as private
from leapwatch._compat.pymc import jax_sampler_model, users_model
from leapwatch._driver.results import state_of
from leapwatch._model.model import Model
from leapwatch._model.translated import Translated
from leapwatch._types import Density, Options, Position, PyTree
from leapwatch._watch.block import notice


class _Potential:
    """An ordered dict is flattened as the list is, so the draws are the same."""

    def __init__(self, potential: Density, model: Translated | None) -> None:
        self._potential, self.leapwatch_model = potential, model

    def __call__(self, position: Position) -> jax.Array:
        return self._potential(list(position.values()))


class PymcRun:
    def __init__(self, kernel: Any, names: list[str], model: Translated | None) -> None:
        self._names, self._model = names, model
        self.kernel = copy.copy(kernel)
        private.set_potential(self.kernel, _Potential(private.potential_fn(kernel), model))

    @classmethod
    def of(cls, mcmc: numpyro.infer.MCMC) -> "PymcRun | None":
        """``None`` unless PyMC is the caller."""
        model = jax_sampler_model()
        if model is None or mcmc.sampler.model is not None:
            return None
        try:
            translated = _translated(users_model(model), model)
        except ValueError as error:
            notice(
                f"the model's variables are shown unconstrained, and its code is not read. {error}"
            )
            return cls(mcmc.sampler, [value.name for value in model.value_vars], None)
        return cls(
            mcmc.sampler, [model.values_to_rvs[v].name for v in model.value_vars], translated
        )

    def options(self, given: Options) -> Options:
        return {"init_params": OrderedDict(zip(self._names, given["init_params"], strict=True))}

    def postprocess(self, position: Position) -> Position:
        """PyMC computes the deterministics that are wanted, afterwards."""
        model: Any = self._model
        draw = Model(model, (), {}).draw_of(dict(position)) if model else position
        return OrderedDict((name, draw[name]) for name in self._names)

    def give_positions(self, mcmc: numpyro.infer.MCMC, twin: numpyro.infer.MCMC) -> None:
        """PyMC expects the unconstrained draws, as a list."""
        run, state = state_of(twin), twin.last_state
        assert run
        positions = run.results(groups=["positions"])["positions"]
        extra: PyTree = jax.tree.map(np.asarray, twin.get_extra_fields(group_by_chain=True))
        lists = {name: list(getattr(state, name).values()) for name in ("z", "z_grad")}
        private.publish(mcmc, (), {}, state._replace(**lists))
        private.set_draws(mcmc, {"z": [positions[name] for name in self._names], **extra})


def _translated(source: object, model: Any) -> Translated:
    is_double = any(value.dtype == "float64" for value in model.value_vars)
    if is_double and not jax.config.jax_enable_x64:
        # Translating would turn float64 on, and so change the program's draws.
        raise ValueError("It is a float64 model, and the program has set JAX to float32.")
    return from_pymc(source).with_data_fixed()
