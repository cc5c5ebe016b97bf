"""What a timing depends on besides the model."""

import platform
from importlib.metadata import version

from leapwatch._benchmark.variants import current_device

_LIBRARIES = ("leapwatch", "numpyro", "jax", "jaxlib", "numpy")


def environment() -> dict[str, str]:
    device = current_device()
    return {
        "device": f"{device.platform}:{device.id}",
        "device_kind": device.device_kind,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{library: version(library) for library in _LIBRARIES},
    }
