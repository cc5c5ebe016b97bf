"""The labels and data of a model that was written in another library."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Annotations(NamedTuple):
    """What a trace needs besides the draws. ``data`` holds arrays by group and name."""

    dims: Mapping[str, list[str]]
    coords: Mapping[str, object]
    data: Mapping[str, Mapping[str, np.ndarray]]
