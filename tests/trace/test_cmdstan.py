"""CmdStan's files, as it wrote them and as they reach us after a copy, an edit or a crash."""

import gzip
import io
import lzma
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._record.attributes import read_timing
from leapwatch._trace.reader import read_groups
from tests.models.traces import kinds, text
from tests.stored.other_samplers import MEANS, unpack


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored")) / "cmdstan"


@pytest.fixture
def ridge(stored, tmp_path):
    return shutil.copytree(stored / "ridge", tmp_path / "Läufe [1]")


def same(one, other):
    return one.keys() == other.keys() and all(one[name].identical(other[name]) for name in one)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def first_rows(count, extra=0):
    """Cuts a file so many bytes after this many rows."""

    def cut(content):
        lines = content.splitlines(keepends=True)
        rows = [i for i, line in enumerate(lines) if not line.startswith((b"#", b"lp__"))]
        return b"".join(lines[: rows[count]]) + lines[rows[count]][:extra]

    return cut


def test_the_numbers_are_the_files_own(stored):
    groups = read_groups(stored / "funnel")
    table = pd.read_csv(stored / "funnel" / "output_2.csv", comment="#")
    second = {name: group.sel(chain=2) for name, group in groups.items()}
    np.testing.assert_allclose(second["posterior"]["theta"].sel(theta_dim_0=3), table["theta.3"])
    np.testing.assert_array_equal(second["sample_stats"]["n_steps"], table["n_leapfrog__"])
    np.testing.assert_array_equal(second["sample_stats"]["diverging"], table["divergent__"] == 1)
    log_tau = second["unconstrained_posterior"]["tau"]
    np.testing.assert_allclose(np.exp(log_tau), table["tau"], rtol=1e-4)


def test_gradients_and_masses_belong_to_the_right_elements_of_matrices_and_arrays(stored):
    groups = read_groups(stored / "shapes")
    draws, x, g = (groups[k] for k in ("posterior", "unconstrained_posterior", "gradients"))
    np.testing.assert_allclose(x["grid"], draws["grid"])
    np.testing.assert_allclose(-np.exp(x["rows_of"]), draws["rows_of"], rtol=1e-4)
    for site in ("grid", "rows_of"):
        np.testing.assert_allclose(g[site], (MEANS - x[site]) / (MEANS / 10) ** 2, atol=1e-2)
        ratios = groups["inverse_mass_matrix"][site][0] / (MEANS / 10) ** 2
        assert ((ratios > 0.3) & (ratios < 3)).all()
    spreads = x["shares"].std(("chain", "draw")).values
    assert spreads[0].min() > 3 * spreads[1].max()
    assert (draws["shares"].shape, x["shares"].shape) == ((1, 30, 2, 3), (1, 30, 2, 2))
    assert {"pair:1", "pair:2", "z.imag", "draw_"} <= set(draws)


def test_saved_warmup_is_kept_apart_and_thinning_is_known(stored):
    groups = read_groups(stored / "shapes" / "output_3.csv")
    assert groups["warmup_gradients"].sizes["draw"] == 50
    assert groups["posterior"]["chain"].values.tolist() == [3]
    timing = read_timing(groups["sample_stats"].attrs)[0]
    assert timing.sampling.gradient.count == 3 * groups["sample_stats"]["n_steps"].sum()
    assert timing.warmup.gradient.count == 3 * groups["warmup_sample_stats"]["n_steps"].sum()


def test_the_time_is_that_in_the_comments(ridge):
    for chain, seconds in ((1, b"1.5"), (2, b"2.5")):
        ending = b"#  Elapsed Time: 7 seconds (Warm-up)\n#  %b seconds (Sampling)\n" % seconds
        edit(ridge / f"output_{chain}.csv", lambda s, e=ending: s.partition(b"#  Elapsed")[0] + e)
    stats = read_groups(ridge)["sample_stats"]
    whole, chains = read_timing(stats.attrs)
    assert (whole.warmup_seconds, [chain.sampling_seconds for chain in chains]) == (14, [1.5, 2.5])
    assert stats.attrs["seconds_per_gradient"] == pytest.approx(4 / stats["n_steps"].sum())
    assert "18 s in all: warmup 14 s, sampling 4.0 s, summed over chains" in text(
        lw.diagnose(ridge)
    )


