"""CmdStan's files as a `Record`. ArviZ 1.x has no reader of them, and 0.x reads no gradients."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from leapwatch._record.attributes import TRACE_FORMAT
from leapwatch._record.record import Record
from leapwatch._report.phrases import listed
from leapwatch._trace import flat
from leapwatch._trace.foreign_timing import Spent, timing_attributes
from leapwatch._trace.stan_csv import OtherMethod, StanCsv, mentions_stan_columns, read_stan_csv
from leapwatch._types import Groups, Options

_STATS = {
    "lp__": ("lp", float),
    "accept_stat__": ("acceptance_rate", float),
    "stepsize__": ("step_size", float),
    "treedepth__": ("tree_depth", int),
    "n_leapfrog__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "energy__": ("energy", float),
}
# What the chains of one run have in common. The first ``file`` is the data's.
_SHARED = ("model", "file", "num_samples", "num_warmup", "thin", "metric", "max_depth", "delta")
_MILLISECOND = 1e-3


class _StanChain(NamedTuple):
    number: int
    output: StanCsv
    diagnostic: StanCsv | None

    @property
    def rows(self) -> int:
        """While they are being written, one file may be ahead of the other."""
        return min(len(file.rows) for file in (self.output, self.diagnostic) if file)

    def span(self, phase: str) -> range:
        warm = min(self.output.warmup_rows, self.rows)
        return range(warm) if phase == "warmup" else range(warm, self.rows)


def read_cmdstan(paths: Sequence[Path]) -> Record:
    """The output of CmdStan's other methods is left out, if there are chains beside it."""
    files, others = [], {}
    for path in {p.resolve(): p for p in paths}.values():
        try:
            files.append(read_stan_csv(path))
        except OtherMethod as error:
            others[path.name] = error
    if not files:
        raise next(iter(others.values()))
    chains = _chains(files)
    output = chains[0].output
    attrs = _settings(output) | _progress(chains)
    attrs |= _timing([chain.output for chain in chains])
    if others:
        attrs["skipped"] = f"{listed(list(others))} (from another method than sample)"
    try:
        return _record(chains, attrs)
    except ValueError as error:
        raise ValueError(f"{output.path} is damaged: {error}.") from error


def _chains(files: list[StanCsv]) -> list[_StanChain]:
    outputs = [file for file in files if not file.is_diagnostic]
    outputs.sort(key=lambda file: (file.number("id", 1), len(file.path.name), file.path))
    numbers = _chain_numbers(outputs)
    given = [file for file in files if file.is_diagnostic]
    for file in given:
        if not outputs or (len(file.rows) and not any(_is_pair(file, o) for o in outputs)):
            message = (
                f"{file.path} is a diagnostic_file, and its chain's output file is not among these."
            )
            if alone := [o.path.name for o in outputs if not any(_is_pair(o, f) for f in given)]:
                message += f" Its statistics differ from those in {listed(alone)}."
            raise ValueError(f"{message} Pass both files as CmdStan wrote them.")
    read, chains = {file.path.resolve() for file in files}, []
    for number, output in zip(numbers, outputs, strict=True):
        if not any(_is_pair(output, file) for file in given):
            beside = [path for path in _named_by(output) if path.resolve() not in read]
            read |= {path.resolve() for path in beside}
            given += [file for file in map(read_stan_csv, beside) if file.is_diagnostic]
        own = next((file for file in given if _is_pair(output, file)), None)
        if own and output.seconds and len(own.rows) < len(output.rows) - 1:
            raise ValueError(
                f"{own.path} is cut short: it has {len(own.rows):,} rows, and {output.path.name} "
                f"has {len(output.rows):,}."
            )
        chains.append(_StanChain(number, output, own))
    lacking = [chain.output.path for chain in chains if chain.rows and not chain.diagnostic]
    if lacking and any(chain.diagnostic for chain in chains):
        raise ValueError(
            f"{lacking[0]} has no diagnostic_file, though other chains do. Add it, or leave that "
            "chain out."
        )
    return chains


