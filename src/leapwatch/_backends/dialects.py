"""Each library's words for a piece of advice."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """The names of a sampler's settings.

    Attributes:
        call: How a finding's ``fix`` is applied.
        has_blocks: Whether it can adapt a dense mass matrix for some sites by name.
    """

    library: str
    call: str
    max_depth: str
    acceptance: str
    start: str
    has_blocks: bool


NUMPYRO = Dialect(
    "NumPyro",
    "NUTS(model, **finding.fix)",
    "max_tree_depth",
    "target_accept_prob",
    "init_params",
    True,
)
BLACKJAX = Dialect(
    "BlackJAX",
    "run_blackjax(..., **finding.fix)",
    "max_num_doublings",
    "target_acceptance_rate",
    "position",
    False,
)


def dialect_of(sampler: str) -> Dialect:
    return BLACKJAX if sampler.startswith("blackjax") else NUMPYRO
