"""`Probe`: gradients at points that the host chooses, all of them counted."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from leapwatch._programs.shared import compile_shared
from leapwatch._timing import clock
from leapwatch._types import Program
from leapwatch._warmup.state import Centring, cast
from leapwatch._warmup.transform import Space, carry_gradient
from leapwatch._warmup.work import gradient_work
from leapwatch._wrapper.wrapper import tracing

_log = logging.getLogger("leapwatch")


class Recentred(NamedTuple):
    """A position and the potential's gradient in the recentred variables, and the log volume."""

    y: np.ndarray
    slope: np.ndarray
    volume: float


class Probe:
    """The model's gradient is compiled once. A change of variables is a program of its own.

    Attributes:
        compile_seconds: The time that has gone into tracing those, and waiting for them.
    """

    def __init__(self, space: Space, dtype: np.dtype, forward: bool) -> None:
        self.space, self.dtype, self.forward, self.count = space, dtype, forward, 0
        self.compile_seconds = 0.0
        self._blank = jax.ShapeDtypeStruct((space.layout.size,), dtype)
        # By whether they are for a conditional map.
        self._bridges: dict[bool, Future[Program]] = {}

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The potential and its gradient."""
        self.count += 1
        slope, value = self._gradient(x.astype(self.dtype))
        return float(value), np.asarray(slope, float)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return self.at(x)[1]

    @cached_property
    def work(self) -> float:
        """That of a plain gradient."""
        return gradient_work(self._traced, self._blank.size)

    @cached_property
    def conditional_work(self) -> tuple[float, float]:
        """The work of a plain gradient and of one through the conditional map, if there can be."""
        space = self.space
        if not space.wiring.latent or self.forward:
            return 1.0, np.inf
        centring = space.with_conditional(space.identity().centring, np.zeros(space.layout.size))
        centring = jax.device_put(cast(centring, self.dtype))

        def potential(y: jax.Array) -> jax.Array:
            x, volume = space.to_model(centring, y)
            return space.potential(x) - volume

        try:
            with self._compiling():
                traced = jax.jit(jax.grad(potential)).trace(self._blank)
            return self.work, gradient_work(traced, self._blank.size)
        # These are how JAX says that an operation, such as an ODE's solver, has one derivative.
        except (TypeError, ValueError, NotImplementedError) as error:
            _log.info("Tuning skips the latent block, which has no third derivative: %r", error)
            return 1.0, np.inf

    def admit(self, centring: Centring) -> Centring:
        """A centring that is ready for `to_model` and `from_model`. Starts to compile them."""
        admitted = jax.device_put(cast(centring.in_use(), self.dtype))
        if self.space.recentres(admitted) and bool(admitted.conditional) not in self._bridges:
            types = admitted, self._blank, self._blank, self._flags(None)
            with self._compiling():
                traced = jax.jit(self._bridge).trace(*types)
                self._bridges[bool(admitted.conditional)] = compile_shared(traced)
        return admitted

    def to_model(self, admitted: Centring, y: np.ndarray) -> np.ndarray:
        return self._cross(admitted, y, y, None)[0] if self.space.recentres(admitted) else y

    def from_model(
        self, admitted: Centring, x: np.ndarray, slope: np.ndarray, without: str | None = None
    ) -> Recentred:
        """The gradient can be had ``without`` the prior of one effect."""
        if not self.space.recentres(admitted):
            return Recentred(x, slope, 0.0)
        _, y, slope, volume = self._cross(admitted, x, slope, without)
        return Recentred(y, slope, float(volume))

    def each_from_model(
        self, centring: Centring, x: np.ndarray, slope: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For positions and gradients with leading axes."""
        admitted = self.admit(centring)
        if not self.space.recentres(admitted):
            return x, slope
        y, carried = np.empty_like(x), np.empty_like(x)
        for index in np.ndindex(x.shape[:-1]):
            y[index], carried[index], _ = self.from_model(admitted, x[index], slope[index])
        return y, carried

    def recentred_potential(
        self, admitted: Centring
    ) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Like `at`, in the recentred variables."""

        def evaluate(y: np.ndarray) -> tuple[float, np.ndarray]:
            x = self.to_model(admitted, y)
            potential, slope = self.at(x)
            found = self.from_model(admitted, x, slope)
            return potential - found.volume, found.slope

        return evaluate

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        began = clock.now()
        with tracing():
            yield
        self.compile_seconds += clock.now() - began

    @cached_property
    def _traced(self) -> jax.stages.Traced:
        derive = jax.jacfwd if self.forward else jax.grad
        both = derive(lambda x: (self.space.potential(x),) * 2, has_aux=True)
        return jax.jit(both).trace(self._blank)

    @cached_property
    def _gradient(self) -> Program:
        with self._compiling():
            return compile_shared(self._traced).result()

    def _bridge(
        self, centring: Centring, at: jax.Array, slope: jax.Array, left_out: dict[str, jax.Array]
    ) -> tuple[jax.Array, ...]:
        """Both ways across, since one program compiles sooner than two."""
        space = self.space

        def own_priors(x: jax.Array) -> jax.Array | float:
            return sum((left_out[s] * p for s, p in space.priors(centring, x).items()), 0.0)

        y = space.from_model(centring, at).value
        slope += jax.grad(own_priors)(at)
        carried = carry_gradient(lambda y: space.to_model(centring, y), y, slope, -1)
        return space.to_model(centring, at).value, y, *carried

    def _cross(
        self, admitted: Centring, at: np.ndarray, slope: np.ndarray, without: str | None
    ) -> list[np.ndarray]:
        if not (future := self._bridges[bool(admitted.conditional)]).done():
            with self._compiling():
                wait([future])
        bridge = future.result()
        inputs = at.astype(self.dtype), slope.astype(self.dtype), self._flags(without)
        return [np.asarray(each, float) for each in bridge(admitted, *inputs)]

    def _flags(self, chosen: str | None) -> dict[str, np.ndarray]:
        return {s: np.asarray(s == chosen, self.dtype) for s in self.space.wiring.effects}
