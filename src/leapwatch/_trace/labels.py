"""The names and coordinates of dimensions, in every group and in replays."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from leapwatch._trace.names import Names
from leapwatch._types import Index


def fitting_dims(
    dims: Mapping[str, list[str]], shapes: Mapping[str, Index]
) -> dict[str, list[str]]:
    """The plates' names, except where a site's shape contradicts them, as after postprocess_fn."""
    sizes: dict[str, int] = {}
    return {
        site: dims[site]
        for site, shape in shapes.items()
        if 0 < len(dims.get(site, ())) <= len(shape)
        and all(sizes.setdefault(dim, n) == n for dim, n in zip(dims[site], shape, strict=False))
    }


class Labels:
    """Names dimensions and coordinates the way that the posterior does."""

    def __init__(self, posterior: xr.Dataset, names: Names) -> None:
        self._posterior, self.names = posterior, names
        self._origin = int(posterior["chain"][0]) if "chain" in posterior.coords else 0

    def numbers(self, indices: ArrayLike) -> np.ndarray:
        return np.asarray(indices, int) + self._origin

    def axes(self, name: str, shape: Index, is_site: bool = True) -> dict[Hashable, np.ndarray]:
        """The dimensions of one draw of a variable, each with its coordinates."""
        like = self._posterior.data_vars.get(name) if is_site else None
        axes: dict[Hashable, np.ndarray] = {}
        if like is not None:
            # A simplex or a Cholesky factor has fewer free coordinates than entries, but the same
            # batch dimensions before them.
            shared = shape if like.shape[2:] == shape else shape[:-1]
            for dim, size in zip(like.dims[2:], shared, strict=False):
                if like.sizes[dim] != size:
                    break
                axes[dim] = like[dim].values
        stem = f"{name}_unconstrained" if is_site else name
        rest = range(len(axes), len(shape))
        return axes | {f"{stem}_dim_{i}": self.numbers(range(shape[i])) for i in rest}

    def dataset(
        self, arrays: Mapping[str, np.ndarray], chains: list[int], lead: tuple[str, ...], kind: str
    ) -> xr.Dataset:
        variables = {}
        coords: dict[Hashable, np.ndarray] = {"chain": self.numbers(chains)}
        for name, array in (self.names.keys(arrays) if kind == "site" else arrays).items():
            axes = self.axes(name, array.shape[len(lead) :], kind == "site")
            coords |= axes
            if "draw" in lead:
                coords["draw"] = self.numbers(np.arange(array.shape[1]))
            variables[name] = ((*lead, *axes), array)
        return xr.Dataset(variables, coords)
