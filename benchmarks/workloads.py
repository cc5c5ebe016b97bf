"""Models of known cost, and the bare compiled loop that is the truth for every timing."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.harness import seconds

KEY = jax.random.key(0)
SCHOOLS = (
    np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
    np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
)


def logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=jnp.dot(x, beta)), obs=y)


def logistic_data(rows, columns=25):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    chance = 1 / (1 + np.exp(-x @ rng.normal(size=columns) / np.sqrt(columns)))
    return jnp.asarray(x), jnp.asarray(rng.random(rows) < chance, jnp.float32)


def recursion(y):
    """Exponential smoothing. Its gradient is a scan, which keeps to one core at any length."""
    rate = numpyro.sample("rate", dist.Beta(2, 2))
    scale = numpyro.sample("scale", dist.HalfNormal())

    def step(level, observed):
        return level + rate * jnp.tanh(observed - level), level

    numpyro.sample("y", dist.Normal(jax.lax.scan(step, 0.0, y)[1], scale), obs=y)


def recursion_data(length):
    rng = np.random.default_rng(0)
    return (jnp.asarray(0.2 * rng.normal(size=length).cumsum() + rng.normal(size=length)),)


def wide(dimensions):
    numpyro.sample("x", dist.Normal().expand([dimensions]))


class BareLoop:
    """The kernel's iterations in one compiled call that keeps nothing but a count of gradients.

    ``spare`` more counters add next to no work, but give XLA a slightly different program.
    """

    def __init__(self, kernel, args, spare=0):
        def run(state, iterations):
            def step(_, carry):
                state = kernel.sample(carry[0], args, {})
                return state, [n + state.num_steps * (i + 1) for i, n in enumerate(carry[1])]

            return jax.lax.fori_loop(0, iterations, step, (state, [0] * (1 + spare)))

        self._run = jax.jit(run)

    def __call__(self, state, iterations):
        """The seconds and the gradients that these iterations take. Call it once to compile."""
        start = time.perf_counter()
        _, (gradients, *_) = jax.block_until_ready(self._run(state, iterations))
        return time.perf_counter() - start, int(gradients)

    def iterations_for(self, state, duration):
        self(state, 1)
        count = 4
        while (taken := self(state, count)[0]) < duration / 10:
            count *= 4
        return int(count * duration / taken) + 1


def seconds_without_compiling(work):
    """The wall time of work, less what JAX reports as tracing, lowering and compiling."""
    spans = []

    def listen(event, duration_secs, **_):
        if event.startswith("/jax/core/compile/"):
            now = time.perf_counter()
            spans.append((now - duration_secs, now))

    jax.monitoring.register_event_duration_secs_listener(listen)
    taken, reached = seconds(work), 0.0
    jax.monitoring.unregister_event_duration_listener(listen)
    # Tracing nests, so only what reaches past the spans before it is taken off.
    for start, end in sorted(spans):
        taken -= max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return taken
