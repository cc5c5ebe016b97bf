"""A `RunState` as the plain data that a pickle holds."""

import dataclasses
from typing import Any

from leapwatch._driver.state import PHASES, RunState, Schedule, Tally
from leapwatch._pickles import Released
from leapwatch._types import Options

_AS_THEY_ARE = (
    "sampler", "states", "adaptation", "running_seconds", "postprocess_seconds", "stop_reason",
    "states_lost", "lost",
)  # fmt: skip


def to_plain(run: RunState) -> Options:
    """Only real rows go in, and not the room for more. Those in a checkpoint are read."""
    chains = range(run.schedule.chains)
    return {
        **{name: getattr(run, name) for name in _AS_THEY_ARE},
        "schedule": dataclasses.asdict(run.schedule),
        "tallies": [vars(tally) for tally in run.tallies],
        "rows": {phase: [run.rows[phase].rows(chain) for chain in chains] for phase in PHASES},
        "latest": [[rows] if rows else [] for rows in run.latest_rows()],
        "earlier": run.earlier and to_plain(run.earlier),
    }


def from_plain(plain: Options | Released) -> RunState:
    if isinstance(plain, Released):
        plain = _from_format_1(plain)
    known = {name: plain[name] for name in _AS_THEY_ARE if name in plain}
    run = RunState(Schedule(**plain["schedule"]), **known)
    run.earlier = plain["earlier"] and from_plain(plain["earlier"])
    run.tallies = [Tally(**tally) for tally in plain["tallies"]]
    for phase, chains in plain["rows"].items():
        for chain, rows in enumerate(chains):
            run.keep(chain, phase, rows)
    for chain, chunks in enumerate(plain["latest"]):
        for rows in chunks:
            run.watch(chain, rows)
    return run


def _from_format_1(old: Any) -> Options:
    return old.state | {
        "schedule": old.schedule.state,
        "tallies": [tally.state for tally in old.tallies],
        "rows": {phase: table.state[1] for phase, table in old.tables.items()},
        "latest": [window.state["_chunks"] for window in getattr(old, "windows", ())],
    }
