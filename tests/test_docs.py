"""Every example, and every code block of the README and the docs, runs."""

import re
import subprocess
import sys

import arviz as az
import pytest

import leapwatch as lw
from tests import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    found = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert {kind for kind, _ in found} <= {"python", "sh", "text"}
    return [code for kind, code in found if kind == language]


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    run(script, tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_an_example_runs_and_any_trace_that_it_saves_holds_gradients(example, tmp_path):
    run(example, tmp_path)
    saved = [az.from_netcdf(file) for file in tmp_path.glob("*.nc")]
    assert len(saved) == example.read_text(encoding="utf-8").count("to_netcdf")
    assert all(trace.gradients.data_vars for trace in saved)


def test_the_only_shell_commands_are_the_two_that_ci_runs():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    assert [line.partition("#")[0].strip() for line in lines] == [
        ".ci/with-venv python examples/eight_schools.py",
        ".ci/with-venv pytest",
    ]


def test_the_reference_lists_every_public_name_and_each_has_a_docstring():
    listed = re.findall(r"^::: leapwatch\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(lw.__all__)
    assert all(getattr(lw, name).__doc__ for name in lw.__all__)
