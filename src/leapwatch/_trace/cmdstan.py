"""CmdStan's files as a trace. ArviZ 1.x has no reader of them, and 0.x reads no gradients."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import xarray as xr

from leapwatch._compat.arviz import Datasets, Trace, make_trace
from leapwatch._trace import flat
from leapwatch._trace.attributes import TRACE_FORMAT
from leapwatch._trace.foreign_timing import Spent, timing_attributes
from leapwatch._trace.names import Names
from leapwatch._trace.stan_csv import StanCsv, is_stan_csv, read_stan_csv
from leapwatch._types import Options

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


def csv_files(folder: Path) -> list[Path]:
    """A folder's chains and diagnostic files. An empty file is kept, so that it is reported."""
    found = (path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".csv")
    return [p for p in found if p.is_file() and (is_stan_csv(p) or not p.stat().st_size)]


def read_cmdstan(paths: Sequence[Path]) -> Trace:
    chains = _chains([read_stan_csv(path) for path in {p.resolve(): p for p in paths}.values()])
    output = chains[0].output
    try:
        places = flat.stan_places(output.columns[output.stat_count :])
        attrs = _settings(output) | Names(places).attributes() | _progress(chains)
        # Chains may take turns, so one that has not got so far does not hold back the rest.
        drawing = [chain for chain in chains if chain.span("sampling")] or chains
        warm = [chain for chain in drawing if chain.span("warmup")]
        groups = _phase(drawing, "sampling", places, attrs)
        if warm:
            groups |= {f"warmup_{k}": v for k, v in _phase(warm, "warmup", places, attrs).items()}
    except ValueError as error:
        raise ValueError(f"{output.path} is damaged: {error}.") from error
    attrs |= _timing([chain.output for chain in drawing])
    for name in ("posterior", "sample_stats"):
        groups[name].attrs.update(attrs)
    return make_trace(groups, attrs)


def _chains(files: list[StanCsv]) -> list[_StanChain]:
    outputs = [file for file in files if not file.is_diagnostic]
    outputs.sort(key=lambda file: (file.number("id", 1), len(file.path.name), file.path))
    numbers = _chain_numbers(outputs)
    given = [file for file in files if file.is_diagnostic]
    for file in given:
        if not outputs or (len(file.rows) and not any(_is_pair(file, o) for o in outputs)):
            raise ValueError(
                f"{file.path} is a diagnostic_file, and its chain's output file is not among "
                "these. Pass both."
            )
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
        found += output.path.parent.glob(glob.escape(name.name) or "*.csv")
        found += output.path.parent.glob(f"{glob.escape(name.stem)}_[0-9]*.csv")
    return [path for path in sorted(set(found)) if path.is_file() and is_stan_csv(path)]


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
    return {
        "stop_reason": "not finished" + f", {waiting} more in warmup" * (0 < waiting < len(files)),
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


def _phase(chains: list[_StanChain], phase: str, places: flat.Places, attrs: Options) -> Datasets:
    """As many draws as all these chains have."""
    length = min(len(chain.span(phase)) for chain in chains)
    starts, first = [chain.span(phase).start for chain in chains], chains[0].output

    def block(files: Sequence[StanCsv]) -> np.ndarray:
        return np.stack([f.rows[i : i + length] for f, i in zip(files, starts, strict=True)])

    table = block([chain.output for chain in chains])
    draws = flat.by_site(table[..., first.stat_count :], places)
    coords = {"chain": [chain.number for chain in chains], "draw": np.arange(length)}
    posterior = _posterior(draws, coords, attrs)
    stats: Options = {
        ours: (("chain", "draw"), table[..., first.columns.index(theirs)].astype(kind))
        for theirs, (ours, kind) in _STATS.items()
        if theirs in first.columns
    }
    thinning = {"thinning": first.thinning}
    groups = {"posterior": posterior, "sample_stats": xr.Dataset(stats, coords, thinning)}
    diagnostics = [chain.diagnostic for chain in chains if chain.diagnostic]
    if len(diagnostics) < len(chains):
        return groups

    x, _, potential_gradient = np.split(block(diagnostics)[..., first.stat_count :], 3, axis=2)
    columns = diagnostics[0].columns[first.stat_count :][: x.shape[2]]
    free = flat.unconstrained_stan_places(columns, x, draws)
    groups |= flat.gradient_groups(flat.by_site(x, free), -potential_gradient, free, groups)
    return groups | (_masses(chains, free, posterior) if phase == "sampling" else {})


def _posterior(draws: dict[str, np.ndarray], coords: Options, attrs: Options) -> xr.Dataset:
    """Elements count from 1, as they do in the Stan program."""
    variables = {
        name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(array.ndim - 2))), array)
        for name, array in Names.read(attrs).keys(draws).items()
    }
    group = xr.Dataset(variables, coords, attrs)
    sizes = {dim: size for dim, size in group.sizes.items() if dim not in coords}
    return group.assign_coords({dim: np.arange(1, size + 1) for dim, size in sizes.items()})


def _masses(chains: list[_StanChain], places: flat.Places, posterior: xr.Dataset) -> Datasets:
    order = np.concatenate([where.ravel() for where in places.values()])
    size, metrics = len(order), [np.array(chain.output.metric) for chain in chains]
    if chains[0].output.settings.get("metric") == "unit_e":
        metrics = [np.ones((1, size))] * len(chains)
    if {metric.shape for metric in metrics} not in ({(1, size)}, {(size, size)}):
        return {}
    stacked = np.stack(metrics)
    is_dense = stacked.shape[1] > 1
    diagonal = np.diagonal(stacked, axis1=1, axis2=2) if is_dense else stacked[:, 0]
    by_site = flat.by_site(diagonal, places)
    groups = {"inverse_mass_matrix": flat.site_group(by_site, posterior, ["chain"])}
    if is_dense:
        sites = {"sites": json.dumps(list(Names.read(posterior.attrs).keys(places)))}
        block = ("chain", "block_0_dim_0", "block_0_dim_1"), stacked[:, order][:, :, order], sites
        chain = {"chain": posterior["chain"].values}
        groups["dense_inverse_mass_matrix"] = xr.Dataset({"block_0": block}, chain)
    return groups
