"""A tuning as the plain data that pickles hold, and as it was before warmup had trials."""

import copyreg
from collections.abc import Mapping

import jax
import numpy as np
from numpyro.infer.hmc import HMCState

from leapwatch._model.trees import host_leaves
from leapwatch._types import ChainState, Options, PyTree
from leapwatch._warmup.state import (
    BlockFit,
    Candidate,
    Centring,
    ConditionalFit,
    EffectFit,
    Learning,
    LinearMap,
    ShownTransition,
    Transform,
    TunedPoint,
    Tuning,
    WarmupWindow,
)
from leapwatch._warmup.wires import BlockWires, EffectWires, LatentWires, Wiring

# What pickles of format 2 lack, and so do the checkpoints of their time.
_LATER_COUNTS = ("level", "failures", "setbacks", "repeats")


def plain_wiring(wiring: Wiring) -> Options:
    return {
        "effects": {site: own.kind for site, own in wiring.effects.items()},
        "scales": {site: own.scales for site, own in wiring.effects.items()},
        "rivals": {site: own.rivals for site, own in wiring.effects.items()},
        "blocks": [own._asdict() for own in wiring.blocks],
        "latent": wiring.latent._asdict() if wiring.latent else None,
        "released": list(wiring.released),
        "joined": list(wiring.joined),
    }


def wiring_from(plain: Options) -> Wiring:
    effects = {
        site: EffectWires(kind, plain["scales"][site], plain["rivals"][site])
        for site, kind in plain.get("effects", {}).items()
    }
    blocks = [BlockWires(**own) for own in plain.get("blocks", ())]
    latent = LatentWires(**plain["latent"]) if plain.get("latent") else None
    return Wiring(effects, blocks, latent, plain.get("released", ()), plain.get("joined", ()))


def plain_transform(transform: Transform) -> Options:
    def fields(fit: EffectFit | BlockFit) -> Options:
        return {k.replace("_", " "): x for k, x in fit._asdict().items() if x is not None}

    effects, blocks, conditional = transform.centring
    plain = transform.linear._asdict()
    plain["effects"] = {site: fields(fit) for site, fit in effects.items()}
    plain["blocks"] = [fields(fit) for fit in blocks]
    if conditional:
        plain["conditional"] = conditional._asdict()
    return plain


def transform_from(plain: Options) -> Transform:
    def fields(fit: Options) -> Options:
        return {k.replace(" ", "_"): x for k, x in fit.items()}

    linear = LinearMap(*(plain[name] for name in LinearMap._fields))
    effects = {site: EffectFit(**fit) for site, fit in plain["effects"].items()}
    blocks = [BlockFit(**fields(fit)) for fit in plain["blocks"]]
    origin = np.zeros_like(linear.shift)
    conditional = plain.get("conditional", {"on": origin.sum(-1), "origin": origin})
    return Transform(linear, Centring(effects, blocks, ConditionalFit(**conditional)))


def plain_tuning(tuning: Tuning) -> Options:
    clock = tuning.window._asdict() | tuning.learning._asdict()
    clock["last"] = clock.pop("is_trial")
    return {
        "transform": plain_transform(tuning.transform),
        "point": tuple(tuning.point),
        "clock": clock,
        "rows": tuning.rows,
        "log": tuning.log,
        "best": (plain_transform(tuning.best.transform), *tuning.best[1:]),
        "shown": (*tuning.shown[:2], tuple(tuning.shown.start), tuple(tuning.shown.end)),
    }


def _reduce(tuning: Tuning) -> PyTree:
    """A pickle names no class of ours but those that users get. `revived` undoes this."""
    return dict, (plain_tuning(tuning),)


copyreg.pickle(Tuning, _reduce)


def _tuning_from(plain: Options) -> Tuning:
    none = np.zeros_like(plain["clock"]["end"])
    clock = dict.fromkeys(_LATER_COUNTS, none) | plain["clock"]
    clock["is_trial"] = clock["last"]
    point = TunedPoint(*plain["point"])
    untried = np.full_like(point.potential, np.inf)
    best, step, score = plain.get("best", (plain["transform"], np.ones_like(untried), untried))
    earlier, steps, start, end = plain.get("shown", (none, none, point, point))
    return Tuning(
        transform=transform_from(plain["transform"]),
        point=point,
        window=WarmupWindow(*(clock[name] for name in WarmupWindow._fields)),
        rows=plain["rows"],
        learning=Learning(*(clock[name] for name in Learning._fields)),
        best=Candidate(transform_from(best), step, score),
        log=plain["log"],
        shown=ShownTransition(earlier, steps, TunedPoint(*start), TunedPoint(*end)),
    )


def revived(states: PyTree) -> PyTree:
    """These states, with each tuning that a pickle has made plain back in its own type."""

    def one(state: ChainState) -> ChainState:
        own = _memory(state)
        is_plain = isinstance(own, Mapping) and "rows" in own
        return _with_memory(state, _tuning_from(own)) if is_plain else state

    return jax.tree.map(one, states, is_leaf=lambda node: hasattr(node, "_fields"))


def as_before_trials(state: ChainState) -> ChainState:
    """A state with only the parts that an early checkpoint held, in their order there."""
    if not isinstance(own := _memory(state), Tuning):
        return state
    plain = plain_tuning(own)
    del plain["best"], plain["shown"], plain["transform"]["conditional"]
    plain["clock"] = {k: x for k, x in plain["clock"].items() if k not in _LATER_COUNTS}
    return _with_memory(state, plain)


def current_leaves(states: list[ChainState], leaves: list[np.ndarray]) -> list[np.ndarray]:
    """A checkpoint's leaves for states like these. Those of an early one gain what they lack."""
    then, structure = jax.tree.flatten([as_before_trials(state) for state in states])
    if not isinstance(_memory(states[0]), Tuning) or len(then) != len(leaves):
        return leaves
    return host_leaves(revived(jax.tree.unflatten(structure, leaves)))


def _memory(state: ChainState) -> PyTree:
    return state.adapt_state.mm_state if isinstance(state, HMCState) else None


def _with_memory(state: HMCState, own: PyTree) -> HMCState:
    return state._replace(adapt_state=state.adapt_state._replace(mm_state=own))
