"""The compiled loop: one call runs one chunk of any sampler, and is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from leapwatch._compat.jax import unfused
from leapwatch._driver.packing import Packing
from leapwatch._driver.placement import Hazards, put
from leapwatch._model.trees import is_key
from leapwatch._timing import clock
from leapwatch._timing.timing import Unit
from leapwatch._types import Array, ChainState, Groups, Options, Program, PyTree, TracedGroups

_BUFFER_BYTES = 8_000_000
# Under JAX 0.12.2 the buffers' sizes decide how XLA runs a small model's loop. With two of 128 KiB
# or more, it rounds as under NumPyro's bar; with fewer, as without the bar. But each large one may
# be written from another thread, at about 8 µs an iteration. So we have two, and no more for NUTS.
_ROWS = 8192
_LARGE_BYTES = 160_000
UNLIMITED = 2**30

# For the statistics and for the draws, rows by dtype.
Buffers = tuple[dict[str, Any], dict[str, Any]]


class Pooling(NamedTuple):
    """A warmup whose chains meet now and then, to learn together. Its memory is their states.

    Attributes:
        pause: The iteration at which the chains next meet.
        warmup: The length of warmup as it is now planned. A meeting may shorten it.
        update: The states after a meeting, from those before it. It must be deterministic.
        describe: What has been learned, as attributes for the trace.
        compile_seconds: The time so far that has gone into compiling what meetings need.
    """

    pause: Callable[[ChainState], int]
    warmup: Callable[[ChainState], int]
    update: Callable[[list[ChainState]], list[ChainState]]
    describe: Callable[[ChainState], Options]
    compile_seconds: Callable[[], float]


@dataclass(frozen=True)
class Sampler:
    """A sampler, as the functions that the driver needs to run, count and record it.

    Attributes:
        step: ``(state, data)`` to the next state.
        record: ``(before, after, data)`` to arrays by group and name. It must have "stats".
        count: The evaluations that led to a state, or ``None`` where they are not counted.
        unit: What ``count`` counts.
        adaptation: A state's inverse mass matrix, as `mass_groups` lays it out.
        batch_size: How many chains a state holds along its first axis, if it has that axis.
        fingerprint: A smaller function of ``(state, data)`` which, with ``settings``, determines
            ``step``. It lets us recognise a loop without tracing all of it.
        other: Gives the sampler for a state that this one cannot step, and otherwise ``None``. Its
            loop is compiled only if a run comes to need it.
        compiler_options: If the draws' last bits are promised to nobody, how to compile a loop
            that takes its data and numbers as arguments, and so serves any others.
    """

    step: Callable[[ChainState, PyTree], PyTree]
    record: Callable[[ChainState, ChainState, PyTree], TracedGroups]
    count: Callable[[ChainState], Array | int] | None
    unit: Unit | None
    adaptation: Callable[[ChainState], Groups]
    batch_size: int | None = None
    fingerprint: Callable[[ChainState, PyTree], PyTree] | None = None
    settings: str = ""
    pooling: Pooling | None = None
    other: "Callable[[ChainState], Sampler | None] | None" = None
    compiler_options: Options | None = None


class Plan(NamedTuple):
    """A chunk ends after ``iterations``, or as soon as it has spent ``budget`` evaluations.

    ``offset`` is how many iterations have gone by towards the next draw that thinning keeps.
    It is negative during the first iterations, which NumPyro drops to make thinning come out even.
    """

    iterations: int
    budget: int = UNLIMITED
    offset: int = 0
    thinning: int = 1


class Chunk(NamedTuple):
    """``spent`` counts evaluations; for vectorized chains, those of each iteration's slowest."""

    state: ChainState
    iterations: int
    spent: int
    seconds: float
    buffers: Buffers


class Compiled(NamedTuple):
    """All that compiling a loop gives. It holds no sampler, and so none of the user's objects."""

    executable: Program
    state_types: ChainState
    hazards: Hazards


