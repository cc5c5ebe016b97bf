"""A tuned warmup, as `init`, an `update` at each meeting of the chains, and `final`.

Each result depends only on the arguments. The `Probe` stands for the posterior.
"""

import logging
from typing import NamedTuple

import jax
import numpy as np

from leapwatch._numerics.laplace import least_log_mass
from leapwatch._types import PyTree
from leapwatch._warmup import plan
from leapwatch._warmup.judge import Seen, bend_of, judge, misfit
from leapwatch._warmup.modes import is_negligible
from leapwatch._warmup.plan import Allowance, Move
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.refit import first_transform, refit
from leapwatch._warmup.state import (
    Candidate,
    Learning,
    Level,
    Rows,
    ShownTransition,
    Transform,
    TunedPoint,
    Tuning,
    WarmupWindow,
    cast,
)
from leapwatch._warmup.steps import careful_steps, safe_steps, steps_for, usual_step
from leapwatch._warmup.transform import from_standard, to_standard

_log = logging.getLogger("leapwatch")

_KEPT_DRAWS, _MOST_LOGGED = 320, 64
# A transform that was learned earlier is left as it is for this many windows.
_WARM_WINDOWS = 3
# A trial that diverges cuts the step by this, and so do two divergences in the windows before it.
_CUT = 0.7
# With this much bend, so does a divergence at a longer step: the tails will bring it back.
_SHARP_BEND = 0.7
# After this many windows in which no chain moved, centring is given up.
_MOST_SETBACKS = 3
# A chain's position must survive a new transform's rounding to within this much potential.
_MOST_ROUNDING = 1.0
# A position within this many sds in every direction is among the draws.
_AMONG = 4
# The gradients that an effective draw takes through the conditional map.
_CONDITIONAL_COST = 10
# The most work for one of them, about 10 ms, and if the block is not exactly normal.
_MOST_WORK, _MOST_WORK_IN_DOUBT = 1e7, 2e6
# To be trusted, a run may take this many times the work that the best score promises. For a normal
# block the cure is certain, and worth more.
_WORTH_OF_TRUST, _WORTH_OF_CERTAINTY = 5, 15


class TunedChain(NamedTuple):
    """One chain between two windows. Its position and gradient are in the model's variables."""

    x: np.ndarray
    potential: float
    slope: np.ndarray
    step: float
    tuning: Tuning


class _Window(NamedTuple):
    """The window that has just ended: its rows, also as the sampler saw them, and their gist."""

    rows: Rows
    y: np.ndarray
    slope: np.ndarray
    seen: Seen


def init(
    probe: Probe,
    budget: Allowance,
    starts: list[tuple[np.ndarray, float, np.ndarray]],
    learned: Transform | None,
) -> list[TunedChain]:
    """From each chain's position, potential and gradient, and any transform to begin with."""
    transform = learned or first_transform(probe, np.array([slope for *_, slope in starts]))
    level = Level.CONDITIONAL if transform.centring.in_use().conditional else Level.CENTRED
    step, point = usual_step(budget.size), TunedPoint(*starts[0])
    tuning = Tuning(
        transform=transform,
        point=point,
        window=plan.learning_window(0, 0, budget),
        rows=np.zeros((budget.iterations(_KEPT_DRAWS), Rows.width(budget.size)), probe.dtype),
        learning=Learning(level=int(level), probes=probe.count),
        best=Candidate(transform, step, np.inf),
        log=np.zeros((_MOST_LOGGED, 4)),
        shown=ShownTransition(0, 0, point, point),
    )
    return [_under(probe, transform, TunedChain(*start, step, tuning)) for start in starts]


