"""Which devices chains run on, how many run at once, and how processes keep in step."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from leapwatch._compat.jax import all_equations, hangs_beside_another
from leapwatch._model.trees import is_key
from leapwatch._types import Array, PyTree

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Placement:
    """One sharding for each state, and how many chunks may be under way at once."""

    shardings: list[Sharding]
    workers: int
    may_call_host: bool = False

    @property
    def spans_processes(self) -> bool:
        return not self.shardings[0].is_fully_addressable

    @property
    def leaves_a_core_free(self) -> bool:
        return self.workers < cores()

    def safe_for(self, hazards: "Hazards") -> "Placement":
        """The same devices, on which chains take turns if running at once could go wrong."""
        device: Any = next(iter(self.shardings[0].device_set))
        on_cpu = device.platform == "cpu"
        races = hazards.calls_host and not self.may_call_host
        return Placement(self.shardings, 1) if races or (hazards.can_hang and on_cpu) else self


class Hazards(NamedTuple):
    """What a program holds that is not safe in several threads at once."""

    calls_host: bool = False
    can_hang: bool = False

    @classmethod
    def of(cls, equations: Sequence[JaxprEqn]) -> "Hazards":
        every = list(all_equations(equations))
        return cls(any(map(_calls_host, every)), any(map(hangs_beside_another, every)))


def _calls_host(equation: JaxprEqn) -> bool:
    if "callback" not in equation.primitive.name:
        return False
    # Equinox, and so diffrax, calls the host only to raise an error.
    stack: Any = equation.source_info.traceback
    files = (Path(code.co_filename) for code in (stack.raw_frames()[0] if stack else ()))
    return not any(file.match("equinox/_errors.py") for file in files)


def cores() -> int:
    """The cores that this process may use, within a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    # Each version of cgroups gives the microseconds allowed, or "max" or -1, and then the period.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / f).read_text() for f in files).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def has_device_each(chains: int, inputs: PyTree) -> bool:
    return 1 < chains <= jax.local_device_count() and len(_home(inputs).device_set) == 1


def place(states: int, parallel: bool, inputs: PyTree) -> Placement:
    """Place ``states`` independent states, given the arrays that they are computed from."""
    home = _home(inputs)
    device: Any = next(iter(home.device_set))
    on_cpu = device.platform == "cpu"
    # With a device each, NumPyro calls the host from several threads too.
    apart = parallel and has_device_each(states, inputs)
    # A CPU's devices are all the same cores, and each would need its own compilation.
    if apart and not on_cpu and jax.config.jax_default_device is None:
        own = [jax.device_put(0, device).sharding for device in jax.local_devices()[:states]]
        return Placement(own, states, apart)
    # An accelerator runs one program at a time, and collectives must start in the same order.
    threads = parallel and on_cpu and len(home.device_set) == 1
    return Placement([home] * states, min(states, cores()) if threads else 1, apart)


def _home(inputs: PyTree) -> Sharding:
    """A copy on each device of the inputs' mesh, or else the device that they are tied to."""
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array) and x.committed]
    if not arrays:
        return jax.device_put(0).sharding
    widest = max((x.sharding for x in arrays), key=lambda sharding: len(sharding.device_set))
    if isinstance(widest, NamedSharding):
        return NamedSharding(widest.mesh, PartitionSpec())
    return widest


def put(tree: PyTree, sharding: Sharding) -> PyTree:
    """``jax.device_put``, also from a copy that each process has to a sharding that spans them."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda leaf: _spread(leaf, sharding), tree)


def _spread(leaf: Array, sharding: Sharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    if is_key(leaf):
        integers = _spread(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(integers, impl=jax.random.key_impl(leaf))
    host = np.asarray(leaf, jax.typeof(leaf).dtype)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def agree(iteration: int, budget: int, stop: bool) -> tuple[int, int | None]:
    """The budget that all processes use next, and the first process that wants to stop, if any."""
    from jax.experimental.multihost_utils import process_allgather

    iterations, budgets, stops = process_allgather(np.array([iteration, budget, stop], np.int32)).T
    if len(set(iterations)) > 1:
        raise RuntimeError(
            f"The processes are at different iterations: {iterations.tolist()}. "
            "To resume, put the checkpoint where every process can read it."
        )
    return int(budgets.min()), int(stops.argmax()) if stops.any() else None
