"""A layout that is not rows by features is never packed as one."""

import gzip
import json
import pickle
import struct

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from featpack.storage.base.columns import index_columns
from featpack.storage.sources import InputOptions, Roles, open_source
from featpack.storage.table.sparse import read_sparse
from support.data import normal
from support.inputs import advised, put, read, refusal

X = normal(64, 8).astype(np.float32)
SPARSE = np.where(np.abs(X) > 1.2, X, 0) * (np.arange(64) % 9 > 0)[:, None]


def vecs(matrix):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in matrix)


def fbin(matrix):
    return struct.pack("<II", *matrix.shape) + matrix.tobytes()


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [("fvecs", "f4"), ("ivecs", "i4"), ("bvecs", "u1"), ("fbin", "f4"), ("f16bin", "f2"), ("i8bin", "i1")],
)
def test_the_vector_files_of_benchmarks(tmp_path, suffix, dtype):
    matrix = (np.abs(X) * 20).astype(dtype)
    path = put(tmp_path / f"a.{suffix}", vecs(matrix) if suffix.endswith("vecs") else fbin(matrix))
    described = {"dtype": np.dtype(dtype).name, "width": 8}
    for given in ({}, described, described | {"input_format": "binary"}):
        assert np.array_equal(read(path, parts=3, **given).matrix(), matrix)
    assert "rows of 8" in refusal(path, dtype=dtype, width=9)
    assert "cut short" in refusal(put(path, path.read_bytes()[:-1]))


@pytest.mark.parametrize(("name", "write"), [("fvecs", vecs), ("fbin", fbin)])
def test_a_vector_file_under_another_name_is_not_headerless(tmp_path, name, write):
    path = put(tmp_path / "a.bin", write(X))
    for given in ({}, {"dtype": "float32", "width": 2}):
        assert f"--input-format {name} for float32" in refusal(path, **given)
    assert np.array_equal(read(path, input_format=name).matrix(), X)


