"""Files as pandas, Polars and DuckDB write them with their defaults."""

import datetime
import decimal
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.quantization.base.options import FitOptions
from featpack.storage.table.features import feature_matrix
from featpack.storage.table.roles import ColumnRoles, resolve
from support.inputs import read, refusal

ROWS = {
    "id": [100, 101, 102],
    "kind": ["a", 'b, "c"', "d\ne"],
    "s": [0.5, None, -1e-05],
    "emb": [[0.25, 1.5], [2.0, -3.0], [1e-07, 4.0]],
}
X = np.array([[0.5, 0.25, 1.5], [np.nan, 2, -3], [-1e-05, 1e-07, 4]], np.float32)


def by_pandas(method, **options):
    frame = pd.DataFrame(ROWS | {"emb": list(np.array(ROWS["emb"]))}).astype({"kind": "category"})
    return lambda path: getattr(frame, method)(path, **options)


def by_polars(method):
    frame = pl.DataFrame(ROWS, schema_overrides={"kind": pl.Categorical, "emb": pl.Array(pl.Float32, 2)})
    if method == "write_csv":  # It refuses lists.
        frame = frame.with_columns(pl.col("emb").cast(pl.List(pl.String)).list.join(","))
    return getattr(frame, method)


def by_duckdb(path, query="SELECT id, kind, s, emb::FLOAT[2] emb FROM rows"):
    with duckdb.connect() as connection:
        connection.register("rows", pa.table(ROWS))
        connection.sql(f"COPY ({query}) TO '{path}'")
    return path


WRITERS = {
    "pandas.csv": by_pandas("to_csv"),
    "pandas.csv.gz": by_pandas("to_csv"),
    "pandas.tsv": by_pandas("to_csv", sep="\t"),
    "pandas.jsonl": by_pandas("to_json", orient="records", lines=True),
    "pandas.parquet": by_pandas("to_parquet"),
    "pandas.feather": by_pandas("to_feather"),
    "polars.csv": by_polars("write_csv"),
    "polars.ndjson": by_polars("write_ndjson"),
    "polars.parquet": by_polars("write_parquet"),
    "polars.ipc": by_polars("write_ipc"),
    "polars.arrows": by_polars("write_ipc_stream"),
    **dict.fromkeys(["duckdb.csv", "duckdb.tsv", "duckdb.csv.zst", "duckdb.json", "duckdb.parquet"], by_duckdb),
}


def resolved(table, **roles):
    return resolve(table.schema, ColumnRoles(**roles), FitOptions(), lambda field: table[field.name].chunks)


@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    got = read(tmp_path, id="id", label="kind")
    if name == "polars.csv":
        assert got.unread_vectors == {"emb": ""}
        got = read(tmp_path, id="id", label="kind", features=("s", "emb"))
    assert (got.columns["id"], got.columns["kind"], got.problems, got.notes) == (ROWS["id"], ROWS["kind"], [], [])
    layout = resolved(got.table, id="id", label="kind").layout
    assert np.array_equal(feature_matrix(got.table.combine_chunks().to_batches()[0], layout).x, X, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.json", by_pandas("to_json"), "by columns"),
        ("a.pkl", by_pandas("to_pickle"), "pickle"),
        ("a.orc", pd.DataFrame({"s": [0.5]}).to_orc, "ORC"),
        ("a.dta", lambda path: pd.DataFrame({"s": [0.5]}).to_stata(path, version=118), "Stata"),
        ("a.csv.zip", by_pandas("to_csv"), "Unpack"),
        ("a.csv.xz", by_pandas("to_csv"), "compressed with xz"),
        ("a.json", by_polars("write_json"), "write_ndjson"),
        ("a.avro", pl.DataFrame({"s": [0.5]}).write_avro, "Avro"),
        ("a.parquet", pl.DataFrame({"n": pl.Series([1], dtype=pl.Int128)}).write_parquet, "Int128"),
        ("a.duckdb", lambda path: duckdb.connect(path).close(), "DuckDB database"),
    ],
)
def test_their_other_formats_are_refused_by_name(tmp_path, name, write, cause):
    write(tmp_path / name)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("null_row", range(3))
