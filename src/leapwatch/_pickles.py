"""Pickles that outlast the code's layout.

An object of a `stored` class is pickled as a call of ``leapwatch._unpickle`` with a format number
and a tag, so a class can move. Pickles without a format name the modules of the first release.
"""

import copyreg
import enum
import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

PICKLE_FORMAT = 3

# The tags, which are class names, by the module that holds the class.
_CLASSES = {
    "_backends.pymc.model": "PymcModel",
    "_benchmark.alternatives": "Alternative",
    "_benchmark.operations": "OperationCost",
    "_benchmark.result": "Benchmark",
    "_benchmark.sites": "SiteCost",
    "_compare.result": "Comparison",
    "_findings.shape.circular": "Turn",
    "_inspection.reparam": "Standardise",
    "_display.wrapper_line": "WrapperLine",
    "_report.report": "Finding Kind Report",
    "_sampling.blackjax": "BlackjaxRun",
    "_sampling.mcmc": "MCMC",
    "_sampling.stoppers": "Converged DivergenceLimit TimeLimit",
    "_timing.progress": "Progress StopSampling",
    "_timing.running": "Estimate",
    "_timing.timing": "Timing",
    "_trace.pymc_fit": "PymcFit",
    "_tune.result": "Tried Tuned",
    "_warmup.kernel": "TunedHMC TunedNUTS",
    "_wrapper.wrapper": "TimedDensity TimedModel",
}
_HOMES = {tag: home for home, tags in _CLASSES.items() for tag in tags.split()}
# Format 1 also held these. They load as `Released`.
_RETIRED = (
    "Arguments Centring Fields History LoopCache Offset Parent Recording Request Schedule State "
    "Table Tally Window"
)
# The modules that pickles without a format name.
_FIRST_MODULES = """
    _blackjax _mcmc _stoppers _estimate.progress _estimate.running _estimate.timing
    _explain.benchmark_result _explain.report _measure.bench.alternatives _measure.bench.sites
    _measure.blackjax_kernels _measure.history _measure.loop_cache _measure.numpyro_kernels
    _measure.numpyro_start _measure.recording _measure.wrapper _show.wrapper_line
"""
_Class = TypeVar("_Class", bound=type)


class Released:
    """From a released pickle, an object whose class is no longer stored. Its owner migrates it.

    It has the object's attributes, and the ``tag``, ``args`` and ``state`` that the pickle gave.
    """

    tag: str
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: object) -> "Released":
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: object) -> None:
        self.state = state
        if isinstance(state, dict):
            vars(self).update(state)


def stored(cls: _Class) -> _Class:
    """Pickle this class's objects by its tag. A user's subclass is pickled as usual."""
    copyreg.pickle(cls, _reduce)
    return cls


def _reduce(value: object) -> Any:
    cls = type(value)
    reduced = (cls, (value.value,)) if isinstance(value, enum.Enum) else value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return reduced
    maker, args, *state = reduced
    call = maker is cls
    return _unpickle, (PICKLE_FORMAT, cls.__name__, call, args if call else args[1:]), *state


def _unpickle(version: int, tag: str, call: bool, args: tuple[object, ...]) -> object:
    """Stored pickles hold this function's name and arguments, so neither may ever change."""
    if version > PICKLE_FORMAT or tag not in [*_HOMES, *_RETIRED.split()]:
        raise ValueError(
            f"This pickle holds a {tag} of format {version}, from a later leapwatch. Upgrade it."
        )
    cls = _find(tag)
    return cls(*args) if call else cls.__new__(cls, *args)


def _find(tag: str) -> Any:
    if tag in _HOMES:
        return getattr(import_private(_HOMES[tag]), tag)
    if tag not in _RETIRED.split():
        raise AttributeError(tag)
    return _released(tag)


def import_private(module: str) -> ModuleType:
    _load_numpyro()
    return import_module(f"leapwatch.{module}")


@functools.cache
def _load_numpyro() -> None:
    """ArviZ 1.x leaves a lazy NumPyro behind, whose first submodule to be imported loads twice."""
    dir(import_module("numpyro"))
    # The program may have done that already. The second copy lacks its own submodules as
    # attributes, which Python's imports promise and ArviZ relies on.
    for name, module in sys.modules.copy().items():
        parent, _, child = name.rpartition(".")
        if name.startswith("numpyro.") and parent in sys.modules:
            vars(sys.modules[parent]).setdefault(child, module)


@functools.cache
def _released(tag: str) -> type:
    return type(tag, (Released,), {"tag": tag})


def _register_first_modules() -> None:
    for old in _FIRST_MODULES.split():
        parts = old.split(".")
        for depth in range(len(parts)):
            module = ModuleType(".".join(["leapwatch", *parts[: depth + 1]]))
            vars(module).update(__path__=[], __getattr__=_find)
            sys.modules.setdefault(module.__name__, module)


_unpickle.__module__ = "leapwatch"
_register_first_modules()
