"""Rows that hold NaN in place of a draw: those that damage took, and the padding of short chains.

A trace keeps them, since it is rectangular. A diagnosis must not take them for the model's NaN.
"""

import json
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from leapwatch._record.disk import DiskArray
from leapwatch._record.record import Record
from leapwatch._report.phrases import listed
from leapwatch._timing.timing import Phase
from leapwatch._types import Options

_ATTRIBUTE = "leapwatch_lost"


class Loss(TypedDict):
    """What a damaged file held of one of a record's arrays. ``box`` has each axis's bounds."""

    file: str
    phase: Phase
    group: str
    name: str
    box: list[list[int]]


def loss_attributes(losses: list[Loss]) -> Options:
    return {_ATTRIBUTE: json.dumps(losses)} if losses else {}


def without_losses(record: Record) -> Record:
    """A chain lacks the draws that it lost. Any other array that has a gap is left out."""
    losses: list[Loss] = json.loads(record.attrs.get(_ATTRIBUTE, "[]"))
    if not losses:
        return record
    intact = _intact(record, [loss for loss in losses if loss["phase"] == "sampling"])
    if record.warmup:
        intact.warmup = _intact(record.warmup, [x for x in losses if x["phase"] == "warmup"])
    intact.attrs = {name: value for name, value in record.attrs.items() if name != _ATTRIBUTE}
    intact.note_skipped(f"{listed([loss['file'] for loss in losses])} (damaged or missing)")
    return intact


def without_padding(record: Record) -> Record:
    """xarray fills up the shorter chains with NaN, at either end and in every variable."""
    arrays = [x for group in ("draws", "stats") for x in record.arrays.get(group, {}).values()]
    if not arrays or any(array.dtype.kind != "f" for array in arrays):
        return record
    is_empty = np.ones(arrays[0].shape[:2], bool)
    for array in arrays:
        is_empty &= np.isnan(array).all(axis=tuple(range(2, array.ndim)))
        if not is_empty.any():
            return record
    before = np.logical_and.accumulate(is_empty, axis=1)
    after = np.logical_and.accumulate(is_empty[:, ::-1], axis=1)[:, ::-1]
    # Padding is there only because some other chain has that draw.
    is_padding = (before | after) & ~is_empty.all(axis=0)
    return _without_rows(record, is_padding) if is_padding.any() else record


def _intact(record: Record, losses: list[Loss]) -> Record:
    damaged = {(loss["group"], loss["name"]) for loss in losses}
    arrays = {
        group: {k: x for k, x in own.items() if group == "draws" or (group, k) not in damaged}
        for group, own in record.arrays.items()
    }
    record = replace(record, arrays=arrays)
    # By their numbers, since a trace may have been cut after the loss was noted.
    chains, draws = np.array(record.chains), record.draw_numbers
    if draws is None:
        draws = np.arange(max(record.lengths))
    is_gap = np.zeros((len(chains), len(draws)), bool)
    for loss in losses:
        if loss["group"] == "draws":
            lane, rows = (range(*bounds) for bounds in loss["box"][:2])
            is_gap |= np.outer(np.isin(chains, lane), np.isin(draws, rows))
    return _without_rows(record, is_gap) if is_gap.any() else record


def _without_rows(record: Record, is_gap: np.ndarray) -> Record:
    kept = [np.flatnonzero(~is_gap[chain, :length]) for chain, length in enumerate(record.lengths)]

    def closed_up(array: Any) -> Any:
        if isinstance(array, DiskArray):
            return array.with_rows(kept)
        new = np.zeros_like(array)
        for chain, rows in enumerate(kept):
            new[chain, : len(rows)] = array[chain, rows]
        return new

    arrays = {g: {k: closed_up(x) for k, x in own.items()} for g, own in record.arrays.items()}
    return replace(record, arrays=arrays, lengths=list(map(len, kept)), draw_numbers=None)