def test_a_time_under_the_clocks_tick_is_a_bound(ridge):
    ending = b"#  Elapsed Time: 0 seconds (Warm-up)\n#  0 seconds (Sampling)\n"
    edit(ridge / "output_1.csv", lambda s: s.partition(b"#  Elapsed")[0] + ending)
    attrs = read_groups(ridge / "output_1.csv")["posterior"].attrs
    assert read_timing(attrs)[0].gradient.is_upper_bound
    assert "seconds_per_gradient" not in attrs


def test_every_way_of_naming_the_files_gives_the_same_run(ridge):
    expected, files = read_groups(ridge), sorted(ridge.glob("*.csv"))
    fit = SimpleNamespace(csv_files=files[2:], diagnostic_files=files[:2])
    older = SimpleNamespace(runset=SimpleNamespace(csv_files=files[2:], diagnostic_files=["", ""]))
    outputs = tuple(map(str, files[2:]))
    for source in (str(ridge), [ridge], files[::-1], outputs, files * 2, fit, older):
        assert same(read_groups(source), expected)
    random.Random(0).shuffle(files)
    renamed = [file.rename(ridge / f"{i}.txt") for i, file in enumerate(files)]
    assert same(read_groups(renamed), expected)


def test_chains_of_one_process_find_their_diagnostic_files(stored):
    outputs = sorted((stored / "one_process").glob("output*"))
    assert read_groups(outputs)["gradients"].sizes == {"chain": 2, "draw": 20}


def test_a_diagnostic_file_left_by_another_run_is_not_used(ridge, stored):
    shutil.copy(stored / "dense" / "latent_1.csv", ridge)
    assert "gradients" not in read_groups(ridge / "output_1.csv")


def test_the_trace_can_be_saved_and_read_again(stored, tmp_path):
    lw.to_arviz(stored / "dense").to_netcdf(str(tmp_path / "trace.nc"))
    assert text(lw.diagnose(tmp_path / "trace.nc")) == text(lw.diagnose(stored / "dense"))


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.replace(b"\n", b"\r\n"),
        lambda s: b"\xef\xbb\xbf" + s,
        lambda s: s.replace(b"\n", b"\n\n"),
        lambda s: s.replace(b",", b", "),
        lambda s: s.rstrip(),
        lambda s: s.replace(b"\n", b",\n,,,\n"),
        lambda s: b'"' + s.replace(b",", b'","').replace(b"\n", b'"\n"'),
        lambda s: s.replace(b"data.json", "größe.json".encode("cp1252")),
    ],
)
def test_a_file_that_was_saved_again_reads_the_same(ridge, change):
    expected = read_groups(ridge)
    for file in ridge.glob("*.csv"):
        edit(file, change)
    assert same(read_groups(ridge), expected)


def test_without_its_comments_a_file_lacks_only_what_they_held(ridge):
    for file in ridge.glob("*.csv"):
        edit(file, lambda s: b"".join(x for x in s.splitlines(True) if not x.startswith(b"#")))
    report = lw.diagnose(ridge)
    assert kinds(report) == ["correlation"]
    for lacking in ("time", "the mass matrix", "the limit on tree depth"):
        assert f"{lacking} (not recorded)" in text(report)


def test_files_that_are_being_written_give_the_draws_that_all_have(ridge):
    whole = read_groups(ridge)
    for name, rows in (("output_1", 300), ("latent_1", 299), ("output_2", 120), ("latent_2", 119)):
        edit(ridge / f"{name}.csv", first_rows(rows, extra=30))
    groups = read_groups(ridge)
    assert groups["gradients"].equals(whole["gradients"].isel(draw=slice(119)))
    assert groups["posterior"].attrs["iterations_left"] == 100 + 280
    assert "2 chains of 119 draws (stopped early: not finished)" in text(lw.diagnose(ridge))


