"""The page itself: its sections, with every style and picture inside it."""

import base64
import html
import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from leapwatch._diagnose.table import gradient_table
from leapwatch._geometry.columns import latest_run, run_of
from leapwatch._geometry.run import Run
from leapwatch._page.pictures import picture
from leapwatch._plots.phases import stretches
from leapwatch._plots.timing import draw_timing
from leapwatch._record.record import Record
from leapwatch._report.report import Report, line_html
from leapwatch._report.tables import Rows, element, sections_as_html
from leapwatch._report.text import printable
from leapwatch._timing.timing import time_spent
from leapwatch._trace.export import groups_from_record
from leapwatch._types import Options

_MOST_ROWS = 30
_VERDICTS = {True: "trusted", False: "untrusted", None: "unknown"}
_LIBRARIES = ("leapwatch", "numpyro", "jax", "arviz", "numpy", "matplotlib")
# The browser's own fonts draw the text, so names in any script show.
_SVG: Options = {"svg.fonttype": "none", "svg.hashsalt": "leapwatch", "savefig.dpi": 150}
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>leapwatch report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 56rem; margin: 0 auto; padding: 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; margin: .5rem 0 }
h2 { font-size: 1.2rem; margin-top: 2rem; border-bottom: 1px solid #ddd }
h3 { font-size: 1rem; margin-bottom: 0 }
p, .line { margin: .4rem 0 }
.verdict { font-weight: 600; padding: .6rem .9rem; border-left: .35rem solid }
.trusted { border-color: #009e73; background: #e6f5f0 }
.untrusted { border-color: #d7191c; background: #fcebeb }
.unknown { border-color: #e69f00; background: #fdf4e1 }
figure { margin: .8rem 0; break-inside: avoid }
img { max-width: 100%; height: auto }
figcaption, .note { color: #555; font-size: .9rem }
pre { background: #f4f4f4; padding: .6rem }
pre, .table { overflow-x: auto }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .45rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
</style>
</head>
<body>
<h1>leapwatch report</h1>"""


def document(record: Record, report: Report) -> str:
    run = run_of(record)
    verdict, *rest = report.summary
    parts = [_HEAD, f'<p class="verdict {_VERDICTS[report.trustworthy]}">{line_html(verdict)}</p>']
    parts += map(_paragraph, rest)
    with plt.style.context(["default", _SVG]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        parts += [*_findings(record, run, report), *_time(record, run)]
    return "\n".join([*parts, *_gradients(record), *_versions(run), "</body>\n</html>\n"])


def _findings(record: Record, run: Run, report: Report) -> Iterator[str]:
    yield element("h2", "Findings")
    if not report.findings:
        yield _paragraph("No findings.")
    note = ""
    if run.is_young and (recent := latest_run(record)):
        # Divergences in warmup are how the step size is found, so they are not marked.
        stats = {name: x for name, x in recent[0].stats.items() if "diverg" not in name}
        run = replace(recent[0], stats=stats)
        note = " These are the latest iterations of an unfinished run."
    for number, finding in enumerate(report.findings, 1):
        yield element("h3", f"{number}. {finding.kind}")
        yield _paragraph(finding.message)
        if drawn := picture(run, finding):
            yield _figure(drawn[0], drawn[1] + note)


def _time(record: Record, run: Run) -> Iterator[str]:
    yield element("h2", "Where the time went")
    stats = replace(
        record, arrays={"stats": record.arrays.get("stats", {})}, masses={}, recent=None
    )
    phases = stretches(groups_from_record(stats), None)
    if not run.timing.iteration:
        yield _paragraph("This run's time was not recorded.")
    elif phases and (run.words.is_foreign or "perf_counter_diff" in phases[-1].stats):
        figure = draw_timing(run.timing, phases, run.words)
        yield _figure(figure, "The time of each stage, and how the work went through the run.")
    else:
        yield _paragraph(f"{time_spent(run.timing)}.")


def _gradients(record: Record) -> Iterator[str]:
    yield element("h2", "Gradients")
    try:
        table = gradient_table(record, None)
    except ValueError as lack:
        yield _paragraph(str(lack))
        return
    note = (
        "In unconstrained space. For an independent normal, sd_product is 1; a ridge or a funnel "
        "raises it. For sound draws grad_mean is 0 and cov is −1, and z counts the standard errors "
        "from those."
    )
    if len(table) > _MOST_ROWS:
        note += f" These are the {_MOST_ROWS} of {len(table):,} with the largest sd_product."
        table = table.sort_values("sd_product", ascending=False, na_position="first")[:_MOST_ROWS]
    rows = [
        (str(name), *(f"{value:.3g}".replace("nan", "?") for value in values))
        for name, *values in table.itertuples()
    ]
    yield f'<p class="note">{note}</p>'
    yield _table([("", *table.columns), *rows])


def _versions(run: Run) -> Iterator[str]:
    yield element("h2", "Versions")
    ours = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    stored = run.settings
    library = [stored.get("inference_library"), stored.get("inference_library_version")]
    made_by = [" ".join(map(str, filter(None, library)))]
    made_by += [f"leapwatch {stored['leapwatch_version']}"] if "leapwatch_version" in stored else []
    if any(made_by):
        yield _paragraph(f"The trace was made by {' and '.join(filter(None, made_by))}.")
    yield _paragraph(f"This report was made with {ours}.")


def _paragraph(line: str) -> str:
    # A line may end in a block of code, which cannot stand inside a <p>.
    return f'<div class="line">{line_html(line)}</div>'


def _table(rows: Rows) -> str:
    return f'<div class="table">{sections_as_html([[rows]])}</div>'


def _figure(figure: Figure, caption: str) -> str:
    """As an image, an SVG can neither run a script nor restyle the page."""
    svg = io.BytesIO()
    try:
        figure.savefig(svg, format="svg", metadata={"Date": None})
    finally:
        plt.close(figure)
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    image = f'<img alt="{html.escape(printable(caption))}" src="{source}">'
    return f"<figure>{image}{element('figcaption', caption)}</figure>"
