"""The other ways in which the same gradient could be computed."""

import platform
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

from leapwatch._benchmark.programs import Mode
from leapwatch._benchmark.subject import Subject
from leapwatch._compat.jax import enable_x64
from leapwatch._types import Array

AXES = ("mode", "precision", "device")


@dataclass(frozen=True)
class Variant:
    """One change to the first row. Its subject is built, compiled and run within ``context``."""

    name: str
    setting: str
    build: Callable[[], Subject]
    mode: Mode
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    dtype: str | None = None


def current_device() -> Any:
    return jnp.zeros(()).device


def environment() -> dict[str, str]:
    """What a timing depends on besides the model."""
    device = current_device()
    return {
        "device": f"{device.platform}:{device.id}",
        "device_kind": device.device_kind,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: version(name) for name in ("leapwatch", "numpyro", "jax", "jaxlib", "numpy")},
    }


def variants(
    subject: Subject,
    mode: Mode,
    axes: Collection[str],
    versions: Mapping[str, Callable[[], Subject]],
) -> Iterator[Variant]:
    """Each differs from ``subject`` in one thing."""
    if "mode" in axes:
        other: Mode = "forward" if mode == "reverse" else "reverse"
        setting = f"NUTS(..., forward_mode_differentiation={other == 'forward'})"
        yield Variant(f"{other} mode", setting, lambda: subject, other)
    if "precision" in axes:
        wide = jnp.result_type(float) != np.float64
        dtype = "float64" if wide else "float32"
        cast = partial(subject.with_arrays, partial(_cast, dtype))
        setting = f"numpyro.enable_x64({wide})"
        yield Variant(dtype, setting, cast, mode, partial(enable_x64, wide), dtype)
    if "device" in axes:
        for kind, backend in jax.extend.backend.backends().items():
            for index, device in enumerate(backend.local_devices()):
                if device != current_device():
                    move = partial(subject.with_arrays, partial(_move, device))
                    setting = f"jax.default_device(jax.devices({kind!r})[{index}])"
                    context = partial(jax.default_device, device)
                    yield Variant(f"{kind}:{index}", setting, move, mode, context)
    for name, build in versions.items():
        yield Variant(str(name), f"versions[{name!r}]", build, mode)


def _cast(dtype: str, array: Array) -> Any:
    # Integers are copied too: JAX 0.12 remembers the dtype it gave a NumPy array by its identity.
    return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array.copy()


def _move(device: Any, array: Array) -> Any:
    return jax.device_put(array, device) if isinstance(array, jax.Array) else array
