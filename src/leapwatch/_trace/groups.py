"""Reads the groups of a trace, in our names, as a `Record`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

import numpy as np
import xarray as xr

from leapwatch._record.layout import GROUP_NAMES
from leapwatch._record.names import Names
from leapwatch._record.record import Record
from leapwatch._report.phrases import quoted
from leapwatch._types import Options

_ROWS = ("chain", "draw")


def record_from_groups(groups: Mapping[str, xr.Dataset], attrs: Options) -> Record:
    """Arrays in memory are shared. A variable that is not real numbers by draw is only named."""
    if not groups.keys() & {"posterior", "sample_stats"}:
        raise ValueError(
            f"This trace has no posterior group, only {list(groups)}. Pass one that holds draws."
        )
    posterior = groups.get("posterior", xr.Dataset())
    if posterior.data_vars and not set(_ROWS) <= set(posterior.dims):
        raise ValueError(
            f"The posterior has dimensions {list(posterior.dims)}, and a diagnosis needs chain and "
            "draw. To choose one chain, keep the dimension: sel(chain=[0])."
        )
    attrs = {**attrs, **posterior.attrs, **getattr(groups.get("sample_stats"), "attrs", {})}
    record = _phase(groups, "", attrs)
    assert record
    read = set(map(Names.read(attrs).variable, record.arrays.get("draws", ())))
    if unread := [str(k) for k, x in posterior.data_vars.items() if x.size and k not in read]:
        record.note_skipped(f"{quoted(unread)} (not real numbers by chain and draw)")
    # A zarr store of nutpie's has the labels of its flat vectors with the statistics.
    stats = groups.get("sample_stats", xr.Dataset())
    record.coords = {
        str(k): x.values for k, x in stats.coords.items() if x.ndim == 1 and k not in _ROWS
    } | record.coords
    return replace(
        record, warmup=_phase(groups, "warmup_", attrs), recent=_phase(groups, "recent_", attrs)
    )


def labels_of(posterior: xr.Dataset, names: Names) -> Options:
    """The ``dims`` and ``coords`` of a record with these draws."""
    dims = {
        names.site(str(name)): [str(dim) for dim in variable.dims if dim not in _ROWS]
        for name, variable in posterior.data_vars.items()
    }
    named = (dim for dim in (*posterior.dims, *posterior.indexes) if dim not in _ROWS)
    coords = {str(dim): posterior[dim].values for dim in named}
    return {"dims": dims, "coords": coords}


def _phase(groups: Mapping[str, xr.Dataset], prefix: str, attrs: Options) -> Record | None:
    own = {ours: groups.get(prefix + theirs) for ours, theirs in GROUP_NAMES.items()}
    like = own["draws"] if own["draws"] is not None else own["stats"]
    if like is None:
        return None
    names = Names.read(attrs)

    def by_site(group: xr.Dataset | None, lead: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {names.site(name): x for name, x in _arrays(group, like, lead).items()}

    def numbers(dim: str) -> list[int]:
        return (
            like[dim].values.tolist() if dim in like.dims and like[dim].dtype.kind in "iu" else []
        )

    dense = groups.get("dense_inverse_mass_matrix", xr.Dataset())
    return Record(
        {ours: by_site(group, _ROWS) for ours, group in own.items() if group is not None},
        [like.sizes.get("draw", 0)] * like.sizes.get("chain", 1),
        attrs,
        numbers("chain"),
        masses=by_site(groups.get("inverse_mass_matrix"), ("chain",)),
        dense={
            tuple(map(names.site, json.loads(dense[name].attrs["sites"]))): block
            for name, block in _arrays(dense, like, ("chain",)).items()
        },
        draw_numbers=np.array(numbers("draw")) if numbers("draw") else None,
        **labels_of(groups.get("posterior", xr.Dataset()), names),
    )


def _arrays(
    group: xr.Dataset | None, like: xr.Dataset, lead: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """A group's numeric variables, for the chains and draws that ``like`` has."""
    if group is None or not set(lead) <= set(group.dims) & set(like.dims):
        return {}
    for dim in lead:
        if not np.array_equal(group[dim], like[dim]):
            if not np.isin(like[dim], group[dim]).all():
                return {}
            group = group.sel({dim: like[dim].values})
    found = {
        str(name): _with_numbers(variable.transpose(*lead, ...).values)
        for name, variable in group.data_vars.items()
        if set(lead) <= set(variable.dims)
        and all(size for dim, size in variable.sizes.items() if dim not in lead)
    }
    return {name: values for name, values in found.items() if values.dtype.kind in "biuf"}


def _with_numbers(values: np.ndarray) -> np.ndarray:
    """Booleans become objects when xarray pads them with NaN."""
    if values.dtype == object and all(isinstance(x, Real | np.bool_) for x in values.flat):
        return values.astype(float)
    return values
