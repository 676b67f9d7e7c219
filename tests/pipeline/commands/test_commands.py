import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.storage import RowStore
from support.data import same_bits, write_shards
from support.jobs import command, mixed_table, pack


@pytest.fixture
def store(tmp_path):
    return pack(tmp_path, mixed_table()[0], [200, 400], id="id", label="label", bits=4, raw="a", num_shards=2)


def test_the_installed_command_shows_progress_and_a_summary_and_no_noise(tmp_path):
    table = mixed_table()[0].append_column("[red]note[/red]", pa.array(["a long remark"] * 600))
    words = ["run", "--input", write_shards(tmp_path / "in", table, [300, 300]), "--output", "out", "--id", "id"]
    program = Path(sys.executable).with_name("featpack")
    done = subprocess.run(
        [program, *words, "--num-shards=2", "--runner=DirectRunner"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {line.split(":")[0] for line in done.stderr.splitlines()} == {"Pass 1", "Pass 2"}
    for text in (
        "600 rows × 7 features",
        "16.8 kB as float32 -> 4.8 kB",
        "worst features",
        "[red]note[/red]",
        "outweigh",
    ):
        assert text in done.stdout


def test_inspect(capsys, tmp_path, store):
    found, (_, x) = command(capsys, "inspect", tmp_path / "out", "--json").json, mixed_table()
    assert (found["format_version"], found["rows"], found["bytes_per_row"]) == (1, 600, 3 + 4 + 1)
    assert (found["fit_id"], found["feature_names"]) == (store.fit.fit_id, ["a", "b", *(f"emb[{j}]" for j in range(5))])
    assert found["class_means"]["class1"] == pytest.approx(np.nanmean(x[1::3].astype(np.float64), axis=0))
    assert "emb[4]" in command(capsys, "inspect", tmp_path / "out", "--all").out


def test_fit_then_run(capsys, tmp_path, store):
    words = ["--input", tmp_path / "in", "--json", "--output"]
    fitted = command(capsys, "fit", "--bits", "4", "--raw", "a", *words, tmp_path / "fit").json
    assert (fitted["packed"], fitted["rows"], fitted["fit_id"]) == (False, 600, store.fit.fit_id)
    packed = command(capsys, "run", "--fit", tmp_path / "fit", *words, tmp_path / "again").json
    assert packed["nmse"] == pytest.approx(fitted["nmse"], rel=0.01)
    assert "holds a fit and no rows" in command(capsys, "verify", tmp_path / "fit", "--source").err
    assert "holds a fit and no rows" in command(capsys, "decode", tmp_path / "fit", "--output", tmp_path / "x.npy").err


def test_empty_rows_beyond_the_sample_are_counted_or_kept(capsys, tmp_path):
    rows = "0.5,1.5\n2.5,3.5\n" * 10_000
    (source := tmp_path / "a.csv").write_text(f"a,b\n{rows},\n{rows},\n{rows}")
    words = ["--input", source, "--sample-rows", 1, "--num-shards", 3, "--workers", 1, "--json", "--output"]
    for name in ("fit", "run"):
        outcome = command(capsys, name, *words, tmp_path / name)
        assert (outcome.json["rows"], f"Empty rows were skipped: 2 in {source}." in outcome.out) == (60_000, True)
    kept = command(capsys, "run", "--keep-empty-rows", *words, tmp_path / "kept")
    assert (kept.json["rows"], "Empty rows" in kept.out) == (60_002, False)
    assert np.isnan(RowStore(tmp_path / "kept").decode([20_000, 40_001])).all()
    for name in ("run", "kept"):
        assert command(capsys, "verify", tmp_path / name, "--source").status == 0


def test_decode(capsys, tmp_path, store):
    for name in ("x.npy", "x.parquet"):
        assert command(capsys, "decode", tmp_path / "out", "--output", tmp_path / name).status == 0
    x, table = store.decode(slice(None)), pq.read_table(tmp_path / "x.parquet")
    assert same_bits(np.load(tmp_path / "x.npy"), x)
    assert same_bits(np.column_stack([table["a"], table["b"], np.stack(table["emb"].to_numpy())]), x)
    assert table.select(["id", "label"]).equals(mixed_table()[0].select(["id", "label"]))
    assert command(capsys, "decode", tmp_path / "out", "--output", tmp_path / "x.csv").status == 2


@pytest.mark.parametrize("source", [[], ["--source"], ["--source", "in"]])
def test_verify_accepts_an_intact_output(capsys, tmp_path, monkeypatch, store, source):
    monkeypatch.chdir(tmp_path)
    outcome = command(capsys, "verify", "out", *source)
    assert (outcome.status, "600 rows" in outcome.out) == (0, True)


@pytest.mark.parametrize("which", ["shard", "fit", "statistics"])
def test_verify_finds_one_flipped_bit(capsys, tmp_path, store, which):
    entry = store.table.entry
    path = (
        tmp_path / "out" / {"shard": entry.shards[1].path, "fit": entry.fit, "statistics": entry.statistics_pb}[which]
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    outcome = command(capsys, "verify", tmp_path / "out")
    assert (outcome.status, f"{path} fails its checksum" in outcome.err) == (3, True)


def test_verify_finds_duplicate_ids(capsys, tmp_path):
    pack(tmp_path, {"id": ["a", "b", None, None, "b"], "v": np.arange(5.0)}, [2, 3], id="id", num_shards=2)
    outcome = command(capsys, "verify", tmp_path / "out")
    assert (outcome.status, "'b' is a duplicate, in rows 1 and 4" in outcome.err) == (3, True)
    assert command(capsys, "verify", tmp_path / "out", "--allow-duplicates").status == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda t: t.set_column(3, "b", pa.array([*t["b"].to_pylist()[:-1], 50.0], pa.float32())),
            "row 599 (counting from 0), column 'b'",
        ),
        (
            lambda t: t.set_column(0, "id", pa.array([-1, *t["id"].to_pylist()[1:]])),
            "row 0 (counting from 0), column 'id'",
        ),
        (lambda t: t.slice(0, 599), "has 599 rows"),
        (lambda t: pa.concat_tables([t, t]), "more rows"),
    ],
)
def test_verify_compares_with_the_source(capsys, tmp_path, store, change, expected):
    other = write_shards(tmp_path / "other", change(mixed_table()[0]))
    outcome = command(capsys, "verify", tmp_path / "out", "--source", other)
    assert (outcome.status, expected in outcome.err) == (3, True), outcome.err


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["inspct", "x"], 2, "Did you mean 'inspect'?"),
        (["inspect", "x", "--jsn"], 2, "Did you mean '--json'?"),
        (["inspect", "nowhere"], 3, "has no manifest.json"),
        (["run", "--output", "x"], 2, "--input is required"),
        ([], 2, "COMMAND"),
    ],
)
def test_usage_errors(capsys, words, status, expected):
    outcome = command(capsys, *words)
    assert (outcome.status, expected in outcome.err) == (status, True)


def test_the_demo_reads_back_through_torch(capsys):
    outcome = command(capsys, "demo")
    assert "FeatureStore" in outcome.out
    rows = [line.split() for line in outcome.out.splitlines()[-4:]]
    assert [(row[0], row[1]) for row in rows] == [("8", "67"), ("4", "34"), ("2", "18"), ("1", "10")]
    errors = [float(row[-1]) for row in rows]
    assert errors == sorted(errors)
    assert errors[0] < 1e-3