class Loop:
    """A sampler's loop for one device or mesh. Trace, then compile, then advance in any thread."""

    def __init__(
        self, sampler: Sampler, state: ChainState, data: PyTree, sharding: Sharding
    ) -> None:
        self._sampler = sampler
        self.sharding, self.compiler_options = sharding, sampler.compiler_options
        self.state_types = jax.tree.map(lambda x: _type_on(x, sharding), state)
        self._data_types = jax.tree.map(lambda x: _type_on(x, self._data_sharding(x)), data)
        self._given_types = self.state_types
        stats, draws = jax.eval_shape(self._record, self.state_types, self._data_types)
        self._stats, self._draws = Packing(stats), Packing(draws)
        self._capacity = _rows(self._stats), _rows(self._draws)
        self._spare: list[Buffers] = []

    def __repr__(self) -> str:
        return f"Loop({self._given_types}, {self._stats}, {self._draws}, {self._sampler.settings})"

    def trace(self) -> jax.stages.Traced:
        traced = self._trace()
        made = jax.tree.map(lambda x: _type_on(x, self.sharding), traced.out_info[0])
        dtypes = [[x.dtype for x in jax.tree.leaves(tree)] for tree in (made, self.state_types)]
        if dtypes[0] != dtypes[1]:
            # A Python number in the first state has become what the step makes of it.
            self.state_types = made
            traced = self._trace()
        self.hazards = Hazards.of(traced.jaxpr.eqns)
        return traced

    def trace_fingerprint(self) -> jax.stages.Traced | None:
        fingerprint = self._sampler.fingerprint
        if fingerprint is None:
            return None
        both = jax.jit(lambda *args: (fingerprint(*args), self._record(*args)))
        return both.trace(self._given_types, self._data_types)

    def compile(self, lowered: jax.stages.Lowered) -> "Loop":
        return self.take(lowered.compile())

    def take(self, executable: Program) -> "Loop":
        """Use what was made of this loop's own trace."""
        return self.adopt(Compiled(executable, self.state_types, self.hazards))

    def adopt(self, compiled: Compiled) -> "Loop":
        """Use what was compiled for another loop of the very same program."""
        self.compiled = compiled
        self._executable, self.state_types, self.hazards = compiled
        return self

    def admit(self, state: ChainState) -> Any:
        """The state, with the types and on the devices that the executable expects."""

        def convert(leaf: Array, wanted: jax.ShapeDtypeStruct) -> Array:
            if isinstance(leaf, jax.Array) and leaf.dtype == wanted.dtype:
                return leaf
            if is_key(leaf):
                # A key from another JAX's pickle has a type of its own.
                return jax.random.wrap_key_data(jax.random.key_data(leaf))
            return np.asarray(leaf, wanted.dtype)

        return put(jax.tree.map(convert, state, self.state_types), self.sharding)

    def admit_data(self, data: PyTree) -> Any:
        return jax.tree.map(lambda x: put(x, self._data_sharding(x)), data)

    def take_buffers(self) -> Buffers:
        if self._spare:
            return self._spare.pop()
        return jax.device_put(self._new_buffers(), self.sharding, may_alias=False)

    def return_buffers(self, buffers: Buffers) -> None:
        self._spare.append(buffers)

    def free_buffers(self) -> None:
        self._spare.clear()

    def advance(self, state: ChainState, data: PyTree, buffers: Buffers, plan: Plan) -> Chunk:
        """Run and time one chunk, which is cut short where the buffers would overflow."""
        stats_rows, draw_rows = self._capacity
        room = min(stats_rows, draw_rows * plan.thinning - plan.offset)
        control = np.array(plan._replace(iterations=min(plan.iterations, room)), np.int32)
        start = clock.now()
        state, buffers, done, spent = self._executable(state, data, buffers, control)
        # JAX returns before the work is done; without this wait we would time the dispatch.
        done.block_until_ready()
        seconds = clock.now() - start
        return Chunk(state, int(done), int(spent), seconds, buffers)

    def collect(self, chunk: Chunk, plan: Plan) -> tuple[dict[str, np.ndarray], Groups]:
        """Copy out every iteration's statistics and the kept draws, and take the buffers back."""
        kept = max(plan.offset + chunk.iterations, 0) // plan.thinning
        stats = self._stats.read(chunk.buffers[0], chunk.iterations)
        draws = self._draws.read(chunk.buffers[1], kept)
        self.return_buffers(chunk.buffers)
        return stats, draws

    def draw_at(self, state: ChainState, data: PyTree) -> dict[str, np.ndarray]:
        """The draw that a state stands for, in the user's own units."""
        return jax.device_get(jax.jit(self._record)(state, data)[1]["draws"])

    def _data_sharding(self, leaf: Array) -> Sharding:
        own = getattr(leaf, "sharding", self.sharding)
        return own if len(own.device_set) > 1 else self.sharding

    def _new_buffers(self) -> Buffers:
        return self._stats.buffers(self._capacity[0]), self._draws.buffers(self._capacity[1])

    def _record(
        self, after: ChainState, data: PyTree, before: ChainState = None
    ) -> tuple[Any, Any]:
        draws = dict(self._sampler.record(after if before is None else before, after, data))
        count = self._sampler.count(after) if self._sampler.count else 1
        batch = () if self._sampler.batch_size is None else (self._sampler.batch_size,)
        stats = {**draws.pop("stats"), "count": jnp.broadcast_to(jnp.int32(count), batch)}
        return stats, draws

    def _trace(self) -> jax.stages.Traced:
        def sampling_loop(
            state: ChainState, data: PyTree, buffers: Buffers, control: jax.Array
        ) -> Any:
            iterations, budget, offset, thinning = control

            def unfinished(carry: Any) -> jax.Array:
                _, _, done, spent = carry
                return (done < iterations) & (spent < budget)

            def iterate(carry: Any) -> Any:
                before, buffers, done, spent = carry
                after = self._sampler.step(before, data)
                stats, draws = self._record(after, data, before)
                # A thinned-out draw is overwritten by the next, which is cheaper than a branch.
                row = jax.lax.div(jnp.maximum(offset + done, 0), thinning)
                kept = unfused(row >= 0, self._draws.write, buffers[1], row, draws)
                buffers = self._stats.write(buffers[0], done, stats), kept
                return after, buffers, done + 1, spent + jnp.max(stats["count"])

            zero = np.int32(0)
            return jax.lax.while_loop(unfinished, iterate, (state, buffers, zero, zero))

        loop = jax.jit(sampling_loop, donate_argnums=2, out_shardings=self.sharding)
        rest = (self._new_buffers(), np.zeros(len(Plan._fields), np.int32))
        types = jax.tree.map(lambda x: _type_on(x, self.sharding), rest)
        return loop.trace(self.state_types, self._data_types, *types)


def _rows(packing: Packing) -> int:
    sizes = packing.row_bytes or [1]
    return int(np.clip(_BUFFER_BYTES // sum(sizes), 1, max(_ROWS, _LARGE_BYTES // max(sizes))))


def _type_on(leaf: Array, sharding: Sharding) -> jax.ShapeDtypeStruct:
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
