"""What `tune` returns, and how it prints."""

from dataclasses import dataclass

from numpyro.infer import HMC

from leapwatch._pickles import stored
from leapwatch._report.phrases import rounded
from leapwatch._report.report import Finding
from leapwatch._report.tables import Section, sections_as_html, sections_as_text
from leapwatch._report.text import duration, encodable, html_block


@stored
@dataclass(frozen=True)
class Tried:
    """One row of `Tuned.trials`: a window of warmup, or the draws after it.

    Attributes:
        ess: The least effective sample size of any parameter. For a window it is rough.
        gradients: Those spent on these draws.
        seconds: What these gradients take on one core, if that is known.
    """

    name: str
    draws: int
    ess: float | None
    gradients: int | None
    seconds: float | None
    divergences: int | None
    kept: bool


@stored
@dataclass(frozen=True, repr=False)
class Tuned:
    """The outcome of `tune`. It prints as a table, and renders in a notebook.

    Attributes:
        kernel: For `MCMC` or NumPyro's own. It is the very kernel given if that needs no change.
        changes: How it differs from the kernel given, in plain words.
        findings: Problems that tuning did not cure.
        trials: How each window of warmup did, in order, and then the draws after it.
        gradients: How many tuning spent in all.
        stop_reason: Why tuning was cut short, or ``None``. After Ctrl-C it is ``"interrupted"``.
        summary: The lines that open the table. Their wording may change.
    """

    kernel: HMC
    changes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    trials: tuple[Tried, ...] = ()
    gradients: int = 0
    stop_reason: str | None = None
    summary: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return encodable(sections_as_text(self._sections()))

    def _repr_html_(self) -> str:
        return html_block(sections_as_html(self._sections()))

    def _sections(self) -> list[Section]:
        head = ("Tried", "ESS", "Gradients/ESS", "Time/ESS", "Diverged", "")
        table = [[head, *map(_row, self.trials)]] if self.trials else []
        changes = [f"{i + 1}. {change}" for i, change in enumerate(self.changes)]
        findings = [f"Not cured: {finding}" for finding in self.findings]
        return [part for part in (self.summary, table, changes, findings) if part]


def _row(tried: Tried) -> tuple[str, ...]:
    if not (tried.ess and tried.gradients):
        return (tried.name, "", "", "", "", "abandoned")
    return (
        tried.name,
        f"{rounded(tried.ess)} of {tried.draws:,}",
        rounded(tried.gradients / tried.ess),
        duration(tried.seconds / tried.ess) if tried.seconds else "",
        f"{tried.divergences:,}",
        "kept" if tried.kept else "",
    )
