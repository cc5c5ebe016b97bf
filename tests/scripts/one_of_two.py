"""One of two processes that each hold half the data. Only process 1 asks to stop."""

import json
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro.infer import HMC

import leapwatch as lw

address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
sharding = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))
half = np.linspace(-1, 3, 16, dtype=np.float32).reshape(2, 8)[rank]
y = jax.make_array_from_process_local_data(sharding, half)
chunks, stops = [], [lw.StopSampling("enough")] if rank == 1 else []


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("loc", dist.Normal(0, 3))), obs=y)


def watch(progress):
    chunks.append(progress.iteration)
    if stops and progress.phase == "sampling":
        raise stops.pop()


kernel = HMC(model, num_steps=3, trajectory_length=None)
sizes = {"num_warmup": 40, "num_samples": 60, "progress_rate": 25}
mcmc = lw.MCMC(kernel, callbacks=watch, checkpoint=folder, **sizes)
runs = []
for _ in range(2):
    mcmc.run(jax.random.key(0), y)
    runs.append({"reason": mcmc.stop_reason, "loc": mcmc.get_samples()["loc"].tolist()})
print(json.dumps({"chunks": chunks, "runs": runs}))