def update(
    probe: Probe, budget: Allowance, chains: list[TunedChain], is_warm: bool
) -> list[TunedChain]:
    """The chains after a meeting. If ``is_warm``, `init` was given a transform."""
    counted, shared = probe.count, chains[0].tuning
    window, learning = jax.tree.map(int, (shared.window, shared.learning))
    last = _read(probe, chains, window, learning)
    seen, done = last.seen, window.pause
    wanted = steps_for(budget.target, last.rows.step, last.rows.rate)
    log = np.array(shared.log, float)
    logged = min(learning.number, _MOST_LOGGED - 1)
    log[logged] = seen.draws, seen.steps * seen.draws, seen.divergences, seen.cost
    chains = _changed(chains, log=log)

    if window.is_trial:
        judged = _keep_best(chains, seen, learning)
        safe = careful_steps(wanted, budget.target, seen.bend, budget.size)
        room = float(np.median(safe / _steps(chains)))
        length = plan.trial_length(log[:logged, 2], window.began, budget)
        move = plan.after_trial(seen, learning, log[:logged, -1], room, length, budget)
        has_room = learning.level == Level.CENTRED and budget.has_room_for_a_level(done)
        if has_room and plan.is_doubtful(seen) and _has_a_rival(probe, judged[0].tuning, last):
            move = Move.STEP_BACK
    else:
        judged = chains
        best = float(shared.best.score)
        move = plan.after_learning(seen, learning, log[:logged, -1], best, done, budget)
    work = _work(probe, shared.transform)
    if learning.level == Level.CONDITIONAL and seen.steps * work > plan.MOST_DRAW_WORK:
        move = Move.STEP_BACK
    _log.debug("Warmup's window %s, with %s, showed %s. Next: %s", window, learning, seen, move)

    is_beaten = plan.is_beaten(seen, learning, float(shared.best.score))
    if move is Move.END and is_beaten and done < budget.most:
        move, learning = Move.STEP_BACK, learning._replace(level=int(Level.DIAGONAL))
    if move is Move.END:
        return final(chains, done, plan.repeats(seen, budget, work))
    if done == budget.most:
        chains = _out_of_time(probe, budget, chains, last, window, learning, wanted)
        return final(chains, done, 0)
    if move is Move.EXTEND:
        return _changed(chains, window=plan.longer_trial(window.began, seen, budget))
    # A transform is scored by its last trial. The best of several would be the luckiest.
    if move not in (Move.CUT, Move.RESTEP):
        chains = judged
    if window.is_trial and not (move is Move.LEARN and learning.stage < plan.FIRST_LONG):
        learning = learning._replace(failures=learning.failures + 1)

    if move is Move.STEP_BACK:
        chains, learning, window = _step_back(probe, budget, chains, last, learning, done)
    elif move is Move.RECOVER:
        chains, learning, window = _recover(probe, budget, chains, learning, done)
    elif move in (Move.CUT, Move.RESTEP):
        steps = np.minimum(safe, _CUT * _steps(chains)) if move is Move.CUT else safe
        chains = _with_steps(chains, safe_steps(steps, budget.target, seen.bend, budget.size))
        window = plan.trial_window(done, plan.SHORT_TRIAL, budget)
    else:
        keeps = is_warm and learning.number < _WARM_WINDOWS
        chains, learning = _learn(probe, budget, _with_steps(chains, wanted), last, learning, keeps)
        window = plan.learning_window(learning.stage, done, budget)
        if move is Move.TRY:
            chains = _with_steps(chains, _trial_steps(probe, budget, chains, last, done))
            window = plan.trial_window(done, plan.SHORT_TRIAL, budget)
    probes = learning.probes + probe.count - counted
    learning = learning._replace(number=learning.number + 1, probes=probes)
    return _changed(chains, window=window, learning=learning)


def final(chains: list[TunedChain], done: int, repeats: int) -> list[TunedChain]:
    """End warmup at this iteration. Nothing adapts after it."""
    shared = chains[0].tuning
    window = shared.window._replace(end=done, pause=done + 1)
    return _changed(chains, window=window, learning=shared.learning._replace(repeats=repeats))


