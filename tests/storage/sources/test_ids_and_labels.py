"""Ids and labels keep their type, in the input and in files of their own."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

from support.inputs import put, read, refusal, tfrecord


def column(tmp_path, cells, suffix="csv", **given):
    lines = (f"{cell},0.5\n" if suffix == "csv" else f'{{"k": {cell}, "s": 0.5}}\n' for cell in cells)
    return read(put(tmp_path / f"a.{suffix}", "k,s\n" * (suffix == "csv") + "".join(lines)), **given)


@pytest.mark.parametrize("role", [{"id": "k"}, {"label": "k"}, {"exact": ("k",), "endpoints": ("k",)}])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_whole_numbers_written_as_floats_are_integers(tmp_path, suffix, role):
    got = column(tmp_path, ["100.0", "-7.00", "3", "1e+05", "1.230000000000000000e+02", "null"] * 4, suffix, **role)
    assert (got.table["k"].type, got.problems, got.notes) == (pa.int64(), [], [])
    assert got.columns["k"] == [100, -7, 3, 100_000, 123, None] * 4


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_other_columns_of_whole_floats_stay_floats(tmp_path, suffix):
    assert column(tmp_path, ["1.0", "2.0"], suffix).table["k"].type == pa.float64()
    assert column(tmp_path, ["1.0", "2.0"], suffix, exact=("k",)).table["k"].type == pa.float64()
    assert column(tmp_path, ["1.0", "2.0", "2.5"], suffix, label="k").columns["k"] == [1, 2, 2.5]


def test_a_large_integer_beside_whole_floats_stays_exact(tmp_path):
    for suffix in ("csv", "jsonl"):
        assert column(tmp_path, ["1.0", 2**53 + 1], suffix, id="k").columns["k"] == [1, 2**53 + 1]


@pytest.mark.parametrize("cell", ["1.23457E+11", "9007199254740993.0", "1.5"])
def test_an_id_that_is_no_exact_integer_makes_text_with_a_warning(tmp_path, cell):
    got = column(tmp_path, [1, 2, cell], id="k")
    assert got.columns["k"] == ["1", "2", cell] and "--text-columns" in got.notes[0]


@pytest.mark.parametrize("role", ["id", "label"])
def test_a_row_of_totals_is_a_bad_row(tmp_path, role):
    got = column(tmp_path, [1, 2, 3, "Total"], **{role: "k"})
    (problem,) = got.problems
    assert got.columns["k"] == [1, 2, 3, None] and "line 5" in problem and "k: 'Total' is a word" in problem
    assert column(tmp_path, [1, 2, 3, "Total"], text_columns="k", **{role: "k"}).columns["k"][2:] == ["3", "Total"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_many_words_among_ids_make_text_with_a_warning(tmp_path, suffix):
    got = column(tmp_path, [1, 2, '"3X"'] * 3, suffix, id="k")
    assert got.columns["k"] == ["1", "2", "3X"] * 3 and "--text-columns" in got.notes[0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(("kind", "values"), [(pa.string(), ["1.0", "2.0"]), (pa.float64(), [1, 2])])
def test_an_append_keeps_the_type_that_the_output_has(tmp_path, suffix, kind, values):
    got = column(tmp_path, ["1.0", "2.0"], suffix, label="k", stored=pa.schema({"k": kind}))
    assert (got.table["k"].type, got.columns["k"]) == (kind, values)


def write_rows(path, rows):
    frame = pd.DataFrame({"s": rows + 0.5})
    if path.suffix == ".tfrecord":
        put(path, tfrecord(frame.to_dict("records")))
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(frame, path, chunksize=7)
    else:
        frame.to_csv(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "arrow", "tfrecord"])
def test_id_and_label_files_go_with_every_format(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("featpack.storage.sources.source._PIECE_BYTES", 100)
    (tmp_path / "in").mkdir()
    for index, rows in enumerate(np.split(np.arange(90), [60])):
        write_rows(tmp_path / "in" / f"{index}.{suffix}", rows)
    np.save(tmp_path / "ids", np.arange(90))
    labels = put(tmp_path / "y.jsonl", "".join(json.dumps({"class": -row}) + "\n" for row in range(90)))
    got = read(tmp_path / "in", parts=3, batch_rows=8, id_file=str(tmp_path / "ids.npy"), label_file=str(labels))
    assert got.columns == {"s": [i + 0.5 for i in range(90)], "id": [*range(90)], "label": [*range(0, -90, -1)]}


def test_features_and_labels_without_headers(tmp_path):
    features = put(tmp_path / "node-feat.csv.gz", gzip.compress(b"0.5,1.5\noops,2.5\n3.5,4.5\n"))
    labels = str(put(tmp_path / "node-label.csv.gz", gzip.compress(b"4.0\n0.0\n7.0\n")))
    got = read(features, no_header=True, label_file=labels)
    assert got.columns == {"f0": [0.5, None, 3.5], "f1": [1.5, 2.5, 4.5], "label": [4, 0, 7]}
    assert got.table["label"].type == pa.int64()


@pytest.mark.parametrize("lines", [["4", "0", "7"], ["0", "1", "1"], ["cat", "dog", "cat"]])
def test_a_label_file_never_loses_its_first_row(tmp_path, lines):
    np.save(tmp_path / "x", np.ones((3, 2)))
    labels = str(put(tmp_path / "y.csv", "\n".join(lines)))
    assert "--no-header" in refusal(tmp_path / "x.npy", label_file=labels)
    assert [*map(str, read(tmp_path / "x.npy", label_file=labels, no_header=True).columns["label"])] == lines


def test_a_list_of_ids_may_hold_punctuation(tmp_path):
    np.save(tmp_path / "x", np.ones((6, 2)))
    ids = [",", "a,b", '"', "the", "|", "of"]
    path = str(put(tmp_path / "ids.txt", "\n".join(ids)))
    assert "--quote none" in refusal(tmp_path / "x.npy", id_file=path)
    assert read(tmp_path / "x.npy", id_file=path, quote="none").columns["id"] == ids


def test_a_stray_word_in_an_id_file_is_named_with_its_line(tmp_path):
    np.save(tmp_path / "x", np.ones((4, 2)))
    path = str(put(tmp_path / "ids.txt", "1\n2\n3\nTotal\n"))
    assert "ids.txt, line 4" in (message := refusal(tmp_path / "x.npy", id_file=path)) and "--text-columns" in message
    assert read(tmp_path / "x.npy", id_file=path, text_columns="id").columns["id"] == ["1", "2", "3", "Total"]


@pytest.mark.parametrize(
    ("role", "cells"), [("id", ["1.23457E+17", "1.23458E+17"]), ("label", ["0.5", "1.5", "Total"])]
)
def test_fractions_never_become_text_in_silence(tmp_path, role, cells):
    got = column(tmp_path, cells, **{role: "k"})
    assert got.columns["k"] == cells and "--text-columns" in got.notes[0]
