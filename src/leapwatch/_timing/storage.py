"""A `Timing` as JSON. Later fields are kept apart, so that any reader of format 1 still works."""

import dataclasses
import json

from leapwatch._timing.running import Estimate
from leapwatch._timing.timing import Timing
from leapwatch._types import Options

_LATER = ("warmup", "sampling", "drift")


def timing_to_json(timing: Timing) -> str:
    return json.dumps({k: v for k, v in dataclasses.asdict(timing).items() if k not in _LATER})


def phases_to_json(timing: Timing) -> str:
    return json.dumps({k: v for k, v in dataclasses.asdict(timing).items() if k in _LATER})


def timing_from_json(text: str, phases: str = "{}") -> Timing:
    return _rebuild(json.loads(text) | json.loads(phases))


def _rebuild(fields: Options) -> Timing:
    parts: Options = {
        name: _rebuild(value) if name in _LATER else Estimate(**value)
        for name, value in fields.items()
        if isinstance(value, dict)
    }
    if fields.get("drift"):
        parts["drift"] = tuple(fields["drift"])
    return Timing(**(fields | parts))
