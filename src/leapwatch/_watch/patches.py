"""The patches, which last as long as any block does. Each is made when its module is imported.

Until the program imports a library, it pays nothing for it, and JAX has not read its environment.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from leapwatch._compat.pymc import SAMPLING, STEPS
from leapwatch._pickles import import_private
from leapwatch._types import Args, Options
from leapwatch._watch.block import Block

# It is given the blocks, the function that was called, and that call's arguments.
Handler = Callable[[list[Block], Callable[..., Any], Args, Options], object]

_lock = threading.RLock()
_open: list[Block] = []
_own: ContextVar[tuple[Block, ...]] = ContextVar("blocks", default=())
_is_inside: ContextVar[bool] = ContextVar("inside", default=False)
_originals: dict[tuple[object, str], object] = {}


def _run_numpyro(
    blocks: list[Block], method: Callable[..., Any], args: Args, kwargs: Options
) -> object:
    watch_call = import_private("_watch.twin").watch_call
    with inside():
        return watch_call(blocks, args[0], method, args[1:], kwargs)


def _pymc_step(name: str) -> Handler:
    return lambda *call: import_module("leapwatch._watch.pymc.steps").take(name, *call)


# By module: the class that holds the functions, if one does, and the handler of each.
_TARGETS: dict[str, tuple[str | None, dict[str, Handler]]] = {
    "numpyro.infer.mcmc": ("MCMC", {"run": _run_numpyro}),
    "leapwatch._sampling.mcmc": ("MCMC", {"run": _run_numpyro, "warmup": _run_numpyro}),
    SAMPLING: (None, {name: _pymc_step(step) for name, step in STEPS.items()}),
    "nutpie": (
        None,
        {"compile_pymc_model": _pymc_step("compile_nutpie"), "sample": _pymc_step("run_nutpie")},
    ),
}


class _PatchOnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _TARGETS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                load(module)
                _patch_module(module)

            spec.loader.exec_module = execute_and_patch
        return spec


_FINDER = _PatchOnImport()


@contextlib.contextmanager
def opened(block: Block) -> Iterator[None]:
    """The last block to close undoes every patch."""
    with _lock:
        _open.append(block)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
    _own.set((*_own.get(), block))
    try:
        for name in _TARGETS:
            if sys.modules.get(name):
                # This waits for another thread that may be importing it.
                _patch_module(import_module(name))
        yield
    finally:
        _own.set(tuple(other for other in _own.get() if other is not block))
        with _lock:
            _open.remove(block)
            if not _open:
                _undo()


@contextlib.contextmanager
def inside() -> Iterator[None]:
    """Runs in here are ours, or have been handed back to NumPyro."""
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def patch(owner: object, name: str, handler: Handler) -> None:
    with _lock:
        if _open and (owner, name) not in _originals:
            function = _originals[owner, name] = getattr(owner, name)
            setattr(owner, name, _watched(function, handler))


def _patch_module(module: ModuleType) -> None:
    cls, handlers = _TARGETS[module.__name__]
    owner = getattr(module, cls) if cls else module
    for name, handler in handlers.items():
        # A release of PyMC that we do not support may lack one, and its import must not fail.
        if hasattr(owner, name):
            patch(owner, name, handler)


def _undo() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    while _originals:
        (owner, name), function = _originals.popitem()
        setattr(owner, name, function)


def _watched(function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @functools.wraps(function)
    def watched(*args: object, **kwargs: object) -> object:
        # No lock is taken: in a forked child, it may be held by a thread that is gone.
        here = [block for block in _open.copy() if block.process == os.getpid()]
        # A thread with no block of its own was most likely started within another's.
        blocks = [block for block in _own.get() if block in here] or here
        if not blocks or _is_inside.get():
            return function(*args, **kwargs)
        return handler(blocks, function, args, kwargs)

    return watched
