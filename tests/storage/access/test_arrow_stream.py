"""`RowStore` as an Arrow stream, read by DuckDB, Polars and pandas."""

import os
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError
from featpack.storage import RowStore, ShardError
from support.data import normal, vectors, write_shards
from support.jobs import mixed_table, pack
from support.training import add_empty_shard

TABLE = {
    "id": [1, 2, 3],
    "name": ["a", None, "c"],
    "age": [1.0, None, 3.0],
    "user.score": [0.5, 0.25, 1.0],
    "emb": [[1.0, 2.0], None, [None, 4.0]],
    "words": [
        {"indices": [7, 2], "values": [1.0, 2.0]},
        {"indices": [], "values": []},
        {"indices": [0], "values": [2]},
    ],
}
ROWS = pa.table(TABLE).to_pylist()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """With so few values, each is stored exactly."""
    return pack(tmp_path_factory.mktemp("small"), TABLE, id="id", sparse="words", scheme="means", num_shards=2)


def test_names_shapes_and_missing_values(store):
    table = pa.table(store)
    assert table.to_pylist() == ROWS and table.schema == pa.schema(store)
    assert table.schema.types[2:5] == [pa.float32(), pa.float32(), pa.list_(pa.float32(), 2)]


def test_duckdb(store):
    assert duckdb.sql("SELECT * FROM store").to_arrow_table().to_pylist() == ROWS
    assert duckdb.sql("SELECT avg(age), count(emb), sum(len(words.indices)) FROM store").fetchall() == [(2, 2, 3)]
    assert duckdb.sql("SELECT a.id, b.emb FROM store a JOIN store b ON b.id = a.id - 1 AND a.id = 2").fetchall() == [
        (2, (1, 2))
    ]
    names = store.to_reader(["name"])  # noqa: F841
    assert duckdb.sql("SELECT count(name) FROM names").fetchall() == [(2,)]


def test_polars(store):
    assert pl.DataFrame(store).to_dicts() == ROWS
    assert pl.scan_arrow_c_stream(store).select(pl.col("age").mean()).collect(engine="streaming").item() == 2


def test_pandas(store):
    frame = pd.DataFrame.from_arrow(store)
    assert list(frame.columns) == list(TABLE) and frame["age"].mean() == 2 and frame["emb"][0].tolist() == [1, 2]


def test_some_columns_decode_no_more_than_they_need(store, monkeypatch):
    assert store.to_reader(["emb", "id"]).read_all().to_pydict() == {"emb": TABLE["emb"], "id": TABLE["id"]}
    assert store.to_reader([]).read_all().num_rows == 3
    with pytest.raises(ConfigError, match="Did you mean 'emb'"):
        store.to_reader(["embs"])
    monkeypatch.setattr(store.codec, "decode", None)
    assert store.to_reader("name").read_all()["name"].to_pylist() == TABLE["name"]


def test_a_consumer_may_ask_for_other_types(store):
    wanted = pa.schema(store).set(2, pa.field("age", pa.float64()))
    assert pa.RecordBatchReader.from_stream(store, wanted).read_all()["age"].type == pa.float64()


def matrix(table):
    emb = table["emb"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return np.column_stack([table["a"].to_numpy(), table["b"].to_numpy(), emb])


@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord", "tfrecord-gzip", "tfrecord-zlib"])
def test_every_shard_format_gives_the_decoded_rows_without_the_cache(tmp_path, monkeypatch, format):
    table, _ = mixed_table()
    pack(tmp_path, table, id="id", label="label", bits=4, format=format, num_shards=3)
    add_empty_shard(tmp_path / "out")
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path / "cache"))
    store = RowStore(tmp_path / "out")
    got = pa.table(store)
    assert not (tmp_path / "cache").exists()
    assert got.select(["id", "label"]) == table.select(["id", "label"]) and got["b"].null_count == table["b"].null_count
    assert np.array_equal(matrix(got), store.decode(slice(None)), equal_nan=True)


def test_a_feature_that_was_kept_appears_twice_but_a_raw_one_of_gigl_does_not(tmp_path):
    table = mixed_table()[0].drop_columns(["b", "label"])
    kept = pa.table(pack(tmp_path / "kept", table, features=["a", "emb"], keep=["a"], bits=2))
    assert kept.schema.names == ["a.original", "a", "emb"] and kept["a.original"] == table["a"] != kept["a"]
    gigl = pa.table(pack(tmp_path / "gigl", table, id="id", scheme="gigl", bits=4, raw=["a"], format="tfrecord"))
    assert gigl.schema.names == ["id", "a", "emb"] and gigl["a"] == table["a"]


def test_a_table_without_features(tmp_path):
    edges = {"from": [1, 2], "to": [2, 1]}
    assert pa.table(pack(tmp_path, edges, src="from", dst="to")).to_pydict() == edges


def test_a_damaged_shard_is_an_error_and_not_the_end_of_the_stream(tmp_path):
    store = pack(tmp_path, mixed_table()[0], num_shards=2)
    (tmp_path / "out" / store.shards[1].path).unlink()
    with pytest.raises(ShardError, match="is absent"):
        store.to_reader().read_all()
    with pytest.raises(duckdb.Error, match="is absent"):
        duckdb.sql("SELECT sum(a) FROM store").fetchall()


def test_wide_rows_come_in_small_batches(tmp_path):
    store = pack(tmp_path, {"emb": vectors(normal(5000, 512))}, bits=1, format="parquet")
    assert [len(batch) for batch in store.to_reader()] == [4096, 904]


_QUERY = """
import re, sys, duckdb, polars as pl
from featpack.storage import RowStore

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

duckdb.sql("SET threads = 2")
for folder in sys.argv[1:]:
    store = RowStore(folder)
    assert duckdb.sql("SELECT count(*) FROM store WHERE list_max(emb) > -9").fetchall() == [(len(store),)]
    lazy = pl.scan_arrow_c_stream(store).select((pl.col("emb").arr.max() > -9).sum())
    assert lazy.collect(engine="streaming").item() == len(store)
    print(peak())
"""


@pytest.mark.slow
def test_queries_take_far_less_memory_than_the_decoded_rows(tmp_path):
    first = write_shards(tmp_path / "in", {"emb": vectors(normal(20_000, 256))}) / "part-0.parquet"
    run(Config(input=first, output=tmp_path / "small", bits=2, workers=1))
    for index in range(1, 50):
        os.link(first, first.with_name(f"part-{index}.parquet"))
    run(Config(input=first.parent, output=tmp_path / "large", fit=tmp_path / "small", workers=1))
    words = [sys.executable, "-c", _QUERY, tmp_path / "small", tmp_path / "large"]
    small, large = map(int, subprocess.check_output(words, env=os.environ | {"POLARS_MAX_THREADS": "2"}).split())
    assert large - small < 50 * 20_000 * 256 * 4 / 4
