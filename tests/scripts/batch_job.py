"""A checkpointed run of four chains in turn, which waits for a line early in the second."""

import sys

import jax
import numpy as np
from numpyro.infer import HMC

import leapwatch as lw
from leapwatch._checkpoint import checkpoint

# Save after every chunk.
checkpoint._MIN_INTERVAL = checkpoint._MAX_INTERVAL = 0
waited = []


def wait(progress):
    if progress.chain == 1 and progress.iteration >= 150 and not waited:
        print(progress.iteration, flush=True)
        waited.append(sys.stdin.readline())


kernel = HMC(potential_fn=lambda x: (x**2).sum() / 2, num_steps=3, trajectory_length=None)
sizes = {"num_warmup": 400, "num_samples": 200, "num_chains": 4, "chain_method": "sequential"}
options = {"progress_bar": False, "progress_rate": 50, "callbacks": wait}
mcmc = lw.MCMC(kernel, checkpoint=sys.argv[1], **sizes, **options)
mcmc.run(jax.random.key(0), init_params=np.ones((4, 2)))
