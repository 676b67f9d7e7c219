"""An embedding is never left unpacked in silence."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.quantization import ConfigError
from featpack.quantization.base.options import FitOptions
from featpack.storage.sources import Roles
from featpack.storage.sources.in_memory import conform_batch
from featpack.storage.table.roles import ColumnRoles, resolve
from support.inputs import put, read, tfrecord

VECTORS = [[0.5, -1.25, 2.0, 0.125], [3.0, 0.25, -0.75, 1e-05]]
FORMS = {
    "commas": lambda v: ", ".join(map(str, v)),
    "bare commas": lambda v: ",".join(map(str, v)),
    "semicolons": lambda v: ";".join(map(str, v)),
    "spaces": lambda v: " ".join(map(str, v)),
    "bars": lambda v: "|".join(map(str, v)),
    "list": str,
    "tuple": lambda v: str(tuple(v)),
    "numpy": lambda v: str(np.array(v)),
    "numpy repr": lambda v: repr(np.array(v, np.float32)),
    "numpy scalars": lambda v: str(list(np.array(v))),
    "matrix": lambda v: str(np.reshape(v, (2, 2))),
    "strings": lambda v: str(list(map(str, v))),
    "torch": lambda v: f"tensor({v}, device='cuda:0')",
    "postgres": lambda v: "{" + ",".join(map(str, v)) + "}",
    "r": lambda v: f"c({str(v)[1:-1]})",
}


def write(path, cells):
    frame = pd.DataFrame({"s": [0.5] * len(cells), "emb": cells})
    if path.suffix == ".tfrecord":
        return put(path, tfrecord({"s": 0.5, "emb": cell} for cell in cells))
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "tfrecord"])
def test_numbers_in_a_string_are_a_vector_or_are_reported(tmp_path, suffix):
    for name, form in FORMS.items():
        path = write(tmp_path / f"a.{suffix}", [*map(form, VECTORS), None])
        got = read(path)
        assert got.unread_vectors == {"emb": ""} or got.columns["emb"] == [*VECTORS, None], name
        named = read(path, features=("s", "emb"))
        assert (named.columns["emb"], named.problems, named.unread_vectors) == ([*VECTORS, None], [], {}), name


@pytest.mark.parametrize(
    "cells",
    [
        ["2020-01-01", "2021-02-03"],
        ["10.0.0.1", "10.0.0.2"],
        ["1,234,567.5", "2,345,678.5"],
        ["555 123 4567", "555 987 6543"],
        ["3,17,4", "9,2,11"],
        ["size 1.5, 2.5", "size 2.5, 3.5"],
        [bytes(range(32)), bytes(range(100, 132))],
    ],
)
def test_other_text_is_not_reported(tmp_path, cells):
    assert read(write(tmp_path / "a.parquet", cells)).unread_vectors == {}


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        (str(np.arange(2000) / 2), "lost values"),
        ("(8,[0,3],[0.5,1.5])", "sparse"),
        ("0,5 1,5 2,5", "--decimal"),
        (np.arange(16, dtype=np.float32).tobytes(), "'float32'"),
        ((np.arange(16) / 3).astype(np.float32).astype(np.float64).tobytes(), "'float64'"),
        (np.random.default_rng(0).normal(size=16).astype(np.float32).tobytes(), "'float32'"),
        ([[0.5, 1.5], [2.5]], "differ in length"),
    ],
    ids=range(7),
)
def test_a_vector_that_cannot_be_read_says_why(tmp_path, cell, problem):
    assert problem in read(write(tmp_path / "a.parquet", [cell] * 2)).unread_vectors["emb"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_bad_cell_in_a_vector_is_a_bad_row(tmp_path, suffix):
    cells = ["0.5;1.5"] * 4 + ["0.5;oops", "[0.5 ... 1.5]"]
    first, second = read(write(tmp_path / f"a.{suffix}", cells), features=("emb",)).problems
    assert "row 4" in first and "emb: 'oops'" in first and "row 5" in second and "lost values" in second


def test_lists_of_strings_and_a_late_first_value(tmp_path):
    path = write(tmp_path / "a.parquet", [None] * 3000 + [["0.5", "1.5"]])
    assert read(path, batch_rows=4000).unread_vectors == {"emb": ""}
    assert read(path, batch_rows=4000, features=("emb",)).columns["emb"][-2:] == [None, [0.5, 1.5]]
    assert read(path, batch_rows=4000, exact=("emb",)).unread_vectors == {}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_matrix_in_each_row_is_a_vector(tmp_path, suffix):
    cells = [np.reshape(vector, (2, 1, 2)).tolist() for vector in VECTORS]
    path = write(tmp_path / f"a.{suffix}", [*cells, None])
    assert read(path, batch_rows=2).columns["emb"] == [*VECTORS, None]
    assert read(path, exact=("emb",)).columns["emb"] == [*cells, None]
    assert read(path, features=("s",)).unread_vectors == {"emb": ""}
    got = read(write(path, [cells[0], [[[0.5, 1.5, 2.5]], [[3.5]]], cells[1]]), features=("emb",))
    assert got.columns["emb"] == [VECTORS[0], None, VECTORS[1]] and "row 1" in got.problems[0]


def test_a_lone_vector_in_text_is_named_in_the_refusal(tmp_path):
    pq.write_table(pa.table({"emb": ["0.5 1.5"]}), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", put(tmp_path / "a.csv", "emb\n0.5 1.5\n")):
        got = read(path)
        with pytest.raises(ConfigError, match=r"--features emb$"):
            resolve(got.table.schema, ColumnRoles(), FitOptions(), lambda _: (), unread_vectors=got.unread_vectors)


def test_a_batch_in_memory_is_read_as_its_file_is():
    batch = pa.record_batch({"t": ["0.5;1.5"], "m": [[[0.5], [1.5]]]})
    got = conform_batch(batch, Roles(features=("t", "m")), {"t": 2, "m": 2})
    assert got.to_pylist() == [{"t": [0.5, 1.5], "m": [0.5, 1.5]}]


@pytest.mark.parametrize(
    "cell", ["<0.5,1.5,2.5>", '{"values": [0.5, 1.5, 2.5]}', "0.5:1.5:2.5", "[0.5f, 1.5f, 2.5f]", "b'[0.5, 1.5, 2.5]'"]
)
def test_a_vector_in_a_form_that_is_not_read_is_reported(tmp_path, cell):
    assert "such as [0.1, 0.2]" in read(write(tmp_path / "a.parquet", [cell])).unread_vectors["emb"]


@pytest.mark.parametrize("cell", ["(0.5, 1.5]", "10.0.0.1,10.0.0.2", "from 0.5 to 1.5 or 2.5"])
def test_other_text_with_fractions_is_not_reported(tmp_path, cell):
    assert read(write(tmp_path / "a.parquet", [cell])).unread_vectors == {}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("cell", ["[0.5,, 2.5]", "[, 0.5, 2.5]", "0.5;;2.5;3.5"])
def test_an_empty_item_does_not_shift_the_others(tmp_path, suffix, cell):
    got = read(write(tmp_path / f"a.{suffix}", [cell, *["[0.5, 1.5]"] * 2]), features=("emb",))
    assert got.columns["emb"] == [None, [0.5, 1.5], [0.5, 1.5]] and "has an empty item" in got.problems[0]


def test_a_vector_in_a_struct_s_text_field_is_named(tmp_path):
    pq.write_table(pa.table({"s": [0.5, 1.5], "u": [{"n": "a", "emb": str(v)} for v in VECTORS]}), tmp_path / "a.pq")
    assert read(tmp_path / "a.pq").unread_vectors == {"u": "Its field is 'u.emb'. Name that in --features."}
    assert read(tmp_path / "a.pq", features=("s", "u.emb")).columns["u.emb"] == VECTORS


def test_empty_vectors_do_not_hide_the_rest(tmp_path):
    pq.write_table(pa.table({"emb": ["[]"] * 100 + [str(VECTORS[0])] * 10}), tmp_path / "a.pq")
    assert read(tmp_path / "a.pq").unread_vectors == {"emb": ""}


def test_half_floats_in_bytes_are_told_from_hashes(tmp_path):
    rng = np.random.default_rng(0)
    halves = [row.tobytes() for row in rng.normal(size=(8, 32)).astype(np.float16)]
    columns = {"emb": halves, "hash": [rng.bytes(32) for _ in range(8)], "digits": [b"0123456789012345"] * 8}
    pq.write_table(pa.table(columns), tmp_path / "a.pq")
    found = read(tmp_path / "a.pq").unread_vectors
    assert list(found) == ["emb"] and "'float16'" in found["emb"]
