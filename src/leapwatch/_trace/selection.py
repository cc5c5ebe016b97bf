"""ArviZ's ``var_names`` and ``coords``, and the scalar parameters that they leave."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from leapwatch._arguments import require_counts
from leapwatch._record.names import Names
from leapwatch._types import Index

VarNames = str | Sequence[str] | None
Coords = Mapping[str, Any] | None

_NAMES_LISTED = 20


class Element(NamedTuple):
    """One scalar parameter."""

    title: str
    variable: str
    where: dict[Hashable, int]

    def of(self, group: xr.Dataset) -> np.ndarray:
        return group[self.variable].isel(self.where).values


def select_variables(group: xr.Dataset, var_names: VarNames) -> xr.Dataset:
    known = list(map(str, group.data_vars))
    return group[select_names(known, var_names, Names.read(group.attrs).variable)]


def select_names(
    known: list[str], var_names: VarNames, variable: Callable[[str], str]
) -> list[str]:
    """Those named, or all but those named with a leading ``~``. ``variable`` respells a name."""
    if var_names is None:
        return known
    given = [var_names] if isinstance(var_names, str) else list(var_names)
    names = [f"~{variable(n[1:])}" if n[:1] == "~" else variable(n) for n in map(str, given)]
    excluded = [name[1:] for name in names if name.startswith("~") and name not in known]
    wanted = [name for name in names if name in known or not name.startswith("~")]
    if unknown := [name for name in wanted + excluded if name not in known]:
        more = " and more" if len(known) > _NAMES_LISTED else ""
        raise ValueError(
            f"var_names has {unknown}, but the sites with a gradient are "
            f"{known[:_NAMES_LISTED]}{more}. Observed, deterministic and discrete sites have none."
        )
    pool = wanted or (known if excluded else [])
    return [name for name in dict.fromkeys(pool) if name not in excluded]


def check_coords(coords: Coords, *groups: xr.Dataset) -> None:
    dims = list(dict.fromkeys(dim for group in groups for dim in group.dims))
    if unknown := [dim for dim in coords or {} if dim not in dims]:
        raise ValueError(f"coords has {unknown}, but the dimensions here are {dims}.")


def select_coords(group: xr.Dataset, coords: Coords) -> xr.Dataset:
    """Select along those dimensions that the group has. A single label keeps its dimension."""
    for dim, labels in (coords or {}).items():
        if dim not in group.dims:
            continue
        try:
            chosen = group.sel({dim: labels if isinstance(labels, slice) else np.ravel(labels)})
        except KeyError:
            chosen = None
        if chosen is None or not chosen.sizes[dim]:
            known = np.array2string(group[dim].values, threshold=_NAMES_LISTED, separator=", ")
            raise ValueError(f"coords asks for {dim}={labels!r}, but its labels are {known}.")
        group = chosen
    return group


def choose_panels(
    group: xr.Dataset, limit: int, first: Sequence[Element] = ()
) -> tuple[list[Element], str]:
    """At most ``limit`` panels, and a note on the rest.

    Sites take turns, so that a long vector cannot crowd out the scale that governs it.
    """
    require_counts(1, max_panels=limit)
    turns = itertools.zip_longest(*map(elements, group.data_vars.values()))
    rest = (p for p in itertools.chain.from_iterable(turns) if p and p not in first)
    panels = list(
        itertools.islice(itertools.chain({p.title: p for p in first}.values(), rest), limit)
    )
    if not panels:
        raise ValueError("var_names leaves nothing to plot, or the chosen sites are empty.")
    order = {name: i for i, name in enumerate(group.data_vars)}
    panels.sort(key=lambda panel: order[panel.variable])
    total = sum(int(np.prod(list(_own_sizes(x).values()))) for x in group.data_vars.values())
    if len(panels) == total:
        return panels, ""
    note = f"{len(panels)} of {total} parameters"
    warnings.warn(
        f"Only {note} are plotted. Choose with var_names and coords, or raise max_panels.",
        stacklevel=3,
    )
    return panels, note


def _own_sizes(array: xr.DataArray) -> dict[Hashable, int]:
    lead = ("chain", "draw") if "chain" in array.dims else array.dims[:1]
    return {dim: size for dim, size in array.sizes.items() if dim not in lead}


def title(name: str, labels: Sequence[object]) -> str:
    """As ``arviz.summary`` writes it: ``theta[Choate]``."""
    return f"{name}[{', '.join(map(str, labels))}]" if labels else name


def elements(array: xr.DataArray) -> Iterator[Element]:
    sizes, name = _own_sizes(array), str(array.name)
    values = {dim: array[dim].values for dim in sizes}
    for position in np.ndindex(*sizes.values()):
        index = dict(zip(sizes, position, strict=True))
        yield Element(title(name, [values[dim][i] for dim, i in index.items()]), name, index)


def element_at(array: xr.DataArray, index: Index | None) -> Element:
    """One scalar of a variable: the first, unless there is an index."""
    sizes = list(_own_sizes(array).values())
    number = int(np.ravel_multi_index(index, sizes)) if index else 0
    return next(itertools.islice(elements(array), number, None))
