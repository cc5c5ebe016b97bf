"""Small runs that other samplers really made, in ``other_samplers*.tar.xz``.

``make_other_samplers.py`` made them, and their ``versions`` files say with what. CmdStan's
files are as it wrote them. The traces were saved with xarray, as netCDF.
"""

import tarfile
from pathlib import Path

import numpy as np

GROUPS = [1.5, -0.5, 0.0, 2.0]
YEAR = np.arange(60.0, 90.0)
HEIGHT = np.round(0.3 * YEAR + 2 * np.sin(7 * YEAR), 1)
# The means of independent normals, whose sds are a tenth of them.
MEANS = np.arange(1.0, 7.0).reshape(2, 3)


def unpack(folder):
    for file in Path(__file__).parent.glob("other_samplers*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
    return Path(folder)
