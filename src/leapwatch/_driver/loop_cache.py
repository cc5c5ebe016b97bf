"""Compiles loops in the background, and reuses one only for the very same program and data."""

import functools
import hashlib
import re
import uuid
from concurrent.futures import Future
from typing import NamedTuple

import jax

from leapwatch._driver.constants import Constants
from leapwatch._driver.loop import Compiled, Loop
from leapwatch._programs import disk
from leapwatch._programs.recent import Recent
from leapwatch._programs.shared import in_background, request

_HOST_CALLBACK = re.compile(r"custom_call @\w*callback")


class Kept(NamedTuple):
    compiled: Compiled
    constants: Constants


# The loops that this process used last, for any object to take up.
shared = Recent[Kept](most=8, most_bytes=256_000_000)


class LoopCache:
    """The loops of one object's latest run."""

    def __init__(self) -> None:
        self._loops: dict[str, Future[Loop]] = {}
        self._constants: dict[str, Constants] = {}
        self._unshared: set[str] = set()
        self._run, self._shares = "", False
        self._program: str | None = None
        self.compilations = 0

    @property
    def is_on_disk(self) -> bool:
        """Whether another process will find the latest run's loop."""
        return self._program is not None and disk.holds(self._program)

    def __bool__(self) -> bool:
        return bool(self._loops)

    def begin_run(self, shares: bool) -> None:
        self._run, self._shares = uuid.uuid4().hex, shares
        self._program, self.compilations = None, 0
        self.keep_only([x for k, x in self._loops.items() if self._constants[k].are_unchanged()])

    def request(self, loop: Loop) -> Future[Loop]:
        """The compiled loop. Tracing happens here and now, as NumPyro's handlers are global."""
        whole = functools.cache(loop.trace)
        options = loop.compiler_options
        if options is not None and (found := request(whole(), loop.sharding, options, folds=True)):
            self._program = found.key
            self.compilations += found.is_compiled_now
            return in_background(lambda: loop.take(found.program.result()))
        # With nothing to reuse, the compiler need not wait for the key.
        started = None if self._loops or len(shared) else self._compile(loop, whole())
        key, lasts = self._key(loop, loop.trace_fingerprint() or whole())
        if key in self._loops:
            return self._loops[key]
        kept = shared.get(key) if self._shares and not started else None
        if kept and kept.constants.are_unchanged():
            self._loops[key], self._constants[key] = Future(), kept.constants
            self._loops[key].set_result(loop.adopt(kept.compiled))
        else:
            future = started or self._compile(loop, whole())
            self._constants[key] = Constants(whole())
            self._loops[key] = future
            if self._shares and lasts:
                self._unshared.add(key)
        return self._loops[key]

    def _compile(self, loop: Loop, traced: jax.stages.Traced) -> Future[Loop]:
        self.compilations += 1
        return in_background(functools.partial(loop.compile, traced.lower()))

    def keep_only(self, wanted: list[Future[Loop]]) -> None:
        self._loops = {key: loop for key, loop in self._loops.items() if loop in wanted}
        self._constants = {key: self._constants[key] for key in self._loops}
        self._unshared &= self._loops.keys()

    def share(self) -> None:
        """Offer the newly compiled loops to other objects."""
        while self._unshared:
            key = self._unshared.pop()
            kept = Kept(self._loops[key].result().compiled, self._constants[key])
            shared.put(key, kept, kept.constants.size)

    def _key(self, loop: Loop, traced: jax.stages.Traced) -> tuple[str, bool]:
        """A digest of the program, and whether it can serve other runs than this."""
        # Keying on the arguments would miss globals, closures and arrays changed in place.
        text = traced.lower().as_text()
        program = f"{loop!r}{jax.config.values}{text}".encode()
        key = hashlib.sha256(program + Constants(traced).digest).hexdigest()
        # The program does not show what a Python callback closes over.
        return (key + self._run, False) if _HOST_CALLBACK.search(text) else (key, True)
