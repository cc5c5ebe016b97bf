"""nutpie's trace, whose gradients and positions are flat vectors among its statistics."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import xarray as xr
from scipy.special import logit

from leapwatch._compat.arviz import Datasets
from leapwatch._trace import flat
from leapwatch._types import Index, Options

_FLAT = "unconstrained_parameter"
_SETTINGS = {"num_tune": "tuning_steps", "maxdepth": "max_tree_depth"}
_PYMC_ELEMENT = re.compile(r"(.+)_(\d+(?:\.\d+)*)")
# By what PyMC adds to a variable's name. Other transforms depend on the model's bounds.
_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": np.asarray,
    "_log__": np.log,
    "_logodds__": logit,
}


def is_nutpie(stats: xr.Dataset, attrs: Options) -> bool:
    return "maxdepth_reached" in stats or attrs.get("inference_library") == "nutpie"


def read_nutpie(groups: Datasets, attrs: Options) -> tuple[Datasets, Options]:
    """The groups in our layout, and the attributes that nutpie's settings give."""
    found, result = _settings(attrs), dict(groups)
    # A zarr store has the labels with its draws.
    coords = {**groups["posterior"].coords, **groups["sample_stats"].coords}
    labels = list(map(str, coords[_FLAT].values)) if _FLAT in coords else []
    library = found.get("model_library") or _model_library(labels, groups["posterior"])
    found |= {"model_library": library} if library else {}
    for prefix in ("", "warmup_"):
        # nutpie's own group of this name holds only the transformed variables.
        result.pop(f"{prefix}unconstrained_posterior", None)
        phase = {name: result.pop(prefix + name, None) for name in ("posterior", "sample_stats")}
        own = {name: group for name, group in phase.items() if group is not None}
        if len(own) < 2 or "draw" not in own["sample_stats"].dims:
            result |= {prefix + name: group for name, group in own.items()}
            continue
        own, is_whole = _without_padding(own)
        if not is_whole and not prefix:
            found["stop_reason"] = "not finished"
        if prefix and not own["sample_stats"].sizes["draw"]:
            continue
        if (gradients := _vector(own, "gradient")) is not None:
            places, positions = _by_site(own, labels, library)
            own |= flat.gradient_groups(positions, gradients, places, own)
            if not prefix and positions and found.get("adaptation") == "diag":
                own |= _masses(groups, places, own["posterior"])
        result |= {prefix + name: group for name, group in own.items()}
    return result, found


def _settings(attrs: Options) -> Options:
    """They are JSON in a trace, and plain attributes in a zarr store."""
    stored = json.loads(attrs.get("inference_library_settings", "{}"))
    settings = stored.get("settings") or attrs.get("sampler_settings", {})
    kind = stored.get("sampler") or attrs.get("sampler_kind", "nuts")
    found = {ours: settings[theirs] for theirs, ours in _SETTINGS.items() if theirs in settings}
    steps = settings.get("adapt_options", {}).get("step_size_settings", {})
    if "target_accept" in steps:
        found["target_accept_prob"] = steps["target_accept"]
    if adaptation := stored.get("adaptation") or attrs.get("adaptation_kind"):
        found["adaptation"] = adaptation.replace("diagonal", "diag")
    found |= {"sampler": f"nutpie.{kind}", "regularize_mass_matrix": 0}
    # Only pm.sample records the time. From PyMC 6, and so ArviZ 1, it is their usual way here.
    if "sampling_time" in attrs and "arviz_version" not in attrs:
        found |= {"sampler": "pymc.nutpie", "model_library": "pymc"}
    return found


def _without_padding(phase: Datasets) -> tuple[Datasets, bool]:
    """In a run that was stopped, chains that are behind are filled up with NaN."""
    stats = phase["sample_stats"]
    if "step_size" not in stats or (drawn := stats["step_size"].notnull()).all():
        return phase, True
    counts = drawn.sum("draw").values
    chains = np.flatnonzero(counts) if counts.any() else np.arange(len(counts))
    kept = {"chain": chains, "draw": slice(int(counts[chains].min()))}
    numbers = {"chain": stats["chain"].values}
    return {name: group.assign_coords(numbers).isel(kept) for name, group in phase.items()}, False