def test_vectors_of_other_lengths_and_compressed_ones(tmp_path):
    assert "row 1 " in refusal(put(tmp_path / "a.fvecs", vecs([X[0, :4], X[1, :3], X[2, :5]])))
    assert "Unpack" in refusal(put(tmp_path / "a.fvecs.gz", gzip.compress(vecs(X))))
    assert "Unpack" in refusal(put(tmp_path / "a.bin.gz", gzip.compress(X.tobytes())), dtype="uint8", width=1)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (pickle.dumps(X), "pickle"),
        (pickle.dumps(X, 2), "pickle"),
        (b"\x89HDF\r\n\x1a\n" + bytes(56), "HDF5"),
        (b"64 8\nthe " + X.tobytes(), "word2vec"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named_and_never_read_as_headerless(tmp_path, content, name):
    path = put(tmp_path / "a.bin", content)
    assert name in refusal(path) and "--dtype" not in refusal(path)
    assert name in refusal(path, dtype="uint8", width=1)


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_matrix_from_scipy(tmp_path, kind, compressed):
    scipy.sparse.save_npz(tmp_path / "a.npz", getattr(scipy.sparse, kind)(SPARSE), compressed)
    for given in ({}, {"member": "data"}):
        got = read(tmp_path, parts=3, batch_rows=9, **given)
        assert np.array_equal(got.matrix(), SPARSE) and (got.problems, got.notes) == ([], [])
    kept, problems = read_sparse(read(tmp_path, sparse=("x",)).table.combine_chunks().to_batches()[0], "x")
    offsets, indices, values, size = kept.entries
    assert np.array_equal(scipy.sparse.csr_array((values, indices, offsets), (64, size)).toarray(), SPARSE)
    assert not problems and "no array 'indices'" in refusal(tmp_path, member="indices")


def test_sparse_entries_in_any_order_add_up(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(([1, 2, 4], ([1, 0, 1], [2, 1, 2])), (3, 3)))
    assert read(tmp_path).columns == {"x": [[0, 2, 0], [0, 0, 5], [0, 0, 0]]}


def test_sparse_matrices_beside_labels(tmp_path):
    matrices = {"attr": scipy.sparse.csr_array(SPARSE), "adj": scipy.sparse.eye_array(64, format="csr")}
    parts = ("data", "indices", "indptr", "shape")
    members = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
    np.savez(tmp_path / "a", labels=np.arange(64), **members)
    assert "attr, adj" in refusal(tmp_path, label="labels")
    got = read(tmp_path, member="attr", label="labels")
    assert np.array_equal(got.matrix(), SPARSE) and got.columns["labels"] == list(range(64))
    np.savez(tmp_path / "a", **members | {"attr_indices": members["attr_indices"] + 8})
    assert "do not agree" in refusal(tmp_path, member="attr")


@pytest.mark.parametrize("kind", ["dia_array", "bsr_array"])
def test_other_sparse_formats_are_refused(tmp_path, kind):
    scipy.sparse.save_npz(tmp_path / "a.npz", getattr(scipy.sparse, kind)(SPARSE))
    assert "tocsr()" in refusal(tmp_path) and "tocsr()" in refusal(tmp_path, member="data")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_file_for_each_vector(tmp_path, save):
    for row in range(12):
        save(tmp_path / str(row), X[row])
    assert "one-dimensional" in (message := refusal(tmp_path)) and "--width 8." in message
    assert np.array_equal(read(tmp_path, width=8).matrix(), X[:12])
    assert np.array_equal(read(tmp_path, width=1).matrix(), X[:12].ravel())
    assert "rows of 3" in refusal(tmp_path, width=3)


def test_other_ways_to_keep_vectors_apart(tmp_path):
    np.save(tmp_path / "one", X[0])
    assert "--width" in read(tmp_path / "one.npy").notes[0]
    np.savez(tmp_path / "by_id", a=X[0], b=X[1])
    assert "numpy.stack" in (message := refusal(tmp_path / "by_id.npz")) and "--member" not in message
    for row in range(2):
        np.savetxt(tmp_path / f"{row}.csv", X[row])
    assert "one row's vector" in read(tmp_path / "*.csv", no_header=True).notes[0]


FRAME = pd.DataFrame({"a": [0.5, 1.5], "b": [2.5, 3.5]})


@pytest.mark.parametrize("index", [[0, 1], ["u", "v"]])
@pytest.mark.parametrize("indent", [0, 1])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values"])
def test_json_that_is_one_document_is_refused(tmp_path, orient, indent, index):
    FRAME.set_axis(index).to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert 'orient="records", lines=True' in refusal(tmp_path / "a.json")


def test_other_json_documents_are_refused(tmp_path):
    for document in (FRAME.to_dict("list"), {"model": "m", "embeddings": X.tolist()}):
        assert "whole table" in refusal(put(tmp_path / "a.json", json.dumps(document) + "\n"))
    pl.from_pandas(FRAME).write_json(tmp_path / "a.json")
    assert "write_ndjson" in refusal(tmp_path / "a.json")
    pd.DataFrame({"a": np.arange(70_000) / 2}).to_json(tmp_path / "a.jsonl")
    assert "by columns" in refusal(tmp_path / "a.jsonl")


def test_a_json_file_of_one_row_is_read(tmp_path):
    assert len(read(put(tmp_path / "a.json", '{"id": 1, "v": [0.5, 1.5]}')).table) == 1
    assert len(read(put(tmp_path / "a.jsonl", '{"u": [0.5, 1.5], "v": [0.5, 1.5]}')).table) == 1


@pytest.mark.parametrize("given", [{}, {"dtype": "float32"}])
def test_text_is_never_read_as_headerless_binary(tmp_path, given):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", X[index])
    put(tmp_path / "about.json", '{"model": "a model of 32 bytes"}')
    assert np.array_equal(read(tmp_path, width=8, **given).matrix(), X[:3])
    assert read(put(tmp_path / "a.csv", "é\n0.5\n"), width=1, **given).columns == {"é": [0.5]}
    assert np.array_equal(read(put(tmp_path / "a.txt", X.tobytes()), width=8, dtype=X.dtype.name).matrix(), X)


def test_a_dense_archive_may_use_the_names_of_sparse_parts(tmp_path):
    np.savez(tmp_path / "a.npz", data=X, shape=X.shape, format=np.arange(len(X)))
    assert np.array_equal(read(tmp_path / "a.npz").matrix(), X)


def test_json_by_columns_is_refused_under_the_suffix_of_lines(tmp_path):
    path = put(tmp_path / "a.jsonl", '{"a": {"x": 0.5, "y": 1.5}, "b": {"x": 2.5, "y": 3.5}}')
    assert "by columns" in refusal(path)
    assert read(path, features=("a.x", "a.y")).columns["a.y"] == [1.5]


def test_a_named_array_for_each_vector(tmp_path):
    for row in range(4):
        np.savez(tmp_path / f"{row}.npz", emb=X[row])
    assert "give their length with --width" in read(tmp_path, features=("emb",)).notes[0]
    assert np.array_equal(read(tmp_path, features=("emb",), width=8).matrix("emb"), X[:4])


@pytest.mark.parametrize("index", [False, True])
def test_a_series_for_each_vector_gets_a_warning(tmp_path, index):
    for row in range(4):
        pd.Series(X[row], name="v").to_csv(tmp_path / f"{row}.csv", index=index)
    assert any("Each file is one column of 8 values" in note for note in read(tmp_path).notes)


def test_the_parts_of_a_square_matrix_do_not_tell_rows_from_columns(tmp_path):
    matrix = scipy.sparse.csc_matrix(SPARSE[:8])
    np.savez(tmp_path / "a.npz", data=matrix.data, indices=matrix.indices, indptr=matrix.indptr, shape=matrix.shape)
    assert "CSR or CSC" in refusal(tmp_path / "a.npz")
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix.tocsr())
    assert np.allclose(read(tmp_path / "a.npz").matrix(), SPARSE[:8])


@pytest.mark.parametrize(("outer", "inner"), [",;", "|,"])
def test_a_vector_s_separator_does_not_join_its_first_value_to_the_id(tmp_path, outer, inner):
    path = put(tmp_path / "a.csv", f"u0{outer}0.5{inner}1.5{inner}2.5\nu1{outer}3.5{inner}4.5{inner}5.5\n")
    found = read(path, id="f0", features=("f1",), **advised(refusal(path, no_header=True)))
    assert found.columns == {"f0": ["u0", "u1"], "f1": [[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]]}


def test_no_level_of_an_unnamed_index_is_a_feature(tmp_path):
    pd.DataFrame({"s": [0.5, 1.5]}, pd.MultiIndex.from_arrays([["a", "b"], [0.25, 0.75]])).to_csv(tmp_path / "a.csv")
    schema = open_source([str(tmp_path / "a.csv")], InputOptions()).survey(Roles()).schema
    assert index_columns(schema) == ["column_0", "column_1"]
