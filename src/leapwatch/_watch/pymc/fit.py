"""One watched call of ``pm.sample``."""

import warnings
from collections.abc import Callable, Sequence

from leapwatch._backends.pymc.api import snapshot_of
from leapwatch._backends.pymc.snapshot import Snapshot
from leapwatch._compat.pymc import users_model
from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._display.stream import is_silenced
from leapwatch._timing import clock
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._types import Options
from leapwatch._watch.block import Block, WatchedRun, bar_delay, next_number, note_loss, notice

# PyMC chooses among its starts by these, and ours are its own. The others also fit a mass matrix.
_STARTS = ("auto", "adapt_diag", "jitter+adapt_diag")
# By each name under which PyMC or nutpie takes a setting, NumPyro's.
_SETTINGS = {
    "target_accept": "target_accept_prob",
    "max_treedepth": "max_tree_depth",
    "maxdepth": "max_tree_depth",
}
# These say only how to compile.
_COMPILERS = ("mode", "backend", "gradient_backend")


class Fit:
    """The call's arguments, and whether it is still to be tuned.

    Attributes:
        settings: What a tuned kernel is given.
        tuned_warmup: How long warmup took, once a tuned run has been made.
    """

    def __init__(self, blocks: Sequence[Block], arguments: Options) -> None:
        self.blocks, self.number, self.began = blocks, next_number(blocks), clock.now()
        # Without the step, which is what a fit is kept by.
        self.arguments = {name: value for name, value in arguments.items() if name != "step"}
        self.model, self.chains = arguments["model"], arguments["chains"]
        self.source = users_model(self.model)
        self.shows_bar = bool(arguments["progressbar"])
        self.is_to_tune = self.was_to_tune = any(block.tune for block in blocks)
        self.settings: Options = {}
        self.tuned_warmup: int | None = None
        self._is_tunable = False

    def choose_sampler(self, settings: Options, obstacle: str | None = None) -> None:
        """Leave the fit to its own sampler, unless tuning is asked for and honours the call."""
        obstacle = obstacle or self._unhonoured(settings)
        if self.is_to_tune and not obstacle:
            self.settings = {_SETTINGS[k]: v for k, v in settings.items() if k in _SETTINGS}
        else:
            self.leave_untuned(obstacle)

    def leave_untuned(self, why: str | None) -> None:
        """Raises if a block asks for what only our sampler can give."""
        self._refuse_options(why)
        if self.is_to_tune:
            notice(f"run {self.number} keeps PyMC's sampler and is not tuned, because {why}.")
        self.is_to_tune = False
        self._is_tunable = not why

    def leave_after(self, error: Exception) -> None:
        """Leave the fit to its own sampler, since ours could not start."""
        if is_from_signal_handler(error):
            raise error
        why = str(error).partition("\n")[0].rstrip(".")
        if type(error) is not ValueError:
            why = f"starting that raised {type(error).__name__}: {why}"
        self.leave_untuned(why)

    def leave_unwatched(self, why: str) -> None:
        self._refuse_options(why)
        if saving := [block for block in self.blocks if block.saves]:
            self._refuse(saving, "be saved", why, "Leave out --save.")
        notice(f"run {self.number} is not watched, because {why}.")

    def snapshot(self) -> tuple[str, Snapshot]:
        library, snapshot = snapshot_of(self.source)
        return library, snapshot.of_one_fit()

    def deliver(self, make: Callable[[Snapshot, Options], PymcFit | None]) -> None:
        """List a run of their sampler. ``make`` gives none if it has no draws."""
        try:
            # The program must see no warning that it would not have had.
            with warnings.catch_warnings(action="ignore"):
                library, snapshot = self.snapshot()
                watched = "tunable" if self._is_tunable else "untunable"
                run = make(snapshot, {"model_library": library, "watched": watched})
        # No failure of ours may cost the program its draws.
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._note_unlisted(f"reading it failed with {error!r}")
            return
        if run is None:
            self._note_unlisted("it has no draws")
            return
        is_late = clock.now() - self.began >= bar_delay(self.number)
        is_shown = self.shows_bar and is_late and not is_silenced()
        for block in self.blocks:
            block.on_run(WatchedRun(self.number, run, is_shown))

    def _note_unlisted(self, why: str) -> None:
        saving = [block for block in self.blocks if block.saves]
        note_loss(saving, f"run {self.number} is not listed or saved, because {why}.")

    def _unhonoured(self, settings: Options) -> str | None:
        arguments, model = self.arguments, self.model
        given = [name for name in ("trace", "callback") if arguments[name] is not None]
        given += [name for name in settings if name not in (*_SETTINGS, *_COMPILERS)]
        given += [name for name in arguments["compile_kwargs"] or () if name not in _COMPILERS]
        if arguments["init"] not in _STARTS:
            given.append("init")
        if given:
            return f"the tuned sampler cannot honour {given[0]}="
        if not arguments["draws"] or arguments["tune"] == 0:
            return "it has no warmup, or no draws"
        if unknown := set(arguments["var_names"] or ()) - {v.name for v in model.unobserved_RVs}:
            return f"var_names holds {min(unknown)!r}, which is no variable of the model"
        return None

    def _refuse_options(self, obstacle: str | None) -> None:
        asking = [block for block in self.blocks if block.checkpoint or block.callbacks]
        if not asking:
            return
        what = "a checkpoint" if any(block.checkpoint for block in asking) else "callbacks"
        if obstacle:
            why = f"only the tuned sampler has that, and {obstacle}"
            self._refuse(asking, f"have {what}", why, "Leave that option out.")
        fix = "Add tune=True to lw.watch, or --tune to leapwatch run."
        self._refuse(asking, f"have {what}", "PyMC's sampler is to make it", fix)

    def _refuse(self, blocks: Sequence[Block], wanted: str, why: str, fix: str) -> None:
        loss = f"run {self.number} cannot {wanted}, because {why}."
        note_loss(blocks, loss)
        raise RuntimeError(f"leapwatch: {loss} It was not started. {fix}")