def test_a_chain_still_in_warmup_is_left_out_and_counted(ridge):
    edit(ridge / "output_2.csv", lambda s: s.partition(b"# Adaptation")[0])
    edit(ridge / "latent_2.csv", first_rows(0))
    assert "1 chain of 400 draws (stopped early: not finished, 1 more in warmup)" in text(
        lw.diagnose(ridge)
    )
    assert lw.diagnose(ridge / "output_2.csv").trustworthy is None


def test_saved_warmup_gives_provisional_findings_before_any_draw(ridge):
    def as_warmup(content):
        rows = first_rows(300)(content).replace(b"# Adaptation terminated\n", b"")
        return rows.replace(b"save_warmup = false", b"save_warmup = true")

    for file in ridge.glob("*.csv"):
        edit(file, as_warmup)
    report = lw.diagnose(ridge)
    assert (kinds(report), report.trustworthy) == (["correlation"], None)
    assert report.findings[0].message.startswith("Likely cause, from 300 warmup iterations")
    assert report.findings[0].fix == {"metric": "dense_e"}


@settings(max_examples=40)
@given(st.floats(0, 1))
def test_a_file_cut_anywhere_gives_a_prefix_of_its_draws_or_one_line(stored, share):
    content = (stored / "shapes" / "output_3.csv").read_bytes()
    (stored / "cut.csv").write_bytes(content[: int(share * len(content))])
    if share * len(content) < content.index(b"\n", content.index(b"lp__")) + 1:
        with pytest.raises(ValueError, match=r"^[^\n]*cut.csv is not a chain[^\n]*$"):
            read_groups(stored / "cut.csv")
        return
    draws = read_groups(stored / "cut.csv")["posterior"]
    whole = read_groups(stored / "shapes")["posterior"]
    assert draws.equals(whole.isel(draw=slice(draws.sizes["draw"])))


def without_a_row(content):
    lines = content.splitlines(True)
    return b"".join(lines[:100] + lines[101:])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("output_1", lambda s: b"", "output_1.csv is not a chain as CmdStan writes it"),
        ("output_1", lambda s: s.replace(b",", b";"), "not a chain as CmdStan writes it"),
        ("output_1", lambda s: s.replace(b",0,", b",", 1), r"line \d+ has 9 values, not 10"),
        ("output_1", lambda s: s.replace(b",0,", b",no,", 1), r"damaged at line \d+.*'no'"),
        ("output_1", without_a_row, "it has 399 draws, and its comments say 400"),
        ("output_1", lambda s: s.replace(b"slope", b"rise"), "different runs.*columns"),
        ("output_1", lambda s: s.replace(b"data.json", b"b.json"), "different runs.*data file"),
        ("output_1", lambda s: b"a,b\n1,2\n", "output_1.csv is not a chain"),
        ("latent_1", first_rows(10), "latent_1.csv is cut short"),
        ("output_1", lambda s: s.replace(b",0,", b",1,", 1), "differ from those in output_1.csv"),
        ("output_1", None, "latent_1.csv is a diagnostic_file, and its chain"),
        ("latent_1", None, "output_1.csv has no diagnostic_file, though other"),
    ],
)
def test_damage_is_named_in_one_line(ridge, name, change, message):
    if change:
        edit(ridge / f"{name}.csv", change)
    else:
        (ridge / f"{name}.csv").unlink()
    with pytest.raises(ValueError, match=message) as caught:
        read_groups(ridge)
    assert "\n" not in str(caught.value)