def _chain_numbers(outputs: list[StanCsv]) -> list[int]:
    """Their ids, once it is clear that they are different chains of one run."""
    for i, file in enumerate(outputs):
        first = outputs[0]
        differences = [key for key in _SHARED if file.settings.get(key) != first.settings.get(key)]
        if differences or file.columns != first.columns:
            what = [*differences, "columns"][0].replace("file", "data file")
            raise ValueError(
                f"{first.path} and {file.path} are from different runs: they differ in their "
                f"{what}. Pass the files of one."
            )
        if twin := next((other for other in outputs[:i] if _is_pair(file, other)), None):
            raise ValueError(
                f"{twin.path} and {file.path} hold the same chain. Pass it once, and give each "
                "chain its own id or seed."
            )
    ids = [int(file.number("id", 1)) for file in outputs]
    # The chains of one process all carry the first one's id.
    numbers = [number + ids[:i].count(number) for i, number in enumerate(ids)]
    repeats = any(
        ids.count(i) > f.number("num_chains", 1) for i, f in zip(ids, outputs, strict=True)
    )
    if len(set(ids)) > 1 and (repeats or len(set(numbers)) < len(numbers)):
        raise ValueError(
            f"The files in {outputs[0].path.parent} are from more than one run: their chains have "
            f"the ids {ids}. Pass the files of one."
        )
    return numbers


def _is_pair(one: StanCsv, other: StanCsv) -> bool:
    """Whether two files are of one chain. Names and ids cannot tell: both are the user's."""
    rows, stats = min(len(one.rows), len(other.rows)), one.stat_count
    mine, theirs = (file.rows[:rows, :stats] for file in (one, other))
    return rows > 0 and np.array_equal(mine, theirs, equal_nan=True)


def _named_by(output: StanCsv) -> list[Path]:
    """The diagnostic files that its comments name, if they lie beside it."""
    found: list[Path] = []
    for text in filter(None, output.settings.get("diagnostic_file", "").split(",")):
        # This kind of path splits at either slash. With num_chains, CmdStan adds each chain's id.
        name = PureWindowsPath(text)
        for pattern in (glob.escape(name.name) or "*.csv", f"{glob.escape(name.stem)}_[0-9]*.csv"):
            found += output.path.parent.glob(pattern)
            found += output.path.parent.glob(f"{pattern}.gz")
    return [path for path in sorted(set(found)) if path.is_file() and mentions_stan_columns(path)]


def _settings(file: StanCsv) -> Options:
    kind = "nuts" if "treedepth__" in file.columns else "hmc"
    version = [file.settings.get(f"stan_version_{part}") for part in ("major", "minor", "patch")]
    attrs: Options = {
        "leapwatch_format": TRACE_FORMAT,
        "inference_library": "cmdstan",
        "inference_library_version": ".".join(filter(None, version)),
        "sampler": f"cmdstan.{kind}",
        "model_library": "stan",
        "index_origin": 1,
        "thinning": file.thinning,
        "warmup_thinning": file.thinning,
        "moves_jointly": 1,
    }
    for ours, theirs, read in (
        ("tuning_steps", "num_warmup", int),
        ("max_tree_depth", "max_depth", int),
        ("target_accept_prob", "delta", float),
        ("sig_figs", "sig_figs", int),
    ):
        if theirs in file.settings:
            attrs[ours] = read(file.number(theirs, 0))
    # The default, which older versions write as -1, was six.
    if attrs.get("sig_figs", -1) < 1:
        attrs["sig_figs"] = 6
    return attrs


