"""Decides what to try next, and which trial has won."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from leapwatch._backends.numpyro.centring import Recentring
from leapwatch._model.layout import spaced
from leapwatch._tune import mass
from leapwatch._tune.centring import propose
from leapwatch._tune.draws import Draws
from leapwatch._tune.offsets import find_offsets
from leapwatch._tune.original import Original
from leapwatch._tune.pilots import CHAINS, WARMUP, Pilots
from leapwatch._tune.trial import Candidate, Trial

# Two pilots of one kernel seldom differ by more than this.
CHANCE = 1.5
# A short warmup can cost the kernel as given this much, so a smaller gain is measured again.
_SHORT_WARMUP = 4.0
# Below this ESS a trial's own figure is mostly noise.
_LEAST_ESS = 20
_ROUNDS = 3
_TARGETS = (0.9, 0.95, 0.99)
# A lower one gained little in trials, and then diverged now and again in the full run.
_USUAL_TARGET = 0.8
# As shares of the gradients that the kernel as given needs for four chains of 1000 + 1000.
_ONE_TRIAL, _ALL_TRIALS, _DEFAULT_RUN = 0.04, 0.3, 8000
_SHORTEST, _LONGEST = 150, 300
# Past this sd(x) × sd(g) no diagonal matrix can compete, unless the dense one is large and costly.
_NEEDS_DENSE, _COSTLY_BLOCK = 4.0, 100
# Under a matrix that fits, HMC's default of 2π would bring each trajectory back to its start.
_TRAJECTORY_LENGTH = 2.0


class Search:
    """``trials`` and ``winner`` are good at any moment, so a search can be cut short.

    Attributes:
        leader: The best candidate so far, whether or not it beats the kernel as given.
    """

    def __init__(
        self,
        original: Original,
        pilots: Pilots,
        key: jax.Array,
        first: Trial,
        settled: Draws,
        announce: Callable[[Candidate], None],
    ) -> None:
        self._original, self._pilots, self._key, self._announce = original, pilots, key, announce
        self._first, self._settled = first, settled
        self._epsilon = float(np.finfo(original.dtype).eps)
        self._blocks: dict[object, mass.Blocks] = {}
        self.trials = [first]
        self.baseline = first
        self.leader: Trial | None = None

    @property
    def winner(self) -> Trial | None:
        leader = self.leader
        is_clear = leader and leader.ess >= _LEAST_ESS and leader.gain_over(self.baseline) > CHANCE
        return leader if is_clear else None

    @property
    def fullest(self) -> Trial:
        """Of the trials that stand for the kernel as given, the one with the most draws."""
        same = [t for t in self.trials if not t.candidate or t.candidate.keeps_adaptation]
        return max(same, key=lambda trial: trial.draws.length if trial.draws else 0)

    def run(self, needs_starts: bool) -> None:
        """With ``needs_starts``, the kernel as given does not find the posterior by itself."""
        for number in range(_ROUNDS):
            before = self.leader or self._first
            self._try_centrings()
            if not self.leader or self.leader.gain_over(before) < CHANCE or self._is_spent:
                break
            # Better draws give better proposals, unless these were good already.
            if before.ess > 100 and (number or not (self._best and self._best.centrings)):
                break
        self._try_simpler()
        self._try_targets()
        self._try_as_given(needs_starts)

    @property
    def _best(self) -> Candidate | None:
        return self.leader.candidate if self.leader else None

    @property
    def _is_spent(self) -> bool:
        return self._pilots.spent > _ALL_TRIALS * _DEFAULT_RUN * self._first.steps

    def _pool(self) -> Draws:
        """The draws of the trials that mixed about as well as any."""
        most = max(trial.ess for trial in self.trials)
        good = [trial for trial in self.trials if trial.ess >= most / 3]
        return Draws.pooled(
            [self._settled if t is self._first else t.draws for t in good if t.draws]
        )

    def _try_centrings(self) -> None:
        pool = self._pool()
        offsets = find_offsets(pool, self._original)
        centrings, in_full = propose(pool.in_sampler_space(offsets))
        # By themselves, offsets do nothing that a dense matrix would not.
        offsets = offsets if centrings else ()
        fitted: tuple[Recentring, ...] = (*offsets, *centrings)
        wiring = tuple(centring.wiring for centring in fitted)
        blocks = mass.dense_block(pool.in_sampler_space(fitted), not self._original.has_names)
        known = self._blocks.get(wiring, ())
        # A block that holds the same sites and more saves a compilation.
        if known and blocks and set(blocks[0]) <= set(known[0]):
            blocks = known
        is_new = wiring not in self._blocks
        self._blocks[wiring] = blocks
        self._try("by element" if fitted else "", fitted, blocks, pool)
        if fitted and (is_new or (self._best and self._best.centring == "in full")):
            self._try("in full", (*offsets, *in_full), blocks, pool)

    def _try_simpler(self) -> None:
        """The leader without its dense block, and without its centring."""
        if not self._best or self._is_spent:
            return
        best, pool = self._best, self._pool()
        if best.blocks:
            moved, sites = pool.in_sampler_space(best.centrings), best.blocks[0]
            worst = max(np.max(moved.inflation(site)) for site in sites)
            if worst < _NEEDS_DENSE or len(best.mass[sites]) > _COSTLY_BLOCK:
                self._try(best.centring, best.centrings, (), pool)
        if best.centring and not self._is_spent:
            self._try("", _switched_off(best.centrings), best.blocks, pool)

    def _try_targets(self) -> None:
        latest, best = self.leader, self._best
        if not (latest and best):
            return
        if not latest.divergences and best.target_accept_prob > _USUAL_TARGET:
            self._run(replace(best, target_accept_prob=_USUAL_TARGET))
        for target in _TARGETS:
            if latest.divergences and target > best.target_accept_prob:
                latest = self._run(replace(best, target_accept_prob=target))
                if self._is_spent:
                    return

    def _try_as_given(self, needs_starts: bool) -> None:
        settings, leader = self._original.settings, self.leader
        adapts = settings["adapt_mass_matrix"] and settings["adapt_step_size"]
        if leader and not needs_starts:
            gain = min(leader.gain_over(self._first), leader.worth / max(self._first.worth, 1e-300))
            if not adapts or not CHANCE < gain < _SHORT_WARMUP:
                return
        elif not (adapts and needs_starts):
            return
        candidate = Candidate(
            "",
            _switched_off(self._best.centrings) if self._best else (),
            mass.from_draws(
                self._pool(), self._original.blocks, settings["regularize_mass_matrix"]
            ),
            float(settings["target_accept_prob"]),
            settings["trajectory_length"],
            keeps_adaptation=True,
        )
        trial = self._run(candidate, competes=needs_starts)
        if not needs_starts and leader and leader.gain_over(trial) < leader.gain_over(self._first):
            self.baseline = trial

    def _try(
        self, name: str, centrings: tuple[Recentring, ...], blocks: mass.Blocks, pool: Draws
    ) -> None:
        settings = self._original.settings
        matrix = mass.from_gradients(pool.in_sampler_space(centrings), blocks, self._epsilon)
        # HMC with a number of steps adapts its step size only if it has no trajectory length.
        length = (
            _TRAJECTORY_LENGTH if not self._original.is_nuts and not settings["num_steps"] else None
        )
        self._run(Candidate(name, centrings, matrix, float(settings["target_accept_prob"]), length))

    def _run(self, candidate: Candidate, competes: bool = True) -> Trial:
        self._announce(candidate)
        first, leader = self._first, self.leader
        source = leader.draws if leader and leader.draws else self._settled
        # The middle of each quarter, so that the chains start apart.
        rows = spaced(range(source.length), 2 * CHAINS + 1)[1::2]
        iterations = _ONE_TRIAL * _DEFAULT_RUN * first.steps / (leader or first).steps / CHAINS
        # No kernel makes much more than one effective draw an iteration.
        hopeless = min(1 / max(first.worth, leader.worth if leader else 0), 4 * first.steps)
        trial = self._pilots.run(
            candidate,
            source.at(rows).in_sampler_space(candidate.centrings).x,
            jax.random.fold_in(self._key, len(self.trials)),
            int(np.clip(iterations - WARMUP, _SHORTEST, _LONGEST)),
            max(hopeless, 32) if competes else np.inf,
        )
        self.trials.append(trial)
        if competes and trial.draws and (not leader or trial.gain_over(leader) > 1):
            self.leader = trial
        return trial


def _switched_off(centrings: tuple[Recentring, ...]) -> tuple[Recentring, ...]:
    return tuple(centring.switched_off() for centring in centrings)
