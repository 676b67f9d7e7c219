"""Values as people hold them in memory arrive unchanged, or are refused."""

from datetime import UTC, date, datetime

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from featpack.quantization import ConfigError, DataError, fit
from featpack.storage import RowStore, pack

A = [0.5, 1.5, 2.5]
VECTORS = [np.array([1.0, 2.0]), np.array([3.0, 4.0]), np.array([5.0, 6.0])]


def stored(data, folder, **options):
    pack(data, folder, **options)
    return pa.table(RowStore(folder)).to_pydict()


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"emb": pl.Series(VECTORS, dtype=pl.Object), "a": A}),
        pd.DataFrame({"emb": pd.Series(list(map(torch.tensor, VECTORS)), dtype=object), "a": A}),
    ],
    ids=["polars", "pandas"],
)
def test_a_column_of_array_objects_is_a_vector(tmp_path, frame):
    assert stored(frame, tmp_path, raw=["emb"])["emb"] == [[1, 2], [3, 4], [5, 6]]
    assert RowStore(tmp_path).fit.feature_names == ["emb[0]", "emb[1]", "a"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.array([2**60 + 1, None, 3], "Int64"), [2**60 + 1, None, 3]),
        (np.array([b"a\0b", b"a\0c", b"a"]), [b"a\0b", b"a\0c", b"a"]),
        (["x", float("nan"), pd.NA], ["x", None, None]),
        ([datetime(2020, 1, 1), pd.NaT, None], [datetime(2020, 1, 1), None, None]),
    ],
)
def test_kept_values_are_exact(tmp_path, values, expected):
    assert stored({"kept": values, "a": A}, tmp_path)["kept"] == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"id": pd.Series([1, 2, 3]), "a": pd.Series(A).sort_values(ascending=False)}, "different indexes"),
        ({"t": [date(2020, 1, 1), pd.Timestamp("2020-01-01 13:00"), None], "a": A}, "column 't' has values of mixed"),
        ({"t": [datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC), None], "a": A}, "with a zone and without"),
        (pd.DataFrame({"a": [0.5, "n/a", 1]}), r"column 'a' .*row 1 .* the str 'n/a'"),
        (iter([{"emb": np.ones((16, 4)), "step": 1}]), "could be one row, or a batch"),
        (iter([{"emb": np.ones((16, 4)), "y": np.arange(15)}]), "could be one row, or a batch"),
        (torch.eye(3).to_sparse(), "sparse matrix"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, data, message):
    with pytest.raises((DataError, ConfigError), match=message):
        pack(data, tmp_path)


def test_the_range_index_of_a_sorted_arrow_table_is_not_trusted(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"a": A}).rename_axis("id")).sort_by([("a", "descending")])
    with pytest.raises(ConfigError, match="there is no column 'id'"):
        pack(table, tmp_path, id="id")


@pytest.mark.parametrize("form", [dict, pd.DataFrame, lambda columns: pd.DataFrame(columns).to_dict("records")])
def test_a_dropped_column_may_hold_anything(tmp_path, form):
    assert list(stored(form({"junk": [1, "x", object()], "a": A}), tmp_path, drop=["junk"])) == ["a"]


def test_columns_that_a_data_set_hides_are_no_features(tmp_path):
    data = datasets.Dataset.from_dict({"a": A, "y": A}).with_format("numpy", columns=["a"])
    assert list(stored(data, tmp_path)) == ["a"] and fit(data).width == 1
    with pytest.raises(ConfigError, match="To fit on a stream"):
        fit(data.with_format(None).to_iterable_dataset())


def test_the_same_rows_in_other_batches_are_not_appended_twice(tmp_path):
    def table(last):
        columns = {"id": range(100), "a": [None, *np.linspace(0, 1, 98), last], "flag": [True, None] * 50}
        return pa.table(columns | {"tags": [["x"] * (row % 3) for row in range(100)], "pair": [{"k": 1}] * 100})

    pack(table(0.0), tmp_path)
    for data in table(0.5), pa.Table.from_batches(table(0.5).to_batches(7)), table(0.5).take(np.arange(100)):
        assert pack(data, tmp_path, append=True).rows == 200
    assert pack(table(0.25), tmp_path, append=True).rows == 300


@pytest.mark.parametrize("empty", [{"sp": None}, {}, {"sp": {"indices": [], "values": []}}])
def test_a_batch_without_sparse_entries_or_structs_takes_the_fit_s_types(tmp_path, empty):
    full = {"sp": {"indices": [3], "values": [0.5]}, "user": {"age": 0.25}}
    rows = [{"id": row, "a": row / 7, **(full if row >= 64 else {"user": None, **empty})} for row in range(100)]
    expected = stored(rows, tmp_path / "all", id="id", sparse=["sp"])
    assert stored(iter(rows), tmp_path / "streamed", id="id", fit=tmp_path / "all") == expected
    assert pack(iter(rows), tmp_path / "all", append=True).rows == 200


def test_whole_numbers_are_appended_to_a_column_of_doubles_if_they_are_exact(tmp_path):
    pack([{"a": 0.5, "y": 0.5}], tmp_path, label="y")
    assert stored([{"a": 0.5, "y": 2}], tmp_path, append=True)["y"] == [0.5, 2.0]
    for form in list, iter:
        with pytest.raises(DataError, match="column 'y' holds int64, and a value does not fit"):
            pack(form([{"a": 0.5, "y": 2**60 + 1}]), tmp_path, append=True)


def test_skipped_rows_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="1 bad rows were skipped"):
        pack({"emb": [[1.0, 2.0]] * 50 + [[1.0]]}, tmp_path, on_bad_row="skip")


def test_a_run_is_not_replaced_by_no_rows_in_silence(tmp_path):
    pack({"a": A}, tmp_path, run_name="day")
    assert pack([], tmp_path, append=True).rows == 3
    with pytest.raises(DataError, match="no rows to replace those of the run day"):
        pack([], tmp_path, append=True, run_name="day")
