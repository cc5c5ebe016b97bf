"""What can be recentred. Unlike a transform's numbers, it is fixed when the loop is compiled."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np

from leapwatch._types import Options

EffectKind = Literal["independent", "coupled", "correlated"]


class EffectWires(NamedTuple):
    """A site whose prior has a location and a latent scale.

    Attributes:
        kind: Whether the data couple its elements, or its prior correlates them, or neither.
        scales: The sites that its prior's scale depends on.
        rivals: The columns that can explain the same data, such as an intercept.
    """

    kind: EffectKind
    scales: list[str]
    rivals: np.ndarray


class BlockWires(NamedTuple):
    """Other columns that scales squeeze, if ``centred``, or else multiply.

    Attributes:
        drivers: The columns of those scales: a row for each of ours, or one row for all.
        coupled: Whether the columns depend on each other, and so need a basis.
    """

    columns: np.ndarray
    drivers: np.ndarray
    centred: bool
    coupled: bool


class LatentWires(NamedTuple):
    """Columns that may be about normal given all the others. If ``is_normal``, exactly so."""

    columns: np.ndarray
    is_normal: bool


class Wiring(NamedTuple):
    """All that can be recentred in one model.

    Attributes:
        released: The fixed centring of a kernel from a pickle of format 1.
        joined: Small effects that no other depends on, which are recentred as one vector.
    """

    effects: Mapping[str, EffectWires] = MappingProxyType({})
    blocks: Sequence[BlockWires] = ()
    latent: LatentWires | None = None
    released: Sequence[Options] = ()
    joined: Sequence[str] = ()
