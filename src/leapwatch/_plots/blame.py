"""The sites that a diagnosis blames, which the plots show unless they are told otherwise."""

from dataclasses import replace

import numpy as np
import xarray as xr

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.resolver import examine
from leapwatch._geometry.columns import run_of
from leapwatch._plots.canvas import thinned
from leapwatch._record.names import Names
from leapwatch._record.record import Record
from leapwatch._report.report import Finding, Kind
from leapwatch._trace.selection import Element, element_at

# Enough to find what is to blame, however long the run.
_MOST_DRAWS = 4000


def findings_in(record: Record) -> tuple[Finding, ...]:
    """Those that name a site with a gradient, from the draws alone."""
    length = min(record.lengths[chain] for chain in record.begun)
    kept = thinned(length, max(_MOST_DRAWS // len(record.begun), 100))
    fewer = {
        group: {name: array[:, :length][:, kept] for name, array in arrays.items()}
        for group, arrays in record.arrays.items()
    }
    lengths = [len(range(length)[kept]) if own else 0 for own in record.lengths]
    with np.errstate(all="ignore"):
        run = run_of(replace(record, arrays=fewer, lengths=lengths))
        found = examine(Evidence(run)).findings
    return tuple(f for f in found if f.sites and f.sites[0] in run.gradient_sites)


def blamed_elements(
    findings: tuple[Finding, ...], gradients: xr.Dataset
) -> tuple[xr.Dataset, list[Element]]:
    """The blamed sites, and any single elements of them that the findings name."""
    names = Names.read(gradients.attrs)
    sites = dict.fromkeys(names.variable(site) for f in findings for site in f.sites)
    named = [
        element_at(gradients[names.variable(f.sites[0])], f.index) for f in findings if f.index
    ]
    return gradients[[site for site in sites if site in gradients]], named


def funnel_pair(
    findings: tuple[Finding, ...], gradients: xr.Dataset
) -> tuple[Element, Element] | None:
    names = Names.read(gradients.attrs)
    for finding in findings:
        sites = [names.variable(site) for site in finding.sites[:2]]
        if finding.kind == Kind.FUNNEL and len(sites) == 2 and sites[1] in gradients:
            member, scale = (gradients[site] for site in sites)
            # Each element may have a scale of its own.
            index = finding.index if scale.shape == member.shape else None
            return element_at(member, finding.index), element_at(scale, index)
    return None
