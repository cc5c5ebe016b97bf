"""The windows of a tuned warmup: how long each is, what it teaches, and when it all ends."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.hmc import HMCState
from scipy.special import ndtr, ndtri

from leapwatch._driver.loop import Pooling
from leapwatch._model.trees import stack, unstack
from leapwatch._numerics.laplace import least_log_mass
from leapwatch._types import Options
from leapwatch._warmup import words
from leapwatch._warmup.centring import fit_centring
from leapwatch._warmup.kernel import TunedHMC, first_state
from leapwatch._warmup.metric import best_diagonal, fit_linear
from leapwatch._warmup.modes import NEGLIGIBLE, is_negligible
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.transform import to_standard

# Each window's draws over all chains, and its deepest tree. Chains that are still on their way
# repeat the last short one.
_SHORT = [(20, 3), (20, 3), (24, 3), (28, 4), (32, 4), (40, 5)]
_LONG = [(48, 5), (64, 6), (96, 7), (128, 8), (192, 10)]
_LAST_DRAWS, _KEPT_DRAWS, FEWEST_ITERATIONS = 48, 320, 4
# The log has a row for each window: its draws, gradients, divergences and cost.
_MOST_LOGGED = 64
# The last window must bear its transform out, by costing at most this many times the one before.
_WORSE, _OFF = 3, 0.3
# A potential that falls by this many sds in a window is too far out for its curvature to mean much.
_FAR = 30
# The last step size is cut by these: first for a posterior that is still far from normal, and then
# by the number of divergences in the later half of warmup.
_CUTS = 0.87, 0.75, 0.62, 0.52, 0.42


class Rows(NamedTuple):
    """Iterations by chain. The potential is in the sampler's variables, the rest in the model's."""

    x: np.ndarray
    slope: np.ndarray
    potential: np.ndarray
    steps: np.ndarray
    rate: np.ndarray
    diverging: np.ndarray
    step: np.ndarray


class Seen(NamedTuple):
    """What a window showed. The chains that are ``behind`` are far below the others, and those of
    them that are ``stranded`` hardly gain on them. The rest is of the others.
    """

    behind: np.ndarray
    stranded: np.ndarray
    is_far: bool
    arrived: bool
    settled: bool
    is_good: bool
    is_worse: bool


class Windows:
    """All its memory is in the chains' states, so a run that resumes goes on bit for bit."""

    def __init__(self, kernel: TunedHMC, probe: Probe, chains: int, most: int) -> None:
        self._kernel, self._probe, self._chains, self._most = kernel, probe, chains, most
        self._is_warm = bool(kernel.learned)

    def pooling(self, is_batched: bool) -> Pooling:
        def clock(state: HMCState, name: str) -> int:
            return int(np.ravel(state.adapt_state.mm_state["clock"][name])[0])

        def update(states: list[HMCState]) -> list[HMCState]:
            with np.errstate(all="ignore"):
                if is_batched:
                    return [stack(self._meet(unstack(states[0], self._chains)))]
                return self._meet(states)

        def describe(state: HMCState) -> Options:
            own = state.adapt_state.mm_state
            own = jax.tree.map(lambda x: np.asarray(x)[0] if is_batched else np.asarray(x), own)
            return words.attributes(self._probe.space, own)

        return Pooling(lambda s: clock(s, "pause"), lambda s: clock(s, "end"), update, describe)

    def first_states(
        self, starts: list[tuple[np.ndarray, float, np.ndarray]], keys: list[Any]
    ) -> list[HMCState]:
        """From each chain's position, potential and gradient."""
        space, learned = self._probe.space, self._kernel.learned
        transform = learned["transform"] if learned else space.identity()
        self._probe.prepare(transform)
        if not learned:
            steepness = np.sqrt(np.mean([slope**2 for *_, slope in starts], axis=0))
            transform["scale"] = 1 / np.sqrt(np.clip(steepness, 1, 1e20))
        clock = {
            "number": 0,
            "stage": 0,
            "moved": 0,
            "probes": self._probe.count,
            "end": self._most,
        }
        clock |= self._next_window(0, 0, is_last=False)
        shared = {"transform": transform, "clock": clock, "log": np.zeros((_MOST_LOGGED, 4))}
        shared["rows"] = np.zeros((self._length(_KEPT_DRAWS), 2 * space.layout.size + 5))
        step, states = np.asarray(self._usual_step, self._probe.dtype), []
        for (x, value, slope), key in zip(starts, keys, strict=True):
            own = self._typed(shared | {"point": self._point(transform, x, value, slope)})
            x, value, slope = self._typed((x, value, slope))
            states.append(
                first_state(space.unflatten(x), value, space.unflatten(slope), step, own, key)
            )
        return states

    @property
    def _usual_step(self) -> float:
        return min(1.2 * self._probe.space.layout.size**-0.25, 0.9)

    def _length(self, draws: int) -> int:
        return max(math.ceil(draws / self._chains), FEWEST_ITERATIONS)

    def _next_window(self, done: int, stage: int, is_last: bool) -> Options:
        """``start`` is when the step size's adaptation counts as begun, which sets its pace."""
        draws, depth = [*_SHORT, *_LONG][min(stage, len(_SHORT) + len(_LONG) - 1)]
        last, left = self._length(_LAST_DRAWS), self._most - done
        length, head = min(self._length(draws), left - last), 2 * max(stage - 3, 0)
        if is_last := is_last or length < FEWEST_ITERATIONS:
            length, head = last if left >= 2 * last else left, 6 * bool(done)
            depth = self._kernel.depths[0]
        window = {"start": done - head, "began": done, "pause": done + length + (not left)}
        return window | {"depth": min(depth, self._kernel.depths[0]), "last": is_last}

    def _meet(self, states: list[HMCState]) -> list[HMCState]:
        owns = jax.device_get([state.adapt_state.mm_state for state in states])
        clock = {name: int(value) for name, value in owns[0]["clock"].items()}
        transform = jax.tree.map(np.float64, owns[0]["transform"])
        done, counted, number = clock["pause"], self._probe.count, clock["number"]
        count, log = done - clock["began"], np.array(owns[0]["log"], float)
        rows = self._rows(owns, count, done)
        steps = self._step_sizes(rows)
        seen = self._judge(transform, rows, clock, log[: number + 1])
        if done == self._most or (clock["last"] and not seen.is_worse):
            recent = self._rows(owns, done // 2 or done, done)
            diverged = int(np.sum(recent.diverging * (recent.step < 1.2 * steps[:, None])))
            steps *= _CUTS[min(diverged, len(_CUTS) - 1)] if diverged or not seen.is_good else 1
            clock |= {"end": done, "pause": done + 1}
            owns = [own | {"clock": clock, "log": log} for own in owns]
            return list(map(self._with, states, steps, owns))

        lost = np.zeros(self._chains, bool)
        if seen.arrived and number >= len(_SHORT) and seen.stranded.any():
            lost = self._lost(transform, rows, seen)
        if not (self._is_warm and number < 3):
            recent = self._rows(owns, count + seen.arrived * count * 3 // 4, done)
            transform = self._refit(transform, recent, clock, seen)
        if not seen.arrived:
            steps = np.maximum(steps, np.sqrt(steps * self._usual_step))
        # The transform does not suit a chain that is left far below the rest, so it would stay.
        sources = np.arange(self._chains)
        sources[lost] = np.resize(sources[~seen.behind], lost.sum())
        clock["moved"] += lost.sum()
        clock["stage"] += seen.arrived or clock["stage"] < len(_SHORT) - 1 or number % 4 == 3
        clock |= self._next_window(done, clock["stage"], seen.settled and not clock["last"])
        clock |= {"number": number + 1, "probes": clock["probes"] + self._probe.count - counted}

        def going_on(state: HMCState, i: int) -> HMCState:
            """A chain that is moved keeps its key, so the two part at once."""
            source = states[i]
            z, slope, value = jax.device_get((source.z, source.z_grad, source.potential_energy))
            point = self._point(transform, rows.x[i, -1], float(value), rows.slope[i, -1])
            own = owns[i] | {"transform": transform, "clock": clock, "log": log, "point": point}
            moved = state._replace(z=z, z_grad=slope, potential_energy=value)
            return self._with(moved, steps[i], own)

        return list(map(going_on, states, sources.tolist()))

    def _judge(self, transform: Options, rows: Rows, clock: Options, log: np.ndarray) -> Seen:
        """Also fills in the last row of the log."""
        chains, length, size = rows.x.shape
        # At rest, a chain's potential varies by about the root of half the dimension.
        noise = 1 + np.sqrt(size / 2)
        early, late = (part.mean(1) for part in np.array_split(rows.potential, 2, axis=1))
        gaps, falls = late - late.min(), early - late
        v, slope = to_standard(transform, *self._recentred(transform, rows))
        behind = gaps > 50 + 2 * size
        if clock["number"] >= len(_SHORT):
            # Laplace's estimate of the mass round each chain, with widths from its gradients.
            lack = gaps + np.log(slope.std(1)).sum(1)
            behind |= (gaps > NEGLIGIBLE + 3 * noise) & (lack - lack[gaps.argmin()] > NEGLIGIBLE)
        fall = falls[~behind].max() / noise if rows.rate[~behind].mean() > 0.2 else np.inf
        arrived, stranded = fall < 2, behind & (falls < gaps / 10)
        v, slope = v[~behind], slope[~behind]
        jumps = np.mean(np.diff(v, axis=1) ** 2, axis=(0, 1)) / (2 * v.var((0, 1)))
        # The gradients that an independent draw of the slowest columns takes.
        slowest = np.nan_to_num(np.sort(jumps)[: 1 + size // 100].mean())
        cost = rows.steps.mean() / max(slowest, 1e-3)
        log[-1] = chains * length, rows.steps.sum(), rows.diverging.sum(), cost
        before = log[-3:-1, -1] if len(log) > 1 else np.array([np.inf])
        capped = np.mean(rows.steps >= 2 ** clock["depth"] - 1)
        is_good = cost < 7.5 / self._usual_step and capped < 0.5
        is_flat = clock["stage"] >= len(_SHORT) + 2 and cost > 0.75 * before.min() and capped < 0.2
        settled = arrived and not behind.any() and clock["stage"] >= 3 and (is_good or is_flat)
        # While windows are short, scales that are still a little off are worth another.
        is_off = np.mean(np.log(v.std((0, 1)) / slope.std((0, 1))) ** 2) > _OFF**2
        is_worse = (
            is_off and clock["stage"] < len(_SHORT) if is_good else cost > _WORSE * before[-1]
        )
        return Seen(behind, stranded, fall > _FAR, arrived, settled, is_good, is_worse)

    def _lost(self, transform: Options, rows: Rows, seen: Seen) -> np.ndarray:
        """Which of the stranded chains are where there is next to no mass."""
        probe, admitted = self._probe, self._probe.admit(transform)
        y, slope = self._recentred(transform, rows)
        standard = to_standard(transform, y, slope)[1][~seen.behind].reshape(-1, y.shape[2])
        others = least_log_mass(rows.potential[~seen.behind], standard)
        others += np.log(transform["scale"]).sum() + np.log(transform["stretch"]).sum()

        def evaluate(y: np.ndarray) -> tuple[float, np.ndarray]:
            x = probe.to_model(admitted, y)
            potential, slope = probe.at(x)
            _, slope, volume = probe.from_model(admitted, x, slope)
            return potential - volume, slope

        def is_among_others(y: np.ndarray) -> bool:
            return bool(np.abs(to_standard(transform, y, y)[0]).max() < 4)

        lost = seen.stranded.copy()
        for i in np.flatnonzero(lost):
            widths = np.mean(slope[i] ** 2, axis=0) ** -0.5
            lost[i] = is_negligible(
                evaluate, y[i, -1], widths, others, is_among_others, probe.dtype
            )
        return lost

    def _refit(self, old: Options, rows: Rows, clock: Options, seen: Seen) -> Options:
        probe, transform = self._probe, dict(old)
        rows = Rows(*(values[~seen.behind] for values in rows))
        uncentred = {name: probe.space.identity()[name] for name in ("effects", "blocks")}
        if seen.is_far:
            transform |= uncentred
        elif clock["number"] and (old["effects"] or old["blocks"]):
            recent = rows.x[:, rows.x.shape[1] // 2 * (not seen.arrived) :]
            widths = np.sqrt(best_diagonal(recent.var((0, 1)), rows.slope.var((0, 1))))
            widths = np.where(np.isfinite(widths) & (widths > 0), widths, 0.1)
            rng = np.random.default_rng(clock["number"])
            transform |= fit_centring(probe, recent.mean((0, 1)), widths, rng)
        y, slope = self._recentred(transform, rows)
        # These same draws say whether the model's own variables would have served far better.
        if seen.arrived and _misfit(y, slope) > _WORSE * _misfit(rows.x, rows.slope):
            transform |= uncentred
            y, slope = self._recentred(transform, rows)
        if not (np.isfinite(y).all() and np.isfinite(slope).all()):
            return old
        size, count = y.shape[2], y.shape[0] * y.shape[1]
        shift = y.mean((0, 1))
        # Between separate modes, the distance says nothing of the curvature.
        axes = 1 if clock["stage"] > len(_SHORT) or not seen.arrived else (0, 1)
        y, slope = ((a - a.mean(axes, keepdims=True)).reshape(count, size) for a in (y, slope))
        with_directions = clock["number"] >= 3 or (clock["number"] >= 1 and count > 2 * size)
        return transform | fit_linear(y, slope, old, with_directions) | {"shift": shift}

    def _recentred(self, transform: Options, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        admitted, size = self._probe.admit(transform), rows.x.shape[2]
        pairs = zip(rows.x.reshape(-1, size), rows.slope.reshape(-1, size), strict=True)
        both = np.array([self._probe.from_model(admitted, x, slope)[:2] for x, slope in pairs])
        return both[:, 0].reshape(rows.x.shape), both[:, 1].reshape(rows.x.shape)

    def _step_sizes(self, rows: Rows) -> np.ndarray:
        """Those that meet the target. Chains share one, but for any that needs quite another."""
        steps, rates = (each[:, each.shape[1] // 3 :] for each in (rows.step, rows.rate))
        own = np.log(steps).mean(1)
        alike = np.abs(own - np.median(own)) < np.log(3)
        shared = _step_for(self._kernel.target, steps[alike], rates[alike]) if alike.any() else 0
        return np.where(alike, shared, np.exp(own))

    def _rows(self, owns: list[Options], count: int, done: int) -> Rows:
        size, count = self._probe.space.layout.size, min(count, done, len(owns[0]["rows"]))
        kept = np.array(
            [own["rows"][np.arange(done - count, done) % len(own["rows"])] for own in owns], float
        )
        return Rows(
            kept[..., :size], kept[..., size : 2 * size], *np.moveaxis(kept[..., 2 * size :], 2, 0)
        )

    def _point(
        self, transform: Options, x: np.ndarray, value: float, slope: np.ndarray
    ) -> tuple[Any, ...]:
        y, slope, volume = self._probe.from_model(self._probe.admit(transform), x, slope)
        v, slope = to_standard(transform, y, slope)
        return v, value - volume, slope

    def _with(self, state: HMCState, step: float, own: Options) -> HMCState:
        step_size = np.asarray(step, self._probe.dtype)
        return state._replace(
            adapt_state=state.adapt_state._replace(step_size=step_size, mm_state=self._typed(own))
        )

    def _typed(self, tree: Any) -> Any:
        floats = jax.tree.map(lambda x: np.asarray(x, self._probe.dtype), tree)
        if isinstance(tree, dict):
            floats["clock"] = jax.tree.map(np.int32, tree["clock"])
        return floats


def _step_for(target: float, steps: np.ndarray, rates: np.ndarray) -> float:
    """The mean rate is 2Φ(−c × step²): Beskos et al. (2013), Bernoulli 19(5A). This fits c."""
    usual = np.exp(np.log(steps).mean())
    tried = usual * np.geomspace(0.4, 2.5, 61)
    expected = 2 * ndtr(ndtri(target / 2) * (steps.ravel() / tried[:, None]) ** 2).mean(1)
    return float(tried[np.argmin(np.abs(expected - rates.mean()))])


def _misfit(y: np.ndarray, slope: np.ndarray) -> float:
    """One if the columns are independent normals, and otherwise more."""
    return float(np.mean(y.std((0, 1)) * slope.std((0, 1))))
