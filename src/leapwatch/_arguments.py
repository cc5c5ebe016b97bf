"""Checks of the arguments that several public functions share."""

import os
import re
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path

from numpyro.util import is_prng_key


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not (isinstance(count, Integral) and int(count) >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")


def require_key(rng_key: object) -> None:
    if not (hasattr(rng_key, "dtype") and is_prng_key(rng_key)):
        raise TypeError(f"rng_key must be one PRNG key, like jax.random.key(0), not {rng_key!r}.")


def require_model(model: object, model_args: object = ()) -> None:
    if not callable(model):
        raise TypeError(
            f"The model must be a function, not {type(model).__name__}. "
            "Pass the model itself, without calling it or wrapping it in a kernel."
        )
    if not isinstance(model_args, tuple | list):
        is_named = isinstance(model_args, Mapping)
        by_name = " For arguments by name, use model_kwargs." if is_named else ""
        raise TypeError(
            f"model_args must be a tuple, not {type(model_args).__name__}. "
            f"For a single argument, write model_args=(x,).{by_name}"
        )


def local_path(path: str | os.PathLike[str]) -> Path:
    # Path has already made "s3://" into "s3:/". A drive's name is one letter.
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and leapwatch reads and writes only local files. Give a path on a "
            "local or mounted disk, and copy it to or from there yourself."
        )
    return Path(path).expanduser()
