"""A trace's attributes: the format version, the timing and the names of renamed sites."""

import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from leapwatch._driver.recording import Recording
from leapwatch._timing.timing import Timing, timing_from_json, timing_to_json

TRACE_FORMAT = 1


def variable_name(site: str) -> str:
    """A site's name in the trace. netCDF and DataTree read a slash as a path."""
    return site.replace("/", "::")


def renamed(by_site: Mapping[str, Any]) -> dict[str, Any]:
    return {variable_name(site): value for site, value in by_site.items()}


def write_attributes(recording: Recording, sites: Iterable[str]) -> dict[str, Any]:
    timing = recording.timing
    attrs = {
        "leapwatch_format": TRACE_FORMAT,
        "leapwatch_version": version("leapwatch"),
        "leapwatch_timing": timing_to_json(timing),
        "leapwatch_chain_timings": json.dumps(list(map(timing_to_json, recording.chain_timings))),
        "tuning_steps": recording.warmup_source.schedule.warmup,
        "thinning": recording.schedule.thinning,
        **recording.sampler,
    }
    if timing.iteration:
        attrs["sampling_time"] = timing.warmup_seconds + timing.sampling_seconds
    if timing.gradient and not timing.gradient.is_upper_bound:
        attrs["seconds_per_gradient"] = timing.gradient.seconds
    if not recording.finished:
        attrs["stop_reason"] = recording.stop_reason or "not finished"
    if changed := {variable_name(site): site for site in sites if variable_name(site) != site}:
        attrs["leapwatch_site_names"] = json.dumps(changed)
    return attrs


def read_timing(attrs: Mapping[str, Any]) -> tuple[Timing, list[Timing]]:
    """The run's timing and each chain's, from the attributes of ``sample_stats``."""
    if attrs.get("leapwatch_format", TRACE_FORMAT) > TRACE_FORMAT:
        raise ValueError(
            f"This trace has format {attrs['leapwatch_format']}, but this leapwatch reads up to "
            f"{TRACE_FORMAT}. Upgrade leapwatch."
        )
    chains = json.loads(attrs.get("leapwatch_chain_timings", "[]"))
    whole = timing_from_json(attrs.get("leapwatch_timing", "{}"))
    return whole, list(map(timing_from_json, chains))


def site_name(attrs: Mapping[str, Any], variable: str) -> str:
    """Undo `variable_name`."""
    return str(json.loads(attrs.get("leapwatch_site_names", "{}")).get(variable, variable))
