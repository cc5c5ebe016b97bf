"""The names and coordinates of dimensions, in every group and in replays."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from leapwatch._trace.attributes import renamed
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

    def __init__(self, posterior: xr.Dataset) -> None:
        self._posterior = posterior
        self._origin = int(posterior["chain"][0]) if "chain" in posterior.coords else 0

    def numbers(self, indices: ArrayLike) -> np.ndarray:
        return np.asarray(indices, int) + self._origin

    def axes(self, name: str, shape: Index, is_site: bool = True) -> dict[Hashable, np.ndarray]:
        """The dimensions of one draw of a variable, each with its coordinates."""
        like = self._posterior.data_vars.get(name) if is_site else None
        if like is not None and like.shape[2:] == shape:
            return {dim: like[dim].values for dim in like.dims[2:]}
        # A simplex or a Cholesky factor has fewer free coordinates than entries.
        stem = f"{name}_unconstrained" if is_site else name
        return {f"{stem}_dim_{i}": self.numbers(range(n)) for i, n in enumerate(shape)}

    def dataset(
        self, arrays: Mapping[str, np.ndarray], chains: list[int], lead: tuple[str, ...], kind: str
    ) -> xr.Dataset:
        variables = {}
        coords: dict[Hashable, np.ndarray] = {"chain": self.numbers(chains)}
        for name, array in renamed(arrays).items():
            axes = self.axes(name, array.shape[len(lead) :], kind == "site")
            coords |= axes
            if "draw" in lead:
                coords["draw"] = self.numbers(np.arange(array.shape[1]))
            variables[name] = ((*lead, *axes), array)
        return xr.Dataset(variables, coords)
