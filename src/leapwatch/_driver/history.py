"""States kept along a run, from which any iteration can be reached again."""

import jax

from leapwatch._driver.launch import Job
from leapwatch._driver.loop import Plan
from leapwatch._types import ChainState

_MAX_BYTES = 8_000_000
_MIN_STATES = 4
_ARRAY_OVERHEAD = 1000


class History:
    """A bounded number of one chain's states, spread evenly over its chunks."""

    def __init__(self, state: ChainState) -> None:
        size = sum(leaf.nbytes + _ARRAY_OVERHEAD for leaf in jax.tree.leaves(state))
        self._limit = max(_MAX_BYTES // max(size, 1), _MIN_STATES)
        self._pinned = {0: state}
        self._branches: list[int] = []
        # The iterations that can no longer be reached, as the states that they follow are gone.
        self._forgotten = range(0)
        self._spread: dict[int, ChainState] = {}
        self._latest: dict[int, ChainState] = {}
        self._offered, self._stride = 0, 1

    @property
    def known(self) -> dict[int, ChainState]:
        """The states that the run itself went through, by iteration."""
        return self._spread | self._pinned

    @classmethod
    def of(cls, known: dict[int, ChainState]) -> "History":
        history = cls(known[0])
        history._pinned = dict(known)
        return history

    def pin(self, iteration: int, state: ChainState) -> None:
        self._pinned[iteration] = state

    def branch(self, iteration: int, state: ChainState) -> None:
        """Keep a state that running on from an earlier one would not give. Only the latest stay."""
        self._pinned[iteration] = state
        self._branches.append(iteration)
        if len(self._branches) > self._limit:
            oldest = self._branches.pop(0)
            del self._pinned[oldest]
            self._forgotten = range(self._forgotten.start or oldest, self._branches[0])

    def offer(self, iteration: int, state: ChainState) -> None:
        self._offered += 1
        if self._offered % self._stride == 0:
            self._spread[iteration] = state
        if len(self._spread) > self._limit:
            self._spread = dict(list(self._spread.items())[1::2])
            self._stride *= 2

    def state_after(self, iterations: int, job: Job, index: int) -> ChainState:
        """The state after that many iterations, by running on from the nearest one.

        A device that does not round alike each time, as a GPU may not, can give another state than
        the run had. Check it against the record.
        """
        if iterations in self._forgotten:
            raise ValueError(
                f"To save memory, this warmup's states before iteration {self._forgotten.stop} "
                "were not kept. Choose a later iteration."
            )
        known = self._latest | self.known
        done = max(i for i in known if i <= iterations)
        loop, data = job.loop_for(index, known[done]), job.data[index]
        state, buffers = loop.admit(known[done]), loop.take_buffers()
        while done < iterations:
            chunk = loop.advance(state, data, buffers, Plan(iterations - done))
            state, buffers, done = chunk.state, chunk.buffers, done + chunk.iterations
        loop.return_buffers(buffers)
        # The next call is often for an iteration a little further on.
        self._latest = {iterations: state}
        return state
