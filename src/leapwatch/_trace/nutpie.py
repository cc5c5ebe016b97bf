"""nutpie's trace, whose gradients and positions are flat vectors among its statistics."""

import json
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping

import numpy as np
from scipy.special import logit

from leapwatch._record.record import Record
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


def is_nutpie(record: Record) -> bool:
    stats = record.arrays.get("stats", {})
    return "maxdepth_reached" in stats or record.attrs.get("inference_library") == "nutpie"


def read_nutpie(record: Record) -> None:
    """Put the record's vectors in our layout, and its settings in our attributes."""
    record.attrs |= nutpie_settings(record.attrs)
    labels = list(map(str, record.coords.get(_FLAT, ())))
    library = record.attrs.get("model_library") or _model_library(labels, record.arrays["draws"])
    record.attrs |= {"model_library": library} if library else {}
    for phase in filter(None, (record.warmup, record)):
        # nutpie's own group of positions holds only the transformed variables.
        phase.arrays.pop("positions", None)
        stats = phase.arrays.get("stats", {})
        # In a run that was stopped, chains that are behind are filled up with NaN.
        if "step_size" in stats and (padding := np.isnan(stats["step_size"])).any():
            phase.lengths, phase.draw_numbers = (~padding).sum(1).tolist(), None
            record.attrs["stop_reason"] = "not finished"
        if "draws" in phase.arrays and (gradients := _vector(phase, "gradient")) is not None:
            places, positions = _by_site(phase, labels, library)
            found = flat.gradient_rows(positions, gradients, places)
            phase.arrays |= found | {"stats": stats | found["stats"]}
            if phase is record and positions and record.attrs.get("adaptation") == "diag":
                record.masses = _masses(record.warmup, places)


def nutpie_settings(attrs: Options) -> Options:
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
    found |= {"sampler": f"nutpie.{kind}", "regularize_mass_matrix": 0, "moves_jointly": 1}
    # Only pm.sample records the time. From PyMC 6, and so ArviZ 1, it is their usual way here.
    if "sampling_time" in attrs and "arviz_version" not in attrs:
        found |= {"sampler": "pymc.nutpie", "model_library": "pymc"}
    return found


def _vector(phase: Record, name: str) -> np.ndarray | None:
    """A zarr store has every statistic, and fills with NaN those that were not asked for."""
    values = phase.arrays.get("stats", {}).get(name)
    return None if values is None or np.isnan(values).all() else values


def _model_library(labels: list[str], posterior: Container[str]) -> str | None:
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
    phase: Record, labels: list[str], library: str | None
) -> tuple[flat.Places, dict[str, np.ndarray]]:
    """Where each site lies in the flat vectors, and the positions that can be had."""
    draws = phase.arrays["draws"]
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
        whole = phase.block()
        places = flat.matched_places(
            whole["stats"]["unconstrained_draw"], whole["draws"], "unconstrained_draw"
        )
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


def _masses(warmup: Record | None, places: flat.Places) -> dict[str, np.ndarray]:
    """``mass_matrix_inv`` holds standard deviations, and only at the draws that change them."""
    stats = warmup.arrays.get("stats", {}) if warmup else {}
    if not {"mass_matrix_inv", "transformation_update_id"} <= stats.keys():
        return {}
    updates = [chain[np.isfinite(chain).all(1)] for chain in stats["mass_matrix_inv"]]
    if not all(map(len, updates)):
        return {}
    return flat.by_site(np.array([chain[-1] ** 2 for chain in updates]), places)