def _progress(chains: list[_StanChain]) -> Options:
    """Nothing, if every chain has all its draws."""
    files = [chain.output for chain in chains]
    if all(file.draws == file.planned_draws for file in files):
        return {}
    warmup, draws = (int(files[0].number(name, 0)) for name in ("num_warmup", "num_samples"))
    done = [
        warmup + min(file.draws * file.thinning, draws)
        if file.draws or file.adapted_at is not None
        else min(len(file.rows) * file.thinning, warmup)
        for file in files
    ]
    waiting = sum(not file.draws for file in files)
    reason = "not finished"
    if 0 < waiting < len(files):
        reason += f", {waiting} more in warmup"
    return {
        "stop_reason": reason,
        "iterations_done": done,
        "iterations_left": (warmup + draws) * len(files) - sum(done),
    }


def _timing(files: list[StanCsv]) -> Options:
    if not all("sampling" in file.seconds and file.draws for file in files):
        return {}

    def phases(file: StanCsv) -> dict[str, Spent]:
        counted = "n_leapfrog__" in file.columns
        steps = file.rows[:, file.columns.index("n_leapfrog__")] if counted else np.zeros(0)
        warm, drawn = (int(s.sum()) * file.thinning for s in np.split(steps, [file.warmup_rows]))
        return {
            "warmup": Spent(file.seconds.get("warmup", 0), int(file.number("num_warmup", 0)), warm),
            "sampling": Spent(file.seconds["sampling"], file.draws * file.thinning, drawn),
        }

    return timing_attributes(list(map(phases, files)), _MILLISECOND)


def _record(chains: list[_StanChain], attrs: Options) -> Record:
    furthest = max(chains, key=lambda chain: chain.rows)
    first, stats = furthest.output, furthest.output.stat_count
    places, free = flat.stan_places(first.columns[stats:]), {}
    if diagnostic := furthest.diagnostic:
        x = np.split(diagnostic.rows[None, : furthest.rows, stats:], 3, axis=2)[0]
        draws = flat.by_site(first.rows[None, : furthest.rows, stats:], places)
        free = flat.unconstrained_stan_places(diagnostic.columns[stats:][: x.shape[2]], x, draws)
        attrs["parameters"] = json.dumps(list(free))

    def rows(chain: _StanChain, phase: str) -> Groups:
        own = chain if chain.rows else furthest
        span = slice(chain.span(phase).start, chain.span(phase).stop)
        table = own.output.rows[span]
        found: Groups = {"stats": {}}
        if own.diagnostic:
            x, _, slope = np.split(own.diagnostic.rows[span, stats:], 3, axis=1)
            found = flat.gradient_rows(flat.by_site(x, free), -slope, free)
        for theirs, (ours, kind) in _STATS.items():
            if theirs in first.columns:
                found["stats"][ours] = table[:, first.columns.index(theirs)].astype(kind)
        if "tree_depth" in found["stats"] and "max_tree_depth" in attrs:
            capped = found["stats"]["tree_depth"] >= attrs["max_tree_depth"]
            found["stats"]["reached_max_treedepth"] = capped
        return {"draws": flat.by_site(table[:, stats:], places), **found}

    fields = {"attrs": attrs, "chains": [chain.number for chain in chains]}
    warmup = Record.of_chains([rows(chain, "warmup") for chain in chains], **fields)
    fields |= _masses(chains, free) if free else {}
    return Record.of_chains([rows(chain, "sampling") for chain in chains], warmup=warmup, **fields)


def _masses(chains: list[_StanChain], places: flat.Places) -> Options:
    order = np.concatenate([where.ravel() for where in places.values()])
    size, known = len(order), [np.array(c.output.metric) for c in chains if c.span("sampling")]
    if chains[0].output.settings.get("metric") == "unit_e":
        known = [np.ones((1, size))] * len(known)
    if {metric.shape for metric in known} not in ({(1, size)}, {(size, size)}):
        return {}
    stacked = np.full((len(chains), *known[0].shape), np.nan)
    stacked[[bool(chain.span("sampling")) for chain in chains]] = known
    if stacked.shape[1] == 1:
        return {"masses": flat.by_site(stacked[:, 0], places)}
    return {
        "masses": flat.by_site(np.diagonal(stacked, axis1=1, axis2=2), places),
        "dense": {tuple(places): stacked[:, order][:, :, order]},
    }