def _vector(phase: Datasets, name: str) -> np.ndarray | None:
    """A zarr store has every statistic, and fills with NaN those that were not asked for."""
    if name not in phase["sample_stats"]:
        return None
    values = phase["sample_stats"][name].transpose("chain", "draw", ...).values
    return None if np.isnan(values).all() else values


def _model_library(labels: list[str], posterior: xr.Dataset) -> str | None:
    """Stan writes ``theta.1``, and PyMC ``theta_0`` or ``tau_log__``. Scalars look alike.

    Outside a zarr store, a Stan model's columns are only numbered.
    """
    for label in labels:
        if label in posterior and not label.endswith("__"):
            continue
        if re.fullmatch(r"\w+[.:][\w.:]+", label) and re.split(r"[.:]", label)[0] in posterior:
            return "stan"
        if label.endswith("__") or _PYMC_ELEMENT.fullmatch(label):
            return "pymc"
    return None


def _by_site(
    phase: Datasets, labels: list[str], library: str | None
) -> tuple[flat.Places, dict[str, np.ndarray]]:
    """Where each site lies in the flat vectors, and the positions that can be had."""
    draws = {
        str(name): variable.transpose("chain", "draw", ...).values
        for name, variable in phase["posterior"].data_vars.items()
    }
    x = _vector(phase, "unconstrained_draw")
    if library == "pymc":
        values = _pymc_places(labels, draws)
        sites = {name: _pymc_site(name, draws) for name in values}
        places = {sites[name]: where for name, where in values.items()}
        if x is None:
            return places, {
                site: _TRANSFORMS[name.removeprefix(site)](draws[site])
                for name, site in sites.items()
                if site in draws and name.removeprefix(site) in _TRANSFORMS
            }
    elif x is None:
        return {}, {}
    else:
        places = flat.matched_places(x, draws, "unconstrained_draw")
    return places, flat.by_site(x, places)


def _pymc_places(labels: list[str], draws: Mapping[str, np.ndarray]) -> flat.Places:
    """``beta_0`` is a scalar of that name, or the first element of ``beta``, or each in turn."""

    def parse(label: str) -> tuple[str, Index]:
        found = _PYMC_ELEMENT.fullmatch(label)
        return (found[1], tuple(map(int, found[2].split(".")))) if found else (label, ())

    parsed, counts, start = list(map(parse, labels)), Counter(labels), 0
    places: flat.Places = {}
    while start < len(labels):
        label, (name, first), end = labels[start], parsed[start], start + 1
        most = int(np.prod(draws[name].shape[2:])) if name in draws else len(labels)
        while end < min(len(labels), start + most) and parsed[end][0] == name:
            if parsed[end][1] <= parsed[end - 1][1]:
                break
            end += 1
        is_named = label in draws and draws[label].ndim == 2 and label not in places
        if not first or any(first) or (is_named and (counts[label] == 1 or end == start + 1)):
            places[label], end = np.array(start), start + 1
        else:
            places[name] = np.arange(start, end).reshape([i + 1 for i in parsed[end - 1][1]])
        start = end
    return places


def _pymc_site(name: str, draws: Mapping[str, np.ndarray]) -> str:
    """``tau`` for ``tau_log__``. A transform's name may hold underscores too."""
    if not name.endswith("__"):
        return name
    stems = [name[:i] for i in range(len(name) - 4, 0, -1) if name[i] == "_"]
    return next((stem for stem in stems if stem in draws), [*stems, name][0])


def _masses(groups: Datasets, places: flat.Places, posterior: xr.Dataset) -> Datasets:
    """``mass_matrix_inv`` holds standard deviations, and only at the draws that change them."""
    stats = groups.get("warmup_sample_stats", xr.Dataset())
    if not {"mass_matrix_inv", "transformation_update_id"} <= stats.keys():
        return {}
    latest = []
    for chain in stats["mass_matrix_inv"].sel(chain=posterior["chain"].values).values:
        if not len(updates := chain[np.isfinite(chain).all(1)]):
            return {}
        latest.append(updates[-1] ** 2)
    by_site = flat.by_site(np.array(latest), places)
    return {"inverse_mass_matrix": flat.site_group(by_site, posterior, ["chain"])}
