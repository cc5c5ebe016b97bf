"""The command's arguments, subcommands and exit status. JAX is imported only when needed."""

import argparse
import dataclasses
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from leapwatch._cli.run import run_program
from leapwatch._pickles import import_private
from leapwatch._report.text import encodable, printable

_BY_TRUST = {True: 0, False: 1, None: 3}
_FAILED, _DISAGREE, _INTERRUPTED = 2, 4, 130
_STATUSES = """exit status:
  0  the draws can be trusted, however slowly they came
  1  they cannot be trusted
  2  no verdict: a file could not be read or written, or the arguments are wrong
  3  it could not be established whether they can, or whether the posteriors agree
  4  compare only: each run can be trusted, but their posteriors differ
"""
_SOURCES = "a netCDF file, a zarr trace, a checkpoint, or a CSV file of CmdStan's or their folder"


def main(arguments: Sequence[str] | None = None) -> Any:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if options.command == "run":
        return run_program(options)
    import_private("_report")
    with warnings.catch_warnings():
        # The libraries' notices to programmers mean nothing to someone at a shell.
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
        try:
            return options.run(options)
        except (OSError, ValueError, ImportError) as error:
            _complain(" ".join([str(error), *getattr(error, "__notes__", ())]))
        except KeyboardInterrupt:
            return _INTERRUPTED
        except Exception:
            # Python's own status for a crash is 1, which would read as a verdict.
            traceback.print_exc()
    return _FAILED


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "leapwatch",
        description="Is it my code or my posterior's geometry? Watch or examine MCMC runs.",
        epilog=_STATUSES,
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"leapwatch {version('leapwatch')}")
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, epilog=_STATUSES, formatter_class=layout
        )

    purpose = "run a Python program, and report on each fit in it; exits as the program does"
    run = commands.add_parser("run", help=purpose, description=purpose, allow_abbrev=False)
    run.add_argument("--save", metavar="DIR", help="write each run's trace there, as netCDF")
    run.add_argument(
        "--checkpoint", metavar="DIR", help="save the runs as they go, and resume them"
    )
    run.add_argument(
        "--html",
        metavar="FILE",
        help="write the last doubtful run's report, or else the last run's",
    )
    run.add_argument("--tune", action="store_true", help="tune in warmup, which changes the draws")
    run.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM ARGS", help="as for python"
    )
    one = command("diagnose", "say whether a run can be trusted, and what to change")
    one.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help=f"{_SOURCES}; one run's CSV files; or a folder of runs",
    )
    one.add_argument("--json", action="store_true", help="print the report as JSON")
    one.add_argument("--html", metavar="FILE", help="also write it, with plots, as one HTML file")
    one.set_defaults(run=_diagnose)
    many = command("compare", "say which run is quicker, and whether the posteriors agree")
    many.add_argument("first", metavar="PATH", help=f"the run to compare with: {_SOURCES}")
    many.add_argument("others", nargs="+", metavar="PATH", help="the other runs, one path each")
    many.set_defaults(run=_compare)
    return parser


def _diagnose(options: argparse.Namespace) -> int:
    from leapwatch._arguments import local_path
    from leapwatch._trace.folders import stored_runs

    runs = stored_runs(local_path(options.paths[0])) if len(options.paths) == 1 else []
    # JSON and a page hold one report, so for those the reader asks which run is meant.
    if len(runs) < 2 or options.json or options.html is not None:
        return _BY_TRUST[_diagnose_run(options.paths, options)]
    verdicts: list[bool | None] = []
    for run in runs:
        if verdicts:
            print()
        print(encodable(printable(f"{run}:"), sys.stdout))
        verdicts.append(_diagnose_run([str(run)], options))
    return _BY_TRUST[min(verdicts, key=[False, None, True].index)]


def _diagnose_run(paths: list[str], options: argparse.Namespace) -> bool | None:
    from leapwatch._arguments import local_path
    from leapwatch._cli.progress import progress_lines
    from leapwatch._diagnose.api import read_and_diagnose
    from leapwatch._page.api import page_path, write_page
    from leapwatch._report.report import report_text

    page = None if options.html is None else page_path(options.html)
    try:
        record, report = read_and_diagnose(paths, progress_bar=True)
    except ValueError as error:
        # What is wrong inside a trace is said without its path, which a loop over files needs.
        if len(paths) == 1 and local_path(paths[0]).name not in str(error):
            error.add_note(f"This is {paths[0]}.")
        raise
    progress = progress_lines(record.attrs)
    report = dataclasses.replace(report, summary=(*report.summary, *progress))
    print(report.to_json() if options.json else report_text(report))
    if page:
        write_page(page, record, report)
    return report.trustworthy


def _compare(options: argparse.Namespace) -> int:
    from leapwatch._compare.api import compare

    paths = [options.first, *options.others]
    if len(set(paths)) < len(paths):
        raise ValueError(f"{max(paths, key=paths.count)} is given twice. Give each run once.")
    table = compare({path: path for path in paths})
    print(table)
    trusted, agreed = table["trustworthy"].tolist(), table["agrees"].tolist()[1:]
    if False in trusted:
        return _BY_TRUST[False]
    if not all(each is True for each in trusted):
        return _BY_TRUST[None]
    if False in agreed:
        return _DISAGREE
    return _BY_TRUST[all(each is True for each in agreed) or None]


def _complain(message: str) -> None:
    line = printable(" ".join(message.split()))
    print(encodable(f"leapwatch: {line}", sys.stderr), file=sys.stderr)
