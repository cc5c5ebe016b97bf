"""A checkpointed run that gets SIGTERM before any save is due, as a batch job may."""

import os
import signal
import sys

import jax
import numpy as np
from numpyro.infer import HMC

import leapwatch as lw


def terminate(progress):
    if progress.iteration == 20:
        print(progress.iteration, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)


kernel = HMC(potential_fn=lambda x: x**2, num_steps=2, trajectory_length=None)
options = {"progress_rate": 1, "callbacks": terminate, "checkpoint": sys.argv[1]}
mcmc = lw.MCMC(kernel, num_warmup=0, num_samples=10**6, **options)
mcmc.run(jax.random.key(0), init_params=np.float32(1))
