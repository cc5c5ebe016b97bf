"""`Record`: named arrays by chain and draw, with a committed length for each chain."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from leapwatch._model.trees import empty_aligned
from leapwatch._record.attributes import read_timing
from leapwatch._record.disk import DiskArray
from leapwatch._record.names import Names
from leapwatch._timing.timing import Timing
from leapwatch._types import Groups, Index, Options

# An unfinished run with fewer draws a chain is judged by its latest iterations, if it has this
# many of those.
FEWEST_FOR_GEOMETRY, FEWEST_ROWS = 50, 30
_GROWTH = 8
_LEAST_ROOM = 256


@dataclass(eq=False)
class Record:
    """One phase of a run, under the sites' own names.

    Attributes:
        arrays: By group and name, of shape (chain, draw, ...). Each is NumPy's, or a `DiskArray`.
        lengths: How many rows of each chain are real. The arrays may have room for more.
        attrs: The trace's attributes.
        chains: The chains' numbers.
        dims: The names of each site's leading dimensions, as far as they are known.
        coords: Labels by dimension.
        masses: Each site's diagonal of the inverse mass matrix, of shape (chain, ...).
        dense: That matrix's dense blocks, by their sites.
        observed: The observed data.
        warmup: What was kept of warmup.
        recent: The latest iterations of a young run, kept or not.
        draw_numbers: The rows' numbers, where they do not count from zero.
    """

    arrays: Groups
    lengths: list[int]
    attrs: Options = field(default_factory=dict)
    chains: list[int] = field(default_factory=list)
    dims: dict[str, list[str]] = field(default_factory=dict)
    coords: Options = field(default_factory=dict)
    masses: dict[str, np.ndarray] = field(default_factory=dict)
    dense: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    observed: dict[str, np.ndarray] = field(default_factory=dict)
    warmup: "Record | None" = None
    recent: "Record | None" = None
    draw_numbers: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.chains = list(self.chains) or list(range(len(self.lengths)))

    @classmethod
    def of_chains(cls, chains: Sequence[Groups], /, **fields: Any) -> "Record":
        """From each chain's rows, of shape (draw, ...), however many it has."""
        record, longest = cls({}, [0] * len(chains), **fields), max(map(count_rows, chains))
        for chain, rows in enumerate(chains):
            record.append(chain, rows, longest)
        return record

    def append(self, chain: int, rows: Groups, most: int) -> None:
        """Add rows to a chain, which will never have more than ``most``."""
        start = self.lengths[chain]
        stop = start + count_rows(rows)
        for group, arrays in rows.items():
            kept = self.arrays.setdefault(group, {})
            for name, array in arrays.items():
                if name not in kept or stop > kept[name].shape[1]:
                    kept[name] = self._grown(kept.get(name), array, stop, most)
                kept[name][chain, start:stop] = array
        self.lengths[chain] = stop

    def _grown(
        self, old: np.ndarray | None, like: np.ndarray, needed: int, room: int
    ) -> np.ndarray:
        """Sizes divide the final one, so that the last copy is a small one."""
        while room // _GROWTH >= max(needed, _LEAST_ROOM):
            room //= _GROWTH
        # Integers that have lost some rows have become floats.
        dtype = like.dtype if old is None else np.promote_types(old.dtype, like.dtype)
        new = empty_aligned((len(self.lengths), room, *like.shape[1:]), dtype)
        if old is not None:
            for chain, length in enumerate(self.lengths):
                new[chain, :length] = old[chain, :length]
        return new

    def note_skipped(self, what: str) -> None:
        """Name a part of the source that is not in the record, for a report to pass on."""
        earlier = self.attrs.get("skipped")
        self.attrs["skipped"] = f"{earlier}; {what}" if earlier else what

    def rows(self, chain: int, start: int = 0, groups: Collection[str] | None = None) -> Groups:
        """One chain's rows from ``start`` on."""
        draws = slice(start, self.lengths[chain])
        return self._map(lambda array: _read_only(array[chain, draws]), groups)

    def block(
        self, indices: Iterable[int] | None = None, groups: Collection[str] | None = None
    ) -> Groups:
        """These chains, or all that have begun, cut to the shortest of them."""
        indices = self.begun if indices is None else list(indices)
        length = min(self.lengths[chain] for chain in indices)
        # A slice gives a view, where a list would copy.
        chains = slice(len(indices)) if indices == list(range(len(indices))) else indices

        def cut(array: np.ndarray | DiskArray) -> Any:
            if isinstance(array, DiskArray):
                return array.part(chains, length)
            return _read_only(array[chains, :length])

        return self._map(cut, groups)

    def _map(self, view: Callable[[Any], Any], groups: Collection[str] | None) -> Groups:
        return {
            group: {name: view(array) for name, array in arrays.items()}
            for group, arrays in self.arrays.items()
            if groups is None or group in groups
        }

    @property
    def begun(self) -> list[int]:
        """The indices of the chains that have draws, or of all if none has."""
        every = range(len(self.lengths))
        return [chain for chain in every if self.lengths[chain]] or list(every)

    @property
    def missing(self) -> list[int]:
        """The numbers of the run's chains that have no draws here."""
        missing = [n for n, length in zip(self.chains, self.lengths, strict=True) if not length]
        # The trace of a stopped run cannot hold an empty chain, but has its timing.
        if "stop_reason" in self.attrs and (count := len(self.chain_timings)) > len(self.chains):
            missing += [n for n in range(self.origin, self.origin + count) if n not in self.chains]
        return sorted(missing)

    @property
    def all_lengths(self) -> dict[int, int]:
        """By number, how many draws each chain made, though an export may have cut them since."""
        made = dict(enumerate(np.ravel(self.attrs.get("chain_lengths", [])).tolist(), self.origin))
        here = dict(zip(self.chains, self.lengths, strict=True))
        return dict.fromkeys(self.missing, 0) | {n: max(made.get(n, 0), k) for n, k in here.items()}

    @property
    def is_young(self) -> bool:
        """Whether the run is unfinished, with too few draws to be judged by them."""
        shortest = min(self.lengths[chain] for chain in self.begun)
        return "stop_reason" in self.attrs and shortest < FEWEST_FOR_GEOMETRY

    @property
    def timing(self) -> Timing:
        return read_timing(self.attrs)[0]

    @property
    def chain_timings(self) -> list[Timing]:
        return read_timing(self.attrs)[1]

    @property
    def origin(self) -> int:
        """The number of an array's first element, in the model's own language."""
        return int(self.attrs.get("index_origin", 0))

    @cached_property
    def names(self) -> Names:
        return Names([*self._shapes, *self.arrays.get("positions", ()), *self.dims])

    def axes(self, site: str, shape: Index) -> dict[str, np.ndarray]:
        """The dimensions, each with its labels, of a site's value or of its position."""
        variable, own = self.names.variable(site), self._shapes.get(site, ())
        # A simplex or a Cholesky factor has fewer free coordinates than entries, but the same
        # batch dimensions before them.
        shared = shape if own == shape else shape[:-1]
        given, axes = self._fitting_dims.get(site, []), {}
        for i, size in enumerate(shape):
            if i < len(shared) and own[: i + 1] == shared[: i + 1]:
                dim = given[i] if i < len(given) and given[i] else f"{variable}_dim_{i}"
            else:
                dim = f"{variable}_unconstrained_dim_{i}"
            labels = np.asarray(self.coords.get(dim, ()))
            fits = labels.shape == (size,)
            axes[self.names.dimension(dim)] = labels if fits else self.origin + np.arange(size)
        return axes

    @cached_property
    def _shapes(self) -> dict[str, Index]:
        shapes = {site: array.shape[2:] for site, array in self.arrays.get("draws", {}).items()}
        return {site: array.shape for site, array in self.observed.items()} | shapes

    @cached_property
    def _fitting_dims(self) -> dict[str, list[str]]:
        """``dims``, except where a site's shape contradicts them, as after a postprocess_fn."""
        sizes: dict[str, int] = {}

        def fit(dims: list[str], shape: Index) -> bool:
            named = [(dim, size) for dim, size in zip(dims, shape, strict=False) if dim]
            return len(dims) <= len(shape) and all(sizes.setdefault(d, n) == n for d, n in named)

        known = (site for site in self._shapes if site in self.dims)
        return {site: self.dims[site] for site in known if fit(self.dims[site], self._shapes[site])}


def _read_only(part: np.ndarray) -> np.ndarray:
    # JAX arrays share this memory, and must never change.
    part.flags.writeable = False
    return part


def count_rows(rows: Groups) -> int:
    return next((array.shape[0] for arrays in rows.values() for array in arrays.values()), 0)
