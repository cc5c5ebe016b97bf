import numpy as np


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)
