"""What the table says of each detector."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from leapwatch._findings.evidence import Evidence, Need, Stage
from leapwatch._findings.outcome import Outcome
from leapwatch._report.report import Bottleneck


class Effect(Enum):
    """What a failure means for the verdict."""

    NONE = auto()
    # The draws may be right, but the model is probably not the one that was meant.
    NOT_AS_MEANT = auto()
    TOO_FEW_DRAWS = auto()
    BIASED = auto()


@dataclass(frozen=True, eq=False)
class Detector:
    """One row of the table: a detector, and how its failure relates to the others'.

    Attributes:
        needs: What the evidence must hold for it to run.
        stages: When it runs.
        reason: The clause that the report's first line gives for its ``effect``.
        is_tunable: Whether ``tune=True`` is worth trying for it.
        explains: The rows that are left out of a report when this one fails.
        explains_locally: The same, but only where this one names their first site.
        causes: The rows that stay in the report, and whose advice is then to cure this one first.
    """

    name: str
    detect: Callable[[Evidence], Outcome]
    needs: Need
    stages: Stage
    effect: Effect = Effect.NONE
    reason: str = ""
    bottleneck: Bottleneck = None
    is_tunable: bool = False
    explains: tuple[str, ...] = ()
    explains_locally: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()

    @property
    def decides(self) -> bool:
        """Whether a run must pass it to be trusted."""
        return self.effect in (Effect.TOO_FEW_DRAWS, Effect.BIASED)
