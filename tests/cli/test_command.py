"""The command, on files as users have them."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import leapwatch as lw
from leapwatch._cli import main as command
from leapwatch._compat.arviz import groups_of
from leapwatch._diagnose import api
from leapwatch._trace.reader import read_record
from tests import ROOT, STORED
from tests.models import traces
from tests.models.pairs import chains, run
from tests.stored import other_samplers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    runs = {
        "sound": run(chains(0)),
        "slow é": run(chains(1), steps=255),
        "shifted": run(chains(2) + 1),
        "diverged": run(chains(3), diverging=np.arange(500) % 10 == 0),
        "short": run(chains(4, draws=20)),
        "ridge": traces.trace(*traces.normal(traces.ridge(), names="αβγ"), stats=traces.CALM),
    }
    for name, trace in runs.items():
        trace.to_netcdf(folder / f"{name}.nc")
    tree = xr.DataTree.from_dict(groups_of(runs["sound"]))
    tree.to_zarr(folder / "sound.zarr", consolidated=False)
    return other_samplers.unpack(folder)


@pytest.fixture
def leapwatch(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("leapwatch._diagnose.api._QUIET_SECONDS", 600)
    return lambda *words: (command.main(list(map(str, words))), *capsys.readouterr())


@pytest.mark.parametrize(
    ("path", "status"),
    [("sound.nc", 0), ("sound.zarr", 0), ("ridge.nc", 0), ("diverged.nc", 1), ("short.nc", 3)],
)
def test_the_report_is_diagnoses_and_the_status_is_its_trust(leapwatch, path, status):
    report = lw.diagnose(path)
    assert leapwatch("diagnose", path) == (status, f"{report}\n", "")
    assert leapwatch("diagnose", path, "--json") == (status, f"{report.to_json()}\n", "")


@pytest.mark.parametrize(
    ("other", "status"), [("slow é.nc", 0), ("diverged.nc", 1), ("short.nc", 3), ("shifted.nc", 4)]
)
def test_compare_names_runs_by_path_and_exits_with_the_worst(leapwatch, other, status):
    table = lw.compare({"sound.nc": "sound.nc", other: other})
    assert leapwatch("compare", "sound.nc", other) == (status, f"{table}\n", "")


@pytest.mark.parametrize(("model", "kind"), [("funnel", "funnel"), ("ridge", "correlation")])
def test_other_samplers_files_get_their_finding_and_its_plot(leapwatch, folder, model, kind):
    files = sorted((folder / "cmdstan" / model).glob("output*.csv"))
    for paths in ([f"cmdstan/{model}"], files, [f"nutpie/{model}.nc"]):
        _, out, err = leapwatch("diagnose", *paths, "--json", "--html", "other.html")
        assert (json.loads(out)["findings"][0]["kind"], err) == (kind, "")
        assert "<img" in (folder / "other.html").read_text(encoding="utf-8").split("<h3>")[1]


def test_one_posterior_from_three_samplers_agrees(leapwatch):
    status, out, _ = leapwatch("compare", "cmdstan/healthy", "nutpie/healthy.nc", "pymc/healthy.nc")
    assert status == 0
    assert " ".join(out.split()).count("agree within Monte Carlo error") == 2


def test_cmdstans_unfinished_files_show_how_far_each_chain_is(leapwatch, folder, tmp_path):
    for chain, draws in [(1, 70), (2, 60)]:
        lines = (folder / f"cmdstan/healthy/output_{chain}.csv").read_text().splitlines(True)
        rows = [i for i, line in enumerate(lines) if not line.startswith("#")]
        (tmp_path / f"{chain}.csv").write_text("".join(lines[: rows[draws] + 1]))
    assert "files show 1,070; 1,060 of 1,400 iterations." in leapwatch("diagnose", tmp_path)[1]


def test_no_finding_is_cut_off_as_it_is_in_python(leapwatch, monkeypatch):
    report = lw.Report((lw.Finding("funnel", "word " * 100),) * 9)
    record = read_record(run(chains(0)))
    monkeypatch.setattr(api, "read_and_diagnose", lambda *_, **__: (record, report))
    assert "9. [funnel]" in leapwatch("diagnose", "sound.nc")[1]


def wrong_files(folder, tmp_path):
    whole = (folder / "sound.nc").read_bytes()
    contents = {
        "empty.nc": b"",
        "cut.nc": whole[: len(whole) // 2],
        "notes.txt": b"hello",
        "table.csv": b"a,b\n1,2\n",
        "picture.png": (ROOT / "docs/images/bar.png").read_bytes(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "weather.nc")
    (tmp_path / "nothing").mkdir()
    (tmp_path / "tables").mkdir()
    shutil.copy(tmp_path / "table.csv", tmp_path / "tables")
    shutil.copytree(folder / "sound.zarr", tmp_path / "torn.zarr")
    (tmp_path / "torn.zarr/posterior/x/zarr.json").write_text("{")
    return [*tmp_path.iterdir(), tmp_path / "missing.nc"]


def test_a_wrong_or_damaged_file_gets_one_line_that_names_it(leapwatch, folder, tmp_path):
    for path in wrong_files(folder, tmp_path):
        for words in (["diagnose", "--json"], ["compare", "sound.nc"]):
            status, out, err = leapwatch(*words, path)
            assert (status, out) == (2, ""), path
            assert re.fullmatch(f"leapwatch: .*{re.escape(path.name)}.*\n", err)


def test_a_folder_of_runs_gets_a_report_on_each_and_the_worst_status(leapwatch, folder, tmp_path):
    shutil.copy(folder / "sound.nc", tmp_path / "run_0001.nc")
    assert leapwatch("diagnose", tmp_path) == leapwatch("diagnose", "sound.nc")
    shutil.unpack_archive(STORED / "checkpoint_format_2.zip", tmp_path / "fit_0001.zarr")
    assert (
        leapwatch("diagnose", tmp_path)[0] == leapwatch("diagnose", tmp_path / "fit_0001.zarr")[0]
    )
    shutil.copy(folder / "diverged.nc", tmp_path / "run_0002.nc")
    status, out, _ = leapwatch("diagnose", tmp_path)
    assert status == 1
    assert re.findall(r"(\w+\.\w+):\n", out) == ["fit_0001.zarr", "run_0001.nc", "run_0002.nc"]
    status, out, err = leapwatch("diagnose", tmp_path, "--json")
    assert (status, out) == (2, "")
    assert "holds 3 runs: fit_0001.zarr, run_0001.nc and run_0002.nc. Pass one" in err


def test_a_crash_is_not_taken_for_a_verdict(leapwatch, monkeypatch):
    monkeypatch.setattr(api, "read_and_diagnose", lambda *_, **__: 1 / 0)
    status, _, err = leapwatch("diagnose", "sound.nc")
    assert status == 2
    assert "ZeroDivisionError" in err


def test_a_run_is_not_compared_with_itself(leapwatch):
    status, _, err = leapwatch("compare", "sound.nc", "sound.nc")
    assert (status, err) == (2, "leapwatch: sound.nc is given twice. Give each run once.\n")


def test_html_is_written_beside_clean_json(leapwatch, tmp_path):
    status, out, err = leapwatch("diagnose", "ridge.nc", "--json", "--html", tmp_path / "é.html")
    assert (status, err) == (0, "")
    assert json.loads(out)["findings"][0]["kind"] == "correlation"
    assert "1. correlation" in (tmp_path / "é.html").read_text(encoding="utf-8")


def test_html_without_a_name_does_not_overwrite_a_run(leapwatch, folder):
    before = (folder / "short.nc").read_bytes()
    status, _, err = leapwatch("diagnose", "--html", "short.nc", "sound.nc")
    assert (status, (folder / "short.nc").read_bytes()) == (2, before)
    assert "must end in .html" in err


def test_a_finished_checkpoint_shows_no_progress(leapwatch, tmp_path):
    shutil.unpack_archive(STORED / "checkpoint_format_1.zip", tmp_path)
    path = next(tmp_path.rglob("run_0")).parent
    assert leapwatch("diagnose", path)[1].startswith(str(lw.diagnose(path)).splitlines()[0])


def test_a_checkpoint_that_is_being_written_shows_how_far_each_chain_is(leapwatch, tmp_path):
    path, script = tmp_path / "live.zarr", [sys.executable, "-m", "tests.scripts.batch_job"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([*script, path], **pipes) as job:
        reached = int(job.stdout.readline())
        status, out, err = leapwatch("diagnose", path, "--json")
        job.communicate("\n")
    assert (job.returncode, err) == (0, "")
    age, *lines = json.loads(out)["summary"][-4:]
    saved = int(re.fullmatch(r"Chain 1: (\d+) of 600 iterations, in warmup\.", lines[1])[1])
    assert 0 < saved <= reached
    assert lines[0] == "Chain 0: 600 of 600 iterations, finished."
    assert lines[2] == "Chains 2 to 3: 0 of 600 iterations, none saved yet."
    assert age.startswith("The checkpoint was last written")
    assert status in (0, 1)
    assert "Chain 0" not in leapwatch("diagnose", path)[1]


def test_python_dash_m_works_in_a_terminal_without_unicode(folder, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    words = [sys.executable, "-m", "leapwatch", "compare", "slow é.nc", "diverged.nc"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert r'than "slow \xe9.nc", but its draws cannot be trusted' in " ".join(done.stdout.split())
