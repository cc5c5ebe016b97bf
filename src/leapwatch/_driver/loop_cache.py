"""Compiles loops in the background, and reuses one only for the very same program and data."""

import functools
import hashlib
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from leapwatch._driver.loop import Loop
from leapwatch._model.trees import host_leaves
from leapwatch._pickles import stored

_HOST_CALLBACK = re.compile(r"custom_call @\w*callback")


@stored
class LoopCache:
    """The loops of the latest run."""

    def __init__(self) -> None:
        self._loops: dict[str, Future[Loop]] = {}
        self._run = ""
        self.compilations = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopCache, ()

    def __bool__(self) -> bool:
        return bool(self._loops)

    def begin_run(self) -> None:
        self._run = uuid.uuid4().hex
        self.compilations = 0

    def request(self, loop: Loop) -> Future[Loop]:
        """The compiled loop. Tracing happens here and now, as NumPyro's handlers are global."""
        whole = functools.cache(loop.trace)
        # With nothing to reuse, the compiler need not wait for the key.
        started = None if self._loops else self._compile(loop, whole())
        key = self._key(loop, loop.trace_fingerprint() or whole())
        if key not in self._loops:
            self._loops[key] = started or self._compile(loop, whole())
        return self._loops[key]

    def _compile(self, loop: Loop, traced: jax.stages.Traced) -> Future[Loop]:
        pool = ThreadPoolExecutor(1, "leapwatch-compile")
        future = pool.submit(loop.compile, traced.lower())
        pool.shutdown(wait=False)
        self.compilations += 1
        return future

    def keep_only(self, wanted: list[Future[Loop]]) -> None:
        self._loops = {key: loop for key, loop in self._loops.items() if loop in wanted}

    def _key(self, loop: Loop, traced: jax.stages.Traced) -> str:
        # Keying on the arguments would miss globals, closures and arrays changed in place.
        text = traced.lower().as_text()
        digest = hashlib.sha256(f"{loop!r}{jax.config.values}{text}".encode())
        for constant in _constants(traced.jaxpr, set()):
            for leaf in host_leaves(_local_parts(constant)):
                digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        if _HOST_CALLBACK.search(text):
            # The program does not show what a Python callback closes over.
            digest.update(self._run.encode())
        return digest.hexdigest()


def _constants(node: Any, seen: set[int]) -> Iterator[Any]:
    """The arrays that a jaxpr closes over. JAX 0.12 leaves them out of the lowered text."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from _constants(item, seen)
    elif hasattr(node, "eqns") and id(node) not in seen:
        seen.add(id(node))
        yield from getattr(node, "consts", ())
        atoms = [atom for eqn in node.eqns for atom in eqn.invars]
        for atom in (*atoms, *node.outvars):
            if isinstance(atom, Literal) and np.ndim(atom.val):
                yield atom.val
        for eqn in node.eqns:
            yield from _constants(list(eqn.params.values()), seen)


def _local_parts(constant: Any) -> Any:
    if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
        return [shard.data for shard in constant.addressable_shards]
    return constant
