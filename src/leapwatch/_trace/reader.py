"""The one reader of runs: every source that a user may pass, as a `Record`.

ArviZ, xarray and zarr take seconds to import, so each is imported only for a source that needs it.
"""

import os
from typing import TYPE_CHECKING

import numpyro.infer

from leapwatch._driver.results import Results
from leapwatch._record.gaps import without_losses
from leapwatch._record.record import Record
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._trace.runs import record_of

if TYPE_CHECKING:
    from leapwatch._compat.arviz import Datasets, Trace


def read_record(source: object) -> Record:
    """Whichever sampler made the run, its statistics and attributes have our names."""
    if isinstance(source, numpyro.infer.MCMC | Results | PymcFit):
        return without_losses(record_of(source))
    found = read_source(source)
    return without_losses(found) if isinstance(found, Record) else _record_of_trace(found)


def read_groups(source: object) -> "Datasets":
    """The same with labels, to select by."""
    from leapwatch._trace.export import groups_from_record

    return groups_from_record(read_record(source))


def read_source(source: object) -> "Record | Trace":
    """A checkpoint or CmdStan's files as a record, and a trace or its file as a trace."""
    if isinstance(source, Record):
        return source
    if not isinstance(source, str | os.PathLike):
        from leapwatch._compat.arviz import is_trace

        if is_trace(source):
            return source
    from leapwatch._trace.files import read_files

    return read_files(source)


def _record_of_trace(trace: "Trace") -> Record:
    from leapwatch._compat.arviz import groups_of
    from leapwatch._trace.foreign import in_our_terms
    from leapwatch._trace.groups import record_from_groups

    attrs = {str(name): value for name, value in trace.attrs.items()}
    return in_our_terms(without_losses(record_from_groups(groups_of(trace), attrs)))
