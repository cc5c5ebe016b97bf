"""A trace's attributes: the format version, the settings and the timing."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from leapwatch._driver.recording import Recording
from leapwatch._timing.storage import phases_to_json, timing_from_json, timing_to_json
from leapwatch._timing.timing import Timing
from leapwatch._trace.names import Names
from leapwatch._types import Options

TRACE_FORMAT = 1


def write_attributes(recording: Recording, names: Names) -> dict[str, Any]:
    attrs = {
        "leapwatch_format": TRACE_FORMAT,
        "leapwatch_version": version("leapwatch"),
        **write_timing(recording.timing, recording.chain_timings),
        "tuning_steps": recording.warmup_source.schedule.warmup,
        "thinning": recording.schedule.thinning,
        **recording.sampler,
    }
    if not recording.finished:
        attrs["stop_reason"] = recording.stop_reason or "not finished"
        attrs["iterations_left"] = sum(
            recording.schedule.total - t.iteration for t in recording.tallies
        )
    return attrs | names.attributes()


def write_timing(timing: Timing, chains: list[Timing]) -> Options:
    attrs: Options = {
        "leapwatch_timing": timing_to_json(timing),
        "leapwatch_chain_timings": json.dumps(list(map(timing_to_json, chains))),
        "leapwatch_phase_timings": json.dumps([phases_to_json(t) for t in (timing, *chains)]),
    }
    if timing.iteration:
        attrs["sampling_time"] = timing.warmup_seconds + timing.sampling_seconds
    if timing.gradient and not timing.gradient.is_upper_bound:
        attrs["seconds_per_gradient"] = timing.gradient.seconds
    return attrs


def read_timing(attrs: Mapping[str, Any]) -> tuple[Timing, list[Timing]]:
    """The run's timing and each chain's, from the attributes of ``sample_stats``."""
    if attrs.get("leapwatch_format", TRACE_FORMAT) > TRACE_FORMAT:
        raise ValueError(
            f"This trace has format {attrs['leapwatch_format']}, but this leapwatch reads up to "
            f"{TRACE_FORMAT}. Upgrade leapwatch."
        )
    texts = [attrs.get("leapwatch_timing", "{}")]
    texts += json.loads(attrs.get("leapwatch_chain_timings", "[]"))
    phases = json.loads(attrs.get("leapwatch_phase_timings", "[]")) or ["{}"] * len(texts)
    whole, *chains = map(timing_from_json, texts, phases)
    return whole, chains
