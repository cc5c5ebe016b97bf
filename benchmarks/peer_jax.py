"""The JAX samplers in the peer benchmark. ``gradients=None`` leaves each at its default."""

import os
import sys

import jax
import numpy as np
import numpyro
from numpyro import infer

from benchmarks.harness import serve_peer
from benchmarks.posteriors import load
from benchmarks.workloads import seconds_without_compiling


def leapwatch(posterior, chains, warmup, draws, progress, gradients):
    import leapwatch as lw

    def note(progress):
        marks.append((progress.phase, progress.elapsed, progress.stats["n_steps"].sum()))

    marks, given = [], {} if gradients is None else {"gradients": gradients}
    kernel = infer.NUTS(posterior.model, **posterior.kernel_kwargs)
    sizes = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains}
    mcmc = lw.MCMC(kernel, progress_bar=progress, callbacks=note, **sizes, **given)

    def run():
        mcmc.run(jax.random.key(0), *posterior.args)
        # The truth is the wall time from the end of warmup, over the gradients since.
        began = max(elapsed for phase, elapsed, _ in marks if phase == "warmup")
        steps = sum(steps for phase, _, steps in marks if phase == "sampling")
        truth = (marks[-1][1] - began) / steps
        return {"figure": float(mcmc.timing.gradient.seconds / truth)}

    return run


def numpyro_mcmc(posterior, chains, warmup, draws, progress, gradients):
    kernel = infer.NUTS(posterior.model, **posterior.kernel_kwargs)
    sizes = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains}
    mcmc = infer.MCMC(kernel, progress_bar=progress, **sizes)

    def run():
        mcmc.run(jax.random.key(0), *posterior.args, extra_fields=["z_grad"] if gradients else [])
        jax.block_until_ready(mcmc.get_samples())

    return run


def blackjax_nuts(posterior, chains, warmup, draws, progress, gradients):
    import blackjax

    keys = jax.random.split(jax.random.key(0), (3, chains))
    model = infer.util.initialize_model(
        keys[0], posterior.model, model_args=posterior.args, **posterior.kernel_kwargs
    )

    def log_density(position):
        return -model.potential_fn(position)

    def keep(state, info):
        return model.postprocess_fn(state.position), state.logdensity_grad if gradients else None

    @jax.jit
    @jax.vmap
    def sample(position, warmup_key, key):
        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
        (state, parameters), _ = adaptation.run(warmup_key, position, warmup)
        kernel = blackjax.nuts(log_density, **parameters)
        return blackjax.util.run_inference_algorithm(key, kernel, draws, state, transform=keep)[1]

    def run():
        jax.tree.map(np.asarray, sample(model.param_info.z, keys[1], keys[2]))

    return run


if __name__ == "__main__":
    # NumPyro hides its bar when this is set.
    os.environ.pop("CI", None)
    if sys.argv[1] == "devices":
        numpyro.set_host_device_count(4)
    tools = {"leapwatch": leapwatch, "blackjax": blackjax_nuts}
    serve_peer(tools.get(sys.argv[1], numpyro_mcmc), load(sys.argv[2]), seconds_without_compiling)