def _read(
    probe: Probe, chains: list[TunedChain], window: WarmupWindow, learning: Learning
) -> _Window:
    rows = _rows(chains, window.pause, window.pause - window.began)
    y, slope = probe.each_from_model(chains[0].tuning.transform.centring, rows.x, rows.slope)
    is_early = learning.number < plan.FIRST_LONG
    seen = judge(rows, *_standard(chains, y, slope), window.depth, is_early)
    # A trial may outlast the rows that are kept, but it goes on only while nothing has diverged.
    seen = seen._replace(draws=len(chains) * (window.pause - window.began))
    return _Window(rows, y, slope, seen)


def _standard(
    chains: list[TunedChain], y: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    maps = (chain.tuning.transform.linear for chain in chains)
    v, slope = np.stack([to_standard(*each) for each in zip(maps, y, slope, strict=True)], axis=1)
    return v, slope


def _learn(
    probe: Probe,
    budget: Allowance,
    chains: list[TunedChain],
    last: _Window,
    learning: Learning,
    keeps_transform: bool,
) -> tuple[list[TunedChain], Learning]:
    seen, count = last.seen, last.rows.x.shape[1]
    transforms = [chain.tuning.transform for chain in chains]
    apart = seen.stranded & (seen.has_arrived and learning.number >= plan.FIRST_LONG)
    if apart.any():
        shared = transforms[seen.behind.argmin()]
        lost = _lost(probe, shared, last) & (learning.level != Level.DIAGONAL)
        chains, apart = _restarted(chains, lost, seen.behind), apart & ~lost
        learning = learning._replace(moved=learning.moved + int(lost.sum()))
    if not keeps_transform:
        # Once the chains have arrived, most of the window before is of use too.
        count += count * 3 // 4 if seen.has_arrived else 0
        rows = _rows(chains, int(chains[0].tuning.window.pause), count)
        chains = _switched(probe, chains, refit(probe, transforms, rows, learning, seen, apart))
    if not seen.has_arrived:
        steps = _steps(chains)
        # The new transform allows a longer step, but only to the chains that it was fitted to.
        longer = np.maximum(steps, np.sqrt(steps * usual_step(budget.size)))
        chains = _with_steps(chains, np.where(seen.behind, steps, longer))
    return chains, learning._replace(stage=plan.next_stage(learning, seen))


def _trial_steps(
    probe: Probe, budget: Allowance, chains: list[TunedChain], last: _Window, done: int
) -> np.ndarray:
    """For a transform that has just been fitted, from the window that it was fitted to."""
    steps, kept = _steps(chains), ~last.seen.behind
    recent = _rows(chains, done, min(done // 2, 2 * last.rows.x.shape[1]))
    # A step that was still being tried out may well have been too long.
    diverged = np.sum(recent.diverging * (recent.step < steps[:, None] / np.sqrt(_CUT)))
    centring = chains[0].tuning.transform.centring
    v, slope = _standard(chains, *probe.each_from_model(centring, last.rows.x, last.rows.slope))
    bend = bend_of(v[kept], slope[kept])
    is_sharp = bend > _SHARP_BEND and recent.diverging.any()
    cut = _CUT if is_sharp else _CUT ** (min(diverged, 2) / 2)
    limits = budget.target, bend, budget.size
    shortened = safe_steps(cut * safe_steps(steps, *limits), *limits)
    return np.minimum(shortened, careful_steps(steps, *limits))


def _step_back(
    probe: Probe,
    budget: Allowance,
    chains: list[TunedChain],
    last: _Window,
    learning: Learning,
    done: int,
) -> tuple[list[TunedChain], Learning, WarmupWindow]:
    level = _next_level(probe, chains[0].tuning, learning)
    has_best = chains[0].tuning.best.score < np.inf
    if has_best and (level is Level.BEST or not budget.has_room_for_a_level(done)):
        learning = learning._replace(level=int(Level.BEST), failures=0)
        # Among trials that all fell short, the best was in part lucky.
        chains = _at_best(probe, chains)
        steps = safe_steps(_CUT * _steps(chains), budget.target, 0, budget.size)
        window = plan.trial_window(done, plan.SHORT_TRIAL, budget)
        return _with_steps(chains, steps), learning, window
    learning = learning._replace(level=int(level), failures=0, stage=plan.FIRST_LONG + 1)
    old = [chain.tuning.transform for chain in chains]
    rows = _rows(chains, done, len(chains[0].tuning.rows))
    new = refit(probe, old, rows, learning, last.seen, last.seen.stranded)
    chains = _switched(probe, chains, new)
    if level is Level.CONDITIONAL:
        chains = _with_steps(chains, np.full(len(chains), usual_step(budget.size)))
    # The step size has to adapt afresh.
    window = plan.learning_window(learning.stage, done, budget)._replace(start=done)
    return chains, learning, window


def _next_level(probe: Probe, tuning: Tuning, learning: Learning) -> Level:
    wiring = probe.space.wiring
    if learning.level == Level.CENTRED and _pays(probe, tuning):
        return Level.CONDITIONAL
    if learning.level < Level.LINEAR and (wiring.effects or wiring.blocks):
        return Level.LINEAR
    return Level.DIAGONAL if learning.level < Level.DIAGONAL else Level.BEST


def _has_a_rival(probe: Probe, tuning: Tuning, last: _Window) -> bool:
    """Whether the next level promises more than centring, which may even have done harm."""
    kept = ~last.seen.behind
    own = misfit(last.rows.x[kept], last.rows.slope[kept])
    return misfit(last.y[kept], last.slope[kept]) > own or _pays(probe, tuning)


def _pays(probe: Probe, tuning: Tuning) -> bool:
    """Whether the conditional map's effective draws promise to be worth their work."""
    if not (latent := probe.space.wiring.latent):
        return False
    most = _MOST_WORK if latent.is_normal else _MOST_WORK_IN_DOUBT
    worth = _WORTH_OF_CERTAINTY if latent.is_normal else _WORTH_OF_TRUST
    plain, conditional = probe.conditional_work
    is_better = _CONDITIONAL_COST * max(conditional / plain / worth, 1) < tuning.best.score
    return is_better and conditional < min(most, plain * plan.MOST_DRAW_WORK / _CONDITIONAL_COST)


def _work(probe: Probe, transform: Transform) -> float:
    """That of a gradient through this transform, in plain ones."""
    if not transform.centring.in_use().conditional:
        return 1.0
    plain, conditional = probe.conditional_work
    return conditional / plain


def _recover(
    probe: Probe, budget: Allowance, chains: list[TunedChain], learning: Learning, done: int
) -> tuple[list[TunedChain], Learning, WarmupWindow]:
    """Begin again from where the chains are."""
    learning = learning._replace(setbacks=learning.setbacks + 1, stage=0)
    if learning.setbacks >= _MOST_SETBACKS or learning.level != Level.CENTRED:
        learning = learning._replace(level=max(learning.level, int(Level.LINEAR)))
    transform = first_transform(probe, np.array([chain.slope for chain in chains]))
    chains = [_under(probe, transform, chain) for chain in chains]
    # Where the transform was not at fault, each setback must leave the step shorter.
    steps = np.full(len(chains), usual_step(budget.size) * 0.1 ** min(learning.setbacks, 20))
    return _with_steps(chains, steps), learning, plan.learning_window(0, done, budget)


def _keep_best(chains: list[TunedChain], seen: Seen, learning: Learning) -> list[TunedChain]:
    score = plan.score(seen)
    if learning.level == Level.BEST or not score < chains[0].tuning.best.score:
        return chains
    return [
        chain._replace(
            tuning=chain.tuning._replace(best=Candidate(chain.tuning.transform, chain.step, score))
        )
        for chain in chains
    ]


def _out_of_time(
    probe: Probe,
    budget: Allowance,
    chains: list[TunedChain],
    last: _Window,
    window: WarmupWindow,
    learning: Learning,
    wanted: np.ndarray,
) -> list[TunedChain]:
    best = chains[0].tuning.best.score
    if learning.level != Level.BEST and best < plan.score(last.seen):
        return _at_best(probe, chains)
    bend = last.seen.bend
    steps = careful_steps(wanted, budget.target, bend, budget.size)
    if window.is_trial:
        steps = np.minimum(steps, _steps(chains))
    cut = _CUT if last.seen.divergences else 1
    return _with_steps(chains, safe_steps(cut * steps, budget.target, bend, budget.size))


def _at_best(probe: Probe, chains: list[TunedChain]) -> list[TunedChain]:
    best = [chain.tuning.best for chain in chains]
    moved = _switched(probe, chains, [own.transform for own in best])
    return chains if moved is chains else _with_steps(moved, np.array([own.step for own in best]))


def _lost(probe: Probe, transform: Transform, last: _Window) -> np.ndarray:
    """Which of the stranded chains are where there is next to no mass."""
    linear, kept = transform.linear, ~last.seen.behind
    slopes = np.concatenate(to_standard(linear, last.y, last.slope)[1][kept])
    others = least_log_mass(last.rows.potential[kept], slopes)
    others += np.log(linear.scale).sum() + np.log(linear.stretch).sum()
    evaluate = probe.recentred_potential(probe.admit(transform.centring))

    def is_among_others(y: np.ndarray) -> bool:
        return bool(np.abs(to_standard(linear, y, y)[0]).max() < _AMONG)

    lost = last.seen.stranded.copy()
    for i in np.flatnonzero(lost):
        at, widths = last.y[i, -1], np.mean(last.slope[i] ** 2, axis=0) ** -0.5
        lost[i] = is_negligible(evaluate, at, widths, others, is_among_others, probe.dtype)
    return lost


def _restarted(chains: list[TunedChain], lost: np.ndarray, behind: np.ndarray) -> list[TunedChain]:
    """A chain that is moved keeps its key, so it parts from its twin at once."""
    sources = np.arange(len(chains))
    sources[lost] = np.resize(sources[~behind], lost.sum())
    return [chains[i] for i in sources]


def _switched(
    probe: Probe, chains: list[TunedChain], transforms: list[Transform]
) -> list[TunedChain]:
    """The chains under new transforms, or the same list if those cannot hold their positions."""
    moved = [_under(probe, *each) for each in zip(transforms, chains, strict=True)]
    return moved if all(_is_intact(probe, chain) for chain in moved) else chains


def _under(probe: Probe, transform: Transform, chain: TunedChain) -> TunedChain:
    y, slope, volume = probe.from_model(probe.admit(transform.centring), chain.x, chain.slope)
    v, slope = to_standard(transform.linear, y, slope)
    point = TunedPoint(v, chain.potential - volume, slope)
    return chain._replace(tuning=chain.tuning._replace(transform=transform, point=point))


def _is_intact(probe: Probe, chain: TunedChain) -> bool:
    """If rounding moves a chain from where its potential was computed, every step diverges."""
    transform, point = cast((chain.tuning.transform, chain.tuning.point), probe.dtype)
    x = probe.to_model(probe.admit(transform.centring), from_standard(transform.linear, point.v))
    allowed = _MOST_ROUNDING + np.sqrt(np.finfo(probe.dtype).eps) * abs(chain.potential)
    is_finite = np.isfinite(point.potential) and np.isfinite(point.slope).all()
    return bool(is_finite and np.linalg.norm((x - chain.x) * chain.slope) < allowed)


def _rows(chains: list[TunedChain], done: int, count: int) -> Rows:
    return Rows.latest(np.stack([chain.tuning.rows for chain in chains]), done, count)


def _steps(chains: list[TunedChain]) -> np.ndarray:
    return np.array([chain.step for chain in chains])


def _with_steps(chains: list[TunedChain], steps: np.ndarray) -> list[TunedChain]:
    return [chain._replace(step=float(step)) for chain, step in zip(chains, steps, strict=True)]


def _changed(chains: list[TunedChain], **shared: PyTree) -> list[TunedChain]:
    """With these parts of every chain's `Tuning` replaced."""
    return [chain._replace(tuning=chain.tuning._replace(**shared)) for chain in chains]
