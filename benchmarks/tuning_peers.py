"""What NumPyro and nutpie spend on a model, in gradients, for `benchmarks.tuning`.

Chains run one after another. Once ``most`` gradients are spent no other chain is begun, and the
cost of four is scaled up from those that ran.
"""

import arviz as az
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS
from numpyro.infer.util import initialize_model

CHAINS, WARMUP, DRAWS, ESS = 4, 1000, 500, 400
_STRETCH, _HOPELESS = 500, 400_000


def flat(position):
    return ravel_pytree(position)[0]


def figures(draws, warmup, sampling, divergences):
    """``draws`` are unconstrained, by chain, draw and column. The rest are totals."""
    draws = np.asarray(draws)
    ess = float(az.ess(az.convert_to_dataset({"x": draws}))["x"].min())
    return {
        "needed": warmup * CHAINS / len(draws) + sampling * ESS / ess,
        "warmup": int(warmup),
        "sampling": int(sampling),
        "ess": ess,
        "chains": len(draws),
        "divergences": int(divergences),
    }


def numpyro_runs(model, args, seeds, most):
    """NUTS with its defaults, and 1000 iterations of warmup."""
    kernel = NUTS(model)

    def step(state, _):
        state = kernel.sample(state, args, {})
        return state, (flat(state.z), state.num_steps, state.diverging)

    advance = jax.jit(lambda state: jax.lax.scan(step, state, length=_STRETCH))
    start = jax.jit(lambda key: kernel.init(key, WARMUP, None, args, {}))
    for seed in seeds:
        chains = []
        for key in jax.random.split(jax.random.key(seed), CHAINS):
            state, parts = start(key), []
            for _ in range((WARMUP + DRAWS) // _STRETCH):
                state, part = advance(state)
                parts.append(part)
            chains.append([np.concatenate(column) for column in zip(*parts, strict=True)])
            if sum(chain[1].sum() for chain in chains) > most:
                break
        x, steps, diverged = map(np.stack, zip(*chains, strict=True))
        warmup, sampling = steps[:, :WARMUP].sum(), steps[:, WARMUP:].sum()
        yield figures(x[:, WARMUP:], warmup, sampling, diverged[:, WARMUP:].sum())


def for_nutpie(model, args, on_gradient=lambda: None):
    """NumPyro's density, compiled."""
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(jax.random.key(0), model, model_args=args)
    start, unravel = ravel_pytree(info.param_info.z)
    both = jax.jit(jax.value_and_grad(lambda x: -info.potential_fn(unravel(x))))
    both = both.lower(start).compile()

    def density(x):
        on_gradient()
        value, gradient = both(x)
        return float(value), np.array(gradient)

    expand = [np.dtype(float)], [start.shape], ["x"]
    return from_pyfunc(
        len(start), lambda: density, lambda *_: lambda x: {"x": np.array(x)}, *expand
    )


def nutpie_runs(model, args, seeds, most):
    """The better of nutpie's two adaptations, each with its own warmup."""
    import nutpie

    spent = 0

    def count():
        nonlocal spent
        spent += 1

    compiled = for_nutpie(model, args, count)

    def run(seed, adaptation, hopeless):
        """A first chain that takes more than ``hopeless`` gradients gives a lower bound."""
        nonlocal spent
        spent, chains = 0, []
        options = {"chains": 1, "draws": DRAWS, "adaptation": adaptation, "progress_bar": False}
        while len(chains) < CHAINS and spent <= most:
            own = CHAINS * seed + len(chains)
            sampler = nutpie.sample(compiled, seed=own, blocking=False, **options)
            while CHAINS * seed + len(chains) == own:
                try:
                    chains.append(sampler.wait(timeout=0.2))
                except TimeoutError:
                    if spent > hopeless and not chains:
                        sampler.cancel()
                        return {"needed": spent, "is_bound": True}
        sampling, diverged = (
            sum(int(trace.sample_stats[name].sum()) for trace in chains)
            for name in ("n_steps", "diverging")
        )
        draws = [trace.posterior["x"].values[0] for trace in chains]
        return figures(draws, spent - sampling, sampling, diverged)

    for seed in seeds:
        low_rank = run(seed, "low_rank", _HOPELESS)
        diagonal = run(seed, "diag", min(low_rank["needed"], _HOPELESS))
        yield min(low_rank, diagonal, key=lambda found: found["needed"])
