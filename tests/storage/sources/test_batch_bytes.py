import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from featpack.quantization import DataError
from featpack.storage.output.shards import Stamp, shard_format
from featpack.storage.sources import InputOptions, Roles, open_source
from featpack.storage.sources.files.parquet import reader as parquet_reader
from featpack.storage.sources.sizes import MAX_BATCH_BYTES, row_bytes
from support.inputs import put, read, tfrecord

ROWS, LENGTH = 200, 250_000
LIMIT = MAX_BATCH_BYTES + 2 * LENGTH


@pytest.fixture(scope="module")
def texts():
    noise = np.random.default_rng(0).integers(97, 123, 70_000, np.uint8).tobytes().decode()
    return pa.array([None if row % 50 == 7 else noise + f"{row:010}" * 18_000 for row in range(ROWS)])


def table_of(column):
    return pa.table({"id": np.arange(len(column)), "a": np.arange(len(column)) / 2, "long": column})


def batches_of(path, batch_rows=16_384):
    source = open_source([str(path)], InputOptions())
    survey = source.survey(Roles())
    return [batch.data for piece in survey.pieces for batch in source.read(piece, survey.schema, batch_rows)]


def check(path, table):
    """Also of the memory behind each batch, which a slice of a larger one would keep."""
    batches = batches_of(path)
    assert max(batch.nbytes for batch in batches) <= LIMIT
    got = pa.Table.from_batches(batches).select(table.column_names)
    assert got.equals(table.cast(got.schema))
    return max(batch.get_total_buffer_size() for batch in batches)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write_batch_size": 30, "write_page_checksum": True},
        {"compression": "zstd", "data_page_version": "2.0", "use_dictionary": False},
        {"compression": "none", "data_page_version": "2.0"},
    ],
    ids=str,
)
def test_a_huge_parquet_page_is_streamed(tmp_path, texts, options, monkeypatch):
    pq.write_table(table := table_of(texts), tmp_path / "a.parquet", **options)
    monkeypatch.setattr(parquet_reader, "read_in_steps", None)  # pyarrow would hold the whole page.
    assert check(tmp_path / "a.parquet", table) <= LIMIT


@pytest.mark.parametrize(
    "options", [{"compression": "lz4"}, {"use_dictionary": False, "column_encoding": {"long": "DELTA_BYTE_ARRAY"}}]
)
def test_other_parquet_pages_are_read_in_steps(tmp_path, texts, options):
    pq.write_table(table := table_of(texts.cast(pa.binary())), tmp_path / "a.parquet", **options)
    assert check(tmp_path / "a.parquet", table) <= LIMIT


def test_a_damaged_page_of_long_strings_is_an_error(tmp_path, texts):
    pq.write_table(table_of(texts), path := tmp_path / "a.parquet", write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    with pytest.raises(DataError, match="corrupt"):
        read(put(path, content))


def repeated(texts):
    return texts.take(np.zeros(ROWS, int))


def sparse(texts):
    return pa.array([np.arange(LENGTH // 8 - row) for row in range(ROWS)])


def nested(texts):
    return pa.StructArray.from_arrays([repeated(texts)], ["text"])


@pytest.mark.parametrize("column", [repeated, sparse, nested])
def test_parquet_that_is_far_larger_once_decoded(tmp_path, texts, column):
    pq.write_table(table := table_of(column(texts)), tmp_path / "a.parquet")
    assert check(tmp_path / "a.parquet", table) <= LIMIT
    assert read(tmp_path, parts=3, only=["id", "long"]).table.equals(table.select(["id", "long"]))


@pytest.mark.parametrize("encode", [lambda texts: texts, lambda texts: repeated(texts).dictionary_encode(), sparse])
def test_one_large_arrow_batch(tmp_path, texts, encode):
    table = table_of(encode(texts))
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    check(tmp_path / "a.arrow", table)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.tfrecord"])
def test_formats_of_rows(tmp_path, texts, name):
    table = table_of(texts[:100].fill_null("none"))
    if name == "a.csv":
        pyarrow.csv.write_csv(table, tmp_path / name)
    else:
        rows = table.to_pylist()
        put(tmp_path / name, tfrecord(rows) if name == "a.tfrecord" else "\n".join(map(json.dumps, rows)))
    assert check(tmp_path / name, table) <= LIMIT


def test_the_widest_batch_of_features_is_not_cut(tmp_path):
    x = pa.FixedSizeListArray.from_arrays(np.zeros(2**24, np.float32), 2**14)
    pq.write_table(table_of(x), tmp_path / "a.parquet")
    assert list(map(len, batches_of(tmp_path, 1024))) == [1024]


@pytest.mark.parametrize(
    ("array", "sizes"),
    [
        (pa.array(["abc", None, "a" * 20], pa.string_view()), [0, 20]),
        (pa.array([["a"], ["bc", "d"], None]), [3, 0]),
        (pa.array([[], [("ab", 1)], None], pa.map_(pa.string(), pa.int32())), [6, 0]),
        (pa.array(["a", "bcd", "a"]).dictionary_encode(), [3, 1]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["ab", "c"]), [2, 1]),
    ],
)
def test_the_size_of_each_row_of_a_slice(array, sizes):
    assert row_bytes(array[1:]).tolist() == sizes


@pytest.mark.parametrize("name", ["arrow", "parquet", "tfrecord"])
def test_shards_are_written_and_read_in_bounded_batches(tmp_path, texts, name):
    table, kind = table_of(texts).select(["id", "long"]), shard_format(name)
    with (tmp_path / "shard").open("wb") as sink, kind.writer(sink, table.schema, Stamp("", "")) as writer:
        for batch in table.to_batches(10):
            writer.write_batch(batch)
    batches = list(kind.read(pa.OSFile(str(tmp_path / "shard")), table.schema, table.column_names))
    assert pa.Table.from_batches(batches).equals(table)
    assert max(batch.nbytes for batch in batches) < 2 * MAX_BATCH_BYTES
