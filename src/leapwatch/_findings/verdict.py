"""Whether a run's draws can be used, which is a separate question from how slowly they came."""

from typing import NamedTuple

_MOST_REASONS = 4


class Verdict(NamedTuple):
    """The reasons, by what they mean. Any failure gives False, and else any unknown gives None.

    So a source or a sampler that we know nothing of starts at None, and has to earn True.
    """

    biased: tuple[str, ...] = ()
    too_few_draws: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()

    @property
    def trustworthy(self) -> bool | None:
        if self.biased or self.too_few_draws:
            return False
        return None if self.unknown else True

    def __str__(self) -> str:
        if self.biased:
            return f"Do not trust these draws: {_joined(self.biased)}."
        if self.too_few_draws:
            return f"More draws are needed: {_joined(self.too_few_draws)}."
        if self.unknown:
            return f"It is not known whether the draws can be trusted: {_joined(self.unknown)}."
        return "The draws can be trusted."


def _joined(reasons: tuple[str, ...]) -> str:
    return "; ".join(reasons[:_MOST_REASONS])