def test_null_arrays_from_duckdb(tmp_path, null_row):
    query = f"SELECT (CASE WHEN id <> {100 + null_row} THEN emb END)::FLOAT[2]{{}} emb FROM rows"
    message = refusal(by_duckdb(tmp_path / "a.parquet", query.format("")))
    assert "DuckDB wrote null fixed-size arrays" in message and "emb::FLOAT[]" in message
    cells = read(by_duckdb(tmp_path / "a.parquet", query.format("::FLOAT[]"))).columns["emb"]
    assert [cell is None for cell in cells] == [row == null_row for row in range(3)]


DAY, TIME, PRICE = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), decimal.Decimal("1.50")


@pytest.mark.parametrize("method", ["write_ipc", "write_ipc_stream", "write_parquet"])
def test_the_types_of_polars(tmp_path, method):
    columns = [
        (pl.Categorical, "a"),
        (pl.Enum(["b", "a"]), "a"),
        (pl.String, "a text too long to be inlined"),
        (pl.Binary, b"\xff"),
        (pl.Float16, 0.5),
        (pl.Decimal(9, 2), PRICE),
        (pl.Date, DAY),
        (pl.Datetime, TIME),
        (pl.Duration, TIME - TIME),
        (pl.Time, TIME.time()),
        (pl.Null, None),
        (pl.List(pl.Categorical), ["a", None]),
        (pl.List(pl.List(pl.String)), [["a"]]),
        (pl.Array(pl.String, 1), ["a"]),
        (pl.Struct({"k": pl.Categorical, "t": pl.String}), {"k": "a", "t": "b"}),
        (pl.List(pl.Struct({"k": pl.Enum(["a"])})), [{"k": "a"}]),
    ]
    frame = pl.DataFrame([pl.Series(f"c{at}", [None, value], kind) for at, (kind, value) in enumerate(columns)])
    getattr(frame.with_columns(m=pl.Series(np.ones((2, 2, 3)))), method)(tmp_path / "a")
    got = read(tmp_path / "a", input_format="parquet" if "parquet" in method else "arrow", batch_rows=1)
    assert got.table.drop_columns("m").to_pylist() == frame.to_dicts() and got.columns["m"] == [[1] * 6] * 2
    assert not any(word in str(got.table.schema) for word in ("view", "dictionary"))


@pytest.mark.parametrize("method", ["to_parquet", "to_feather"])
def test_the_types_of_pandas(tmp_path, method):
    columns = {
        "category": (pd.Categorical([7, None], ordered=True), 7),
        "nullable": (pd.array([7, None], "Int64"), 7),
        "float": (pd.array([0.5, None], "Float32"), 0.5),
        "flag": (pd.array([True, None], "boolean"), True),
        "text": (pd.array(["a", None], "string"), "a"),
        "period": (pd.PeriodIndex(["1970-03", None], freq="M"), 2),
        "interval": (pd.IntervalIndex.from_tuples([(1, 2), None]), {"left": 1, "right": 2}),
        "bins": (pd.Categorical(["a", None], ["b", "a"]), "a"),
        "price": ([PRICE, None], PRICE),
        "uuid": ([uuid.UUID(int=1), None], uuid.UUID(int=1).bytes),
    }
    getattr(pd.DataFrame({name: values for name, (values, _) in columns.items()}), method)(tmp_path / "a")
    got = read(tmp_path, exact=("interval",))
    assert got.columns == {name: [first, None] for name, (_, first) in columns.items()}


