"""`--lean`: what it keeps, what it never keeps, and what still works."""

import gzip
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.pipeline import Config, run
from featpack.quantization.statistics import sample
from featpack.storage import Output, RowStore
from featpack.storage.tools.describe import describe
from featpack.storage.tools.verify import verify
from support.data import ROOT, normal, vectors, write_shards
from support.disk import folder_bytes
from support.jobs import command
from support.operations import assert_holds, day, featpack, pack, save

POOLED = ["count", "missing", "zeros", "clipped", "mean", "deviation", "mse", "nmse", "scaled_nmse", "clipped_share"]
POOLED += ["missing_share", "lost_share", "held_out_nmse"]


def contents(folder):
    """Every file but the shards, uncompressed."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("part-"))
    return b"".join(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths)


def values_in(folder, values):
    """Those of the float32 values that the folder holds exactly, in binary or as text."""
    held = contents(folder)
    spellings = {value: (value.tobytes(), np.float64(value).tobytes(), repr(float(value)).encode()) for value in values}
    return [value for value, spelt in spellings.items() if any(each in held for each in spelt)]


def test_no_input_value_is_kept_from_an_outlier_a_bad_row_a_class_of_one_or_a_run_of_one(tmp_path):
    x = normal(301, 6)
    x[0] = 1e4 * (2 + np.abs(x[0]))
    rows = x.tolist()
    rows[1] = rows[1][:2]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.float32())), "label": [9, 0, 8, *[1] * 298]})
    sources = write_shards(tmp_path / "many", table[:300]), write_shards(tmp_path / "one", table[300:])
    for name, flags in (("lean", ["--lean"]), ("full", [])):
        common = ["--output", tmp_path / name, "--append", "--workers", 1]
        options = ["--label", "label", "--on-bad-row", "skip", "--scheme", "pca", "--bits", 2, *flags]
        first = featpack("run", "--input", sources[0], *common, *options)
        featpack("run", "--input", sources[1], *common)
        assert first["rejected"] == 1 and any("keeps no copy" in text for text in first["warnings"]) == bool(flags)
    secrets = [*x[0], *x[1, :2], *x[2], *x[300]]
    assert len(values_in(tmp_path / "full", secrets)) == len(secrets)
    assert values_in(tmp_path / "lean", secrets) == []
    assert verify(Output(tmp_path / "lean"), source=[]) == []


@pytest.mark.parametrize("layout", ["scalars", "vector"])
def test_each_run_keeps_under_a_kilobyte_a_feature(tmp_path, layout):
    output, width = tmp_path / "out", 100
    for number in (1, 2, 3):
        x = normal(50, width, seed=number)
        columns = {f"feature_{j}": x[:, j] for j in range(width)} if layout == "scalars" else {"x": vectors(x)}
        source = write_shards(tmp_path / str(number), pa.table(columns))
        found = featpack("run", "--input", source, "--output", output, "--append", "--workers", 1, "--lean")
        assert folder_bytes(output) - found["stored_bytes"] - found["codec_bytes"] < 1000 * width * number


def varied_day(number, **changes):
    random = np.random.default_rng(number)
    skewed = np.where(random.random(400) < 0.1, np.nan, random.lognormal(size=400) * (random.random(400) < 0.8))
    words = pa.array(
        [[(row % 7, value)] for row, value in enumerate(random.random(400))], pa.map_(pa.int32(), pa.float32())
    )
    return day(number, skewed=skewed, words=words, v=vectors(normal(400, 3, seed=number + 9)), **changes)


def test_appends_and_a_backfill_give_the_figures_that_full_statistics_do(tmp_path):
    steps = [("a", varied_day(1)), ("b", varied_day(2, a=normal(400, 1)[:, 0] + 3)), ("c", varied_day(3))]
    steps.append(("b", varied_day(4)))
    for index, (name, table) in enumerate(steps):
        source, flags = save(tmp_path / str(index), table), ["--append", "--run-name", name]
        flags += [] if index else ["--bits", 4, "--log-scale", "skewed", "--sparse", "words"]
        lean_run = pack(source, tmp_path / "lean", *flags, *["--lean"] * (not index))
        full_run = pack(source, tmp_path / "full", *flags)
        assert lean_run["drifted"] == full_run["drifted"] == ["a"] * (index == 1)
        lean, full = (describe(Output(tmp_path / folder)) for folder in ("lean", "full"))
        assert (lean["lean"], full["lean"], lean["sampled_rows"], lean["class_means"]) == (True, False, 0, {})
        assert lean["drifted"] == ["a"] * (index in (1, 2))
        for key in ("rows", "nmse", "scaled_nmse", "held_out_nmse", "cosine_error"):
            assert lean[key] == pytest.approx(full[key], rel=1e-6), key
        for found, expected in zip(lean["features"] + lean["sparse"], full["features"] + full["sparse"], strict=True):
            figures = (np.array([feature[key] for key in POOLED], float) for feature in (found, expected))
            np.testing.assert_allclose(*figures, rtol=1e-3, err_msg=found["name"])


def test_a_table_is_lean_while_any_of_its_runs_is(tmp_path):
    output = tmp_path / "out"

    def append(number, name, **options):
        source = save(tmp_path / str(number), day(number))
        config = Config(input=source, output=output, append=True, run_name=name, id="id", workers=1, **options)
        entry = run(config).tables["default"]
        assert Output(output).table().read_quality().rows == entry.rows
        return entry.lean, [each.lean for each in entry.runs]

    assert append(1, "a") == (False, [False])
    assert append(2, "b", lean=True) == (True, [False, True])
    assert append(3, "c", lean=False) == (True, [False, True, False])
    assert append(4, "b") == (False, [False] * 3)
    assert Output(output).table().statistics().rows == 1200
    assert_holds(output, day(1), day(4), day(3))


def test_a_lean_fit_serves_later_jobs_and_gates_and_what_needs_statistics_says_so(source, tmp_path, capsys):
    fit = tmp_path / "fit"
    fit_id = featpack("fit", "--input", source, "--output", fit, "--id", "id", "--lean", "--workers", 1)["fit_id"]
    shifted = save(tmp_path / "shifted", day(2, a=normal(400, 1)[:, 0] + 3))
    assert "gate" in pack(shifted, tmp_path / "x", "--fit", fit, "--lean", "--max-clipped", 0.1, status=4)["message"]
    found = pack(shifted, tmp_path / "out", "--fit", fit, "--lean", "--format", "tfrecord")
    assert (found["fit_id"], found["drifted"]) == (fit_id, ["a"])
    assert pack(source, fit, "--append")["lean"]
    for words, remedy in [
        (["report", fit], "inspect"),
        (["plan", fit], "--input"),
        (["fit", "--statistics", fit, "--output", tmp_path / "new"], "--input"),
        (["plan", "--input", source, "--output", tmp_path / "new", "--lean"], "Leave one out"),
    ]:
        outcome = command(capsys, *words)
        assert outcome.status == 2 and "--lean" in outcome.err and remedy in outcome.err
    planned = featpack("plan", "--input", source, "--lean", "--no-probe", "--workers", 1)
    assert planned["config"]["lean"] and not planned["tables"]["default"]["settings"][0]["statistics_bytes"]


def test_a_lean_run_can_join_a_table_of_the_first_release(tmp_path):
    fixture = ROOT / "tests/fixtures/format-1"
    folder = shutil.copytree(fixture / "output", tmp_path / "out")
    table = pq.read_table(fixture / "input.parquet")
    ids = pa.array([f"new{row}" for row in range(len(table))])
    more = write_shards(tmp_path / "more", table.set_column(table.schema.get_field_index("id"), "id", ids))
    run(Config(tables={"clip": {"input": more, "lean": True}}, output=folder, append=True, workers=1))
    before, after = (describe(Output(each))["tables"] for each in (fixture / "output", folder))
    assert [name for name, described in after.items() if described["lean"]] == ["clip"]
    assert after["clip"]["nmse"] == pytest.approx(before["clip"]["nmse"])
    assert verify(Output(folder)) == [] and len(RowStore(folder, "clip")) == 2 * len(table)


ROTATED = ("--scheme", "pca", "--bits", 2)


@pytest.mark.parametrize("replacing", ["an output", "a run", "a plan"])
def test_a_lean_job_removes_the_statistics_that_it_replaces(tmp_path, replacing):
    x, output = normal(300, 3), tmp_path / "out"
    x[0] = 1e4 * (2 + np.abs(x[0]))
    rows = x.tolist()
    rows[1] = rows[1][:2]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.float32())), "label": [9, *[1] * 299]})
    common = ["--input", write_shards(tmp_path / "in", table), "--output", output, "--workers", 1]
    common += ["--label", "label", "--on-bad-row", "skip"]
    if replacing == "a plan":
        featpack("plan", *common, "--no-probe")
    else:
        featpack("run", *common, *ROTATED, "--run-name", "a")
        earlier = RowStore(output)
    assert values_in(output, x[0])
    flags = ["--overwrite"] if replacing == "an output" else ["--append", "--run-name", "a"]
    found = featpack("run", *common, *flags, "--lean")
    assert (found["leftover_statistics_bytes"], found["sampled_rows"]) == (0, 0)
    assert not [*output.rglob("*summaries.npz"), *output.rglob("*rejects*"), *output.rglob("class_means.arrow")]
    assert verify(Output(output), source=[]) == []
    assert replacing == "a plan" or len(earlier.decode(slice(None))) == 299


def test_a_lean_output_warns_of_the_statistics_that_a_failed_job_left(source, tmp_path, capsys):
    output = tmp_path / "out"
    pack(source, output, *ROTATED, "--lean", "--max-error", 1e-9, status=4)
    assert pack(source, output, *ROTATED, "--lean")["leftover_statistics_bytes"]
    assert "may hold exact input rows" in command(capsys, "inspect", output).out
    featpack("clean", output, "--older-than", "0s")
    assert "input rows" not in command(capsys, "inspect", output).out


def test_the_row_samples_of_all_runs_are_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sample, "core_size", lambda width: 300)
    output = tmp_path / "out"
    for number, flags, held in [(1, ROTATED, 300), (2, [], 600), (3, ["--lean"], 600)]:
        found = pack(save(tmp_path / str(number), day(number)), output, "--append", *flags)
        assert found["sampled_rows"] == describe(Output(output))["sampled_rows"] == held
    printed = command(capsys, "inspect", output).out
    assert "statistics remain for 2 of the runs" in printed and "of records" not in printed
    (output / Output(output).table().entry.runs[0].summaries).write_bytes(b"damaged")
    assert describe(Output(output))["sampled_rows"] is None


def test_the_row_sample_of_the_first_release_is_counted():
    tables = describe(Output(ROOT / "tests/fixtures/format-1/output"))["tables"]
    assert (tables["trellis"]["sampled_rows"], tables["clip"]["sampled_rows"]) == (40, 0)


def test_a_lean_output_warns_of_the_class_means_that_an_append_left(tmp_path):
    output, first = tmp_path / "out", save(tmp_path / "1", day(1))
    pack(first, output, "--label", "label")
    pack(save(tmp_path / "2", day(2)), output, "--append")
    found = pack(first, output, "--label", "label", "--overwrite", "--lean")
    left = [*output.rglob("class_means.arrow"), *output.rglob("statistics.pb")]
    assert found["leftover_statistics_bytes"] == sum(path.stat().st_size for path in left) > 0