def test_what_is_no_run_is_named_in_one_line(ridge, stored, tmp_path):
    shutil.copy(ridge / "output_1.csv", tmp_path / "copy.csv")
    trace = (stored.parent / "nutpie" / "ridge.nc").read_bytes()
    (tmp_path / "half.nc").write_bytes(trace[: len(trace) // 2])
    (tmp_path / "root.nc").write_bytes(trace[:100] + b"x" * 50 + trace[150:])
    (tmp_path / "notes.txt").write_text("Nothing here.")
    for source, message in [
        ([ridge / "output_1.csv", tmp_path / "copy.csv"], "hold the same chain"),
        (ridge / "latent_1.csv", "is a diagnostic_file"),
        (stored / "optimum", "method 'optimize'"),
        ([ridge, tmp_path / "half.nc"], "half.nc is not CmdStan's output"),
        (tmp_path / "half.nc", "half.nc is damaged"),
        (tmp_path / "root.nc", "root.nc is damaged"),
        (tmp_path / "notes.txt", "is not a netCDF or zarr trace"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            read_groups(source)
        assert "\n" not in str(caught.value)
    with pytest.raises(TypeError, match="not a list of int"):
        read_groups([1])


def test_draws_rounded_to_a_few_values_ask_for_more_figures(ridge):
    for file in ridge.glob("*.csv"):
        table = pd.read_csv(file, comment="#")
        table["intercept"] += 1e6
        table.to_csv(file, index=False, float_format="%.6g")
    report = lw.diagnose(ridge)
    assert (kinds(report)[0], report.bottleneck) == ("precision", None)
    assert "sig_figs=18" in report.findings[0].message


def test_the_files_of_other_methods_beside_the_chains_are_skipped_and_named(stored, ridge):
    before = lw.diagnose(ridge)
    shutil.copy(next((stored / "optimum").glob("*.csv")), ridge / "optimum.csv")
    report = lw.diagnose(ridge)
    assert (report.trustworthy, kinds(report)) == (before.trustworthy, kinds(before))
    assert "optimum.csv (from another method" in text(report)


def with_index(content):
    return pd.read_csv(io.BytesIO(content), comment="#").to_csv().encode()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("again.csv", with_index),
        ("again.txt", with_index),
        ("again.csv", lambda s: s.decode().encode("utf-16")),
        ("again.csv", lambda s: b"The second chain\n\n" + s),
        ("again.tsv", lambda s: s.replace(b",", b"\t")),
        ("again.csv.gz", lambda s: gzip.compress(s)[:2000]),
        ("output_2.xlsx", lambda s: b"PK\x03\x04"),
        ("output_2.csv.xz", lzma.compress),
    ],
)
def test_a_chain_that_cannot_be_read_is_named_and_gives_no_verdict(ridge, name, change):
    (ridge / name).write_bytes(change((ridge / "output_2.csv").read_bytes()))
    for file in ("output_2.csv", "latent_1.csv", "latent_2.csv"):
        (ridge / file).unlink()
    with pytest.raises(ValueError, match=rf"{name} is (not a chain|damaged)"):
        read_groups(ridge)


def test_a_broken_link_to_a_chain_is_named(ridge):
    (ridge / "output_3.csv").symlink_to("elsewhere.csv")
    with pytest.raises(FileNotFoundError, match=r"output_3\.csv"):
        read_groups(ridge)


def test_other_tables_in_the_folder_are_named_and_logs_and_scripts_are_not(ridge):
    expected = read_groups(ridge)["posterior"]
    (ridge / "data.csv").write_text("year,height\n60,18\n")
    (ridge / "summary.csv").write_text('name,Mean\n"lp__",-7.2\n"accept_stat__",0.9\n')
    (ridge / "fit.R").write_text('# Runs Stan.\nskip <- c("lp__", "accept_stat__")\n')
    (ridge / "output_1-stdout.txt").write_text("method = sample (Default)\n")
    (ridge / "._output_1.csv").write_bytes(b"\0\5\x16\7")
    (ridge / "more").mkdir()
    shutil.copy(ridge / "output_1.csv", ridge / "more")
    assert read_groups(ridge)["posterior"].equals(expected)
    assert "; data.csv, more and summary.csv (in the folder, but" in text(lw.diagnose(ridge))


@pytest.mark.parametrize("packed", ["*.csv", "output_2.csv"])
def test_files_that_gzip_has_packed_read_the_same(ridge, packed):
    expected = read_groups(ridge)
    for file in list(ridge.glob(packed)):
        file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert same(read_groups(ridge), expected)
    assert same(read_groups(sorted(ridge.glob("output*"))), expected)