def test_the_types_of_duckdb(tmp_path):
    columns = {
        f"'{uuid.UUID(int=1)}'::UUID": uuid.UUID(int=1).bytes,
        "'a'::ENUM('b', 'a')": "a",
        "1.5::DECIMAL(4, 2)": PRICE,
        "7::UBIGINT": 7,
        "'{}'::JSON": "{}",
        "MAP {'a': 1}": [("a", 1)],
        "{'k': 'a'::ENUM('a')}": {"k": "a"},
        "DATE '2020-01-02'": DAY,
        "[[0.5, 1.5]]::FLOAT[2][1]": [0.5, 1.5],
    }
    query = "SELECT " + ", ".join(f"{value} c{at}" for at, value in enumerate(columns))
    by_duckdb(tmp_path / "a.parquet", query)
    with duckdb.connect() as connection:
        table = pa.table(connection.sql(query))
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    assert list(read(tmp_path / "a.parquet").table.to_pylist()[0].values()) == list(columns.values())
    assert list(read(tmp_path / "a.arrow").table.to_pylist()[0].values())[1:] == list(columns.values())[1:]


def indexed(path, index, **options):
    frame = pd.DataFrame({"s": np.arange(len(index)) + 0.5}, index)
    if path.suffix == ".arrow":
        table = pa.Table.from_pandas(frame)
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 7)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, **options)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_range_index_is_an_id_when_named(tmp_path, name):
    path = indexed(tmp_path / name, pd.RangeIndex(200, 100, -2, name="id"), row_group_size=20)
    assert read(path, id="id", parts=3, batch_rows=4).columns["id"] == list(range(200, 100, -2))
    assert read(path, id="id", parts=3, only=["id"]).columns == {"id": list(range(200, 100, -2))}
    path = indexed(path, pd.RangeIndex(5, 8))
    assert read(path).table.column_names == ["s"]
    assert read(path, id="__index_level_0__").columns["__index_level_0__"] == [5, 6, 7]


def test_a_range_that_does_not_match_the_rows_is_not_believed(tmp_path):
    path = indexed(tmp_path / "a.parquet", pd.RangeIndex(9, name="id"))
    pq.write_table(pq.read_table(path)[3:], path)
    assert read(path, id="id").table.column_names == ["s"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv"])
def test_an_index_is_a_feature_only_by_name(tmp_path, suffix):
    table = read(indexed(tmp_path / f"a.{suffix}", [0.25, 0.75, 2.5])).table
    (index,) = set(table.column_names) - {"s"}
    for spec in (resolved(table), resolved(table, features=["*"])):
        assert (list(spec.layout.spans), spec.passed, spec.left_out) == (["s"], [index], [])
    assert list(resolved(table, features=[index]).layout.spans) == [index]


def test_named_and_interval_indexes_are_no_features(tmp_path):
    for index in (pd.Index([0.25, 0.75], name="t"), pd.IntervalIndex.from_breaks([0.5, 1.5, 2.5])):
        assert list(resolved(read(indexed(tmp_path / "a.parquet", index)).table).layout.spans) == ["s"]


def test_a_range_stands_in_for_the_index_that_another_file_stores(tmp_path):
    indexed(tmp_path / "1.parquet", pd.RangeIndex(2))
    indexed(tmp_path / "2.parquet", [9, 4, 7])
    got = read(tmp_path)
    assert (got.columns["__index_level_0__"], got.notes) == ([0, 1, 9, 4, 7], [])


@pytest.mark.parametrize(
    ("index", "stored", "expected"),
    [
        ([9, 4, 7], {}, {}),
        (pd.RangeIndex(3, name="id"), {}, {}),
        (pd.RangeIndex(3), {"__index_level_0__": pa.int64()}, {"__index_level_0__": [0, 1, 2]}),
        (pd.RangeIndex(3), {"__index_level_0__": pa.string()}, {"__index_level_0__": [None] * 3}),
    ],
)
def test_an_append_takes_the_index_that_the_output_has(tmp_path, index, stored, expected):
    got = read(indexed(tmp_path / "a.parquet", index), stored=pa.schema(stored))
    assert got.columns == {"s": [0.5, 1.5, 2.5]} | expected


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_a_column_of_intervals_keeps_its_ends(tmp_path, suffix):
    frame = pd.DataFrame({"span": pd.arrays.IntervalArray.from_tuples([(0.5, 1.5), None, (2.5, 3.5)])})
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}").columns == {"span.left": [0.5, None, 2.5], "span.right": [1.5, None, 3.5]}
