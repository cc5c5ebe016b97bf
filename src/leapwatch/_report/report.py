"""What `check` and `diagnose` return, and how it prints."""

import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from leapwatch._pickles import stored
from leapwatch._report.phrases import split_code
from leapwatch._report.strict_json import strict_json
from leapwatch._report.tables import WIDTH
from leapwatch._report.text import encodable, html_block, html_text, printable
from leapwatch._types import Options

REPORT_FORMAT = 1
_MAX_LINES = 24

Bottleneck = Literal["code", "geometry", "compile"] | None


@stored
class Kind(StrEnum):
    """What a finding is about. Each member equals its string, such as ``"funnel"``."""

    NO_DATA = "no-data"
    BAD_DATA = "bad-data"
    BROADCAST = "broadcast"
    BAD_INIT = "bad-init"
    NONFINITE_VALUE = "nonfinite-value"
    NONFINITE_GRADIENT = "nonfinite-gradient"
    WRONG_GRADIENT = "wrong-gradient"
    IMPROPER = "improper"
    SATURATED = "saturated"
    NO_GRADIENT = "no-gradient"
    PRECISION = "precision"
    PRIOR_CONFLICT = "prior-conflict"
    COMPILE = "compile"
    SLOW_BACKWARD = "slow-backward"
    SLOW_OPERATION = "slow-operation"
    UNIDENTIFIED = "unidentified"
    CIRCULAR = "circular"
    STUCK_CHAIN = "stuck-chain"
    CORRELATION = "correlation"
    FUNNEL = "funnel"
    SCALE = "scale"
    DIVERGENCES = "divergences"
    LOW_ENERGY = "low-energy"
    MAX_DEPTH = "max-depth"
    POOR_MIXING = "poor-mixing"
    BIAS = "bias"
    LABEL_SWITCHING = "label-switching"
    LATENT_NORMAL = "latent-normal"
    REPEATED_ROWS = "repeated-rows"
    EXPLICIT_INVERSE = "explicit-inverse"
    DATA_WORK = "data-work"


@stored
@dataclass(frozen=True)
class Finding:
    """One fault or inefficiency, with its evidence and what to do about it.

    Attributes:
        kind: What it is about; a string enum.
        message: The evidence and the advice.
        sites: The sites involved, led by the one to change.
        index: The element of the first site, or ``None`` if no single element is at fault.
        chains: The chains affected; empty where that does not apply.
        fix: Kernel arguments that cure it, as in ``NUTS(model, **finding.fix)``; empty if the
            model or the data must change. For a BlackJAX run they are `run_blackjax`'s.
        reparam: A change of variables that cures it and keeps the posterior, as in
            ``numpyro.handlers.reparam(model, finding.reparam)``; empty if there is none.
    """

    kind: Kind
    message: str
    sites: tuple[str, ...] = ()
    index: tuple[int, ...] | None = None
    chains: tuple[int, ...] = ()
    fix: Mapping[str, Any] = field(default_factory=dict)
    reparam: Mapping[str, Any] = field(default_factory=dict)

    def __setstate__(self, state: Options) -> None:
        vars(self).update({"reparam": {}, **state})

    def __str__(self) -> str:
        return encodable(f"[{self.kind}] {printable(self.message)}")


@stored
@dataclass(frozen=True, repr=False)
class Report:
    """Findings about a model or a run. It prints in under 25 lines and renders in a notebook.

    Attributes:
        findings: Worst first; empty for a healthy model.
        bottleneck: ``"code"``, ``"geometry"``, ``"compile"`` or ``None``.
        summary: The lines that open the report. Their wording may change.
        trustworthy: Whether a run's draws can be used, however slowly they came; ``None`` if there
            is too little to judge by, or no run.
    """

    findings: tuple[Finding, ...] = ()
    bottleneck: Bottleneck = None
    summary: tuple[str, ...] = ()
    trustworthy: bool | None = None

    def to_json(self) -> str:
        """The report as strict JSON, with a ``format_version``. Later releases only add fields."""
        findings = [
            vars(f) | {"reparam": {site: type(how).__name__ for site, how in f.reparam.items()}}
            for f in self.findings
        ]
        return strict_json(
            {
                "format_version": REPORT_FORMAT,
                "trustworthy": self.trustworthy,
                "bottleneck": self.bottleneck,
                "summary": self.summary,
                "findings": findings,
            }
        )

    def __repr__(self) -> str:
        return report_text(self, _MAX_LINES)

    def _repr_html_(self) -> str:
        summary = "".join(f"<div>{line_html(line)}</div>" for line in self.summary)
        items = "".join(f"<li><b>{f.kind}</b>: {line_html(f.message)}</li>" for f in self.findings)
        body = f"<ol>{items}</ol>" if items else "<div>No findings.</div>"
        return html_block(summary + body)


def report_text(report: Report, most_lines: int = sys.maxsize) -> str:
    lines = [part for line in report.summary for part in _wrap(encodable(printable(line)))]
    for shown, finding in enumerate(report.findings):
        block = _wrap(f"{shown + 1}. {finding}")
        room = most_lines - 1 - len(lines)
        if shown and len(block) > room:
            lines.append(f"... and {len(report.findings) - shown} more in report.findings.")
            break
        lines += block if len(block) <= room else [*block[: room - 1], "   ..."]
    return "\n".join(lines if report.findings else [*lines, "No findings."])


def _wrap(line: str) -> list[str]:
    """Code at the end of a line gets lines of its own, unbroken, so that it can be pasted."""
    prose, code = split_code(line)
    return [*textwrap.wrap(prose, WIDTH, subsequent_indent="   ", break_on_hyphens=False), *code]


def line_html(line: str) -> str:
    prose, code = split_code(line)
    if not code:
        return html_text(prose)
    return f"{html_text(prose)}<pre>{'<br>'.join(map(html_text, code))}</pre>"
