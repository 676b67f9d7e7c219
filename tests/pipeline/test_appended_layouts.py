"""An append inherits the last run's input options, which may be untrue of the new files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from featpack.storage import RowStore
from support.data import normal
from support.inputs import put
from support.jobs import command

X = normal(12, 4).astype(np.float32)


@pytest.fixture
def append(tmp_path, capsys):
    def run(source, *flags, status=0):
        done = command(capsys, "run", "--input", source, "--output", tmp_path / "out", "--append", *flags)
        assert bool(done.status) == bool(status), done.err
        return " ".join(done.err.split()) if status else RowStore(tmp_path / "out")

    return run


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("suffix", "title", "text", "flags"),
    [
        ("vec", "6 4\n", lambda x: lines([["w", *row] for row in x], " "), ("--delimiter", " ", "--no-header")),
        ("csv", "Monday,,,\n", lines, ("--no-header",)),
        ("csv", "0,1,2,3\n", lines, ("--no-header",)),
        ("jsonl", '{"version": 1}\n', lambda x: "".join(json.dumps({"x": row}) + "\n" for row in x.tolist()), ()),
    ],
)
def test_no_row_is_skipped_as_a_title(tmp_path, append, suffix, title, text, flags):
    append(put(tmp_path / f"1.{suffix}", title + text(X[:6])), "--skip-rows", 1, *flags)
    assert len(append(put(tmp_path / f"2.{suffix}", title + text(X[6:])))) == 12
    bare = put(tmp_path / f"3.{suffix}", text(X[3:9]))
    assert "line 1 of this file reads as a row of data" in append(bare, status=1)
    assert len(append(bare, "--skip-rows", 0)) == 18


def test_no_header_is_packed_as_a_row(tmp_path, append):
    append(put(tmp_path / "1.csv", lines(X[:6])), "--no-header")
    assert len(append(put(tmp_path / "2.csv", lines(X[3:9])))) == 12
    pd.DataFrame(X[6:]).to_csv(tmp_path / "3.csv", index=False)
    assert "pass --skip-rows 1" in append(tmp_path / "3.csv", status=1)
    assert len(append(tmp_path / "3.csv", "--skip-rows", 1)) == 18


def test_one_header_option_replaces_the_other(tmp_path, append):
    append(put(tmp_path / "1.csv", "f0,f1,f2,f3\n" + lines(X[:6])), "--has-header")
    assert len(append(put(tmp_path / "2.csv", lines(X[6:])), "--no-header")) == 12


def test_a_file_with_a_header_is_not_headerless_binary(tmp_path, append):
    binary = ("--input-format", "binary", "--dtype", "float32", "--width", 4)
    append(put(tmp_path / "1.bin", X.tobytes()), *binary)
    np.save(tmp_path / "2.npy", X[:6])
    assert "starts with the header of npy" in append(tmp_path / "2.npy", *binary, status=1)
    assert len(append(tmp_path / "2.npy")) == 18
    vecs = b"".join(np.int32(4).tobytes() + row.tobytes() for row in X)
    assert "--input-format fvecs" in append(put(tmp_path / "3.dat", vecs), status=1)
    assert len(append(tmp_path / "3.dat", "--input-format", "fvecs")) == 30
    assert "its name says ivecs" in append(put(tmp_path / "4.ivecs", vecs[:100]), status=1)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_an_unnamed_index_of_another_type_is_null(tmp_path, append, capsys, suffix):
    for name, index in {"1": [7, 3, 4], "2": pd.date_range("2026-01-01", periods=3)}.items():
        path = tmp_path / f"{name}.{suffix}"
        getattr(pd.DataFrame({"s": X[:3, int(name)]}, index), f"to_{suffix}")(path)
        store = append(path)
    column = "column_0" if suffix == "csv" else "__index_level_0__"
    assert store.take([column])[column].to_pylist() == [7, 3, 4, None, None, None]
    assert command(capsys, "verify", tmp_path / "out", "--source").status == 0


def test_bytes_append_from_another_format(tmp_path, append):
    frame = pl.DataFrame({"s": X[:2, 0], "key": [b"a", b"b"]})
    frame.write_ipc(tmp_path / "1.arrow")
    frame.reverse().write_parquet(tmp_path / "2.parquet")
    append(tmp_path / "1.arrow")
    assert append(tmp_path / "2.parquet").take(["key"])["key"].to_pylist() == [b"a", b"b", b"b", b"a"]
