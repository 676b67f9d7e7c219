"""A table gives the rows that its own library does."""

import datetime
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties, convert_to_deltalake
from lance.arrow import BFloat16Type
from pyiceberg.manifest import DataFileContent
from pyiceberg.types import DoubleType, LongType, StringType

from featpack.storage.sources import InputOptions, Roles, open_source
from featpack.storage.sources.tables import data_files
from support.inputs import SPARK_VECTOR, read
from support.tables import FORMATS, Delta, Iceberg, Lance, by_id, day

pytestmark = pytest.mark.slow
FILTERS = [
    "day = 2",
    "day IN (1, 3) AND country = 'jp'",
    "country != 'jp'",
    "country IS NULL OR price > 0.5",
    "NOT (id < 230)",
    "country LIKE 'j%'",
]


@pytest.fixture(scope="module", params=FORMATS)
def table(request, tmp_path_factory):
    """Three commits in partitions, and then deletions from the first file."""
    table = request.param(tmp_path_factory.mktemp("lake") / "a table", day(1), ["day"])
    table.versions, table.times = [], []
    for number in (2, 3):
        table.versions.append(table.version)
        time.sleep(0.02)
        table.times.append(datetime.datetime.now(datetime.UTC))
        time.sleep(0.02)
        table.append(day(number))
    table.delete_positions([0, 7, 8, 40])
    return table


def assert_as_the_library(table, where=None, **options):
    expected = by_id(table.rows(where))
    assert expected and by_id(read(table.path, where=where, **options).table) == expected


def test_rows_come_in_the_order_of_their_commits_without_the_deleted_ones(table):
    assert_as_the_library(table)
    ids = [i for n in (1, 2, 3) for i in day(n)["id"].to_pylist() if i not in (100, 107, 108, 140)]
    assert read(table.path, parts=4, batch_rows=7).columns["id"] == ids
    assert read(table.path, only=["day"]).columns == {"day": [i // 100 for i in ids]}


@pytest.mark.parametrize("where", FILTERS)
def test_a_filter_picks_what_it_does_in_the_library(table, where):
    assert_as_the_library(table, where, parts=2)


def test_a_snapshot_is_a_number_or_a_time(table):
    for version, moment, rows in zip(table.versions, table.times, (60, 120), strict=True):
        assert len(read(table.path, snapshot=version).table) == rows
        assert open_source([table.path], InputOptions(snapshot=moment.isoformat())).pinned()["version"] == version


def test_a_row_is_located_in_its_file_whatever_was_left_out(table):
    for where, row, position in ((None, 6, 9), ("country = 'de'", 2, 10)):
        source = open_source([table.path], InputOptions(where=where))
        piece = source.survey(Roles()).pieces[0]
        assert source.row_location(piece, row) == f"{piece.fragment.path}, row {position} (counting from 0)"
        assert table.path in piece.fragment.path


@pytest.mark.parametrize("format", [Delta, Iceberg])
def test_only_the_needed_files_row_groups_and_columns_are_read(format, tmp_path, monkeypatch):
    options = {"writer_properties": WriterProperties(max_row_group_size=20)}
    table = format(tmp_path / "t", day(1), **options if format is Delta else {"write.parquet.row-group-limit": "20"})
    table.append(day(2))
    reads, read_rows = set(), data_files.read_rows

    def spy(file, reader, columns, batch_rows, start, stop):
        reads.add((*columns, start, stop))
        return read_rows(file, reader, columns, batch_rows, start, stop)

    source = open_source([table.path], InputOptions(where="id >= 125 AND id < 130"))
    pieces = source.survey(Roles(dropped=("country",))).pieces
    monkeypatch.setattr(data_files, "read_rows", spy)
    schema = pa.schema({"price": pa.float64()})
    assert sum(len(batch.data) for piece in pieces for batch in source.read(piece, schema, 99)) == 5
    assert len(source.fragments) == 1
    assert reads == {("id", 0, 20), ("id", 20, 40), ("id", 40, 60), ("price", 20, 40)}


@pytest.mark.parametrize("format", [Delta, Iceberg])
def test_partition_values_keep_their_types(format, tmp_path):
    values = {
        "text": ["a b/%41=é", None],
        "date": [datetime.date(2026, 1, 31), datetime.date(1969, 1, 1)],
        "time": pa.array([1_700_000_000_123_456, 5], pa.timestamp("us", "UTC")),
        "flag": [True, False],
        "amount": [Decimal("1.50"), Decimal("20.25")],
    }
    rows = pa.table({"id": [1, 2], "x": [0.5, 1.5], **values})
    table = format(tmp_path / "t", rows, list(values))
    assert by_id(read(table.path).table) == by_id(rows)
    assert read(table.path, where="date > '2000-01-01'").columns["id"] == [1]
    assert read(table.path, where="amount > 2.00 AND x > 1.0").columns["id"] == [2]


def nested_rows():
    pair = {"a": 1.5, "b": 7}
    pairs = pa.array([[("k", pair)], None, []], pa.map_(pa.string(), pa.struct({"a": pa.float64(), "b": pa.int64()})))
    columns = {"x": [1.0, 2, 3], "y": [4.0, 5, 6], "s": [pair, None, pair], "list": [[pair], None, []], "map": pairs}
    return pa.table({"id": [1, 2, 3], "p": ["u", "u", "u"], **columns})


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_found_by_their_mapping(mode, tmp_path):
    table = Delta(tmp_path / "t", nested_rows(), ["p"], configuration={"delta.columnMapping.mode": mode})

    def rename(fields):
        fields[2]["name"], fields[3]["name"] = "y", "x"
        for struct in (fields[4]["type"], fields[5]["type"]["elementType"], fields[6]["type"]["valueType"]):
            struct["fields"][0]["name"] = "renamed"

    table.change_schema(rename)
    assert_as_the_library(table, exact=("s",), parts=3)
    assert_as_the_library(table, "x > 4 AND s.renamed = 1.5 AND p = 'u'", exact=("s",))
    assert read(table.path, only=["x", "s.renamed"]).columns == {"x": [4, 5, 6], "s.renamed": [1.5, None, 1.5]}
    assert read(table.path, snapshot=0).columns["x"] == [1, 2, 3]


def test_a_delta_column_that_was_added_is_null_in_old_files(tmp_path):
    table = Delta(tmp_path / "t", day(1))
    table.append(day(2).append_column("new", pa.array(np.arange(60.0))), schema_mode="merge")
    assert_as_the_library(table)
    assert_as_the_library(table, "new IS NULL OR new * 2 > 100")


def test_spark_times_and_vectors_in_a_delta_table(tmp_path):
    vectors = pa.array([{"type": 0, "size": 2, "indices": [1], "values": [4.0]}] * 2, SPARK_VECTOR)
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 1)]
    (tmp_path / "t").mkdir()
    pq.write_table(pa.table({"until": times, "v": vectors}), tmp_path / "t/0.parquet")
    convert_to_deltalake(tmp_path / "t")
    pq.write_table(
        pa.table({"until": times, "v": vectors}),
        tmp_path / "t/0.parquet",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert read(tmp_path / "t", where="until > '2100-01-01'").columns == {"until": times[:1], "v": [[0, 4]]}


def test_iceberg_columns_are_found_by_their_ids(tmp_path):
    rows = nested_rows().append_column("small", pa.array([1, 2, 3], pa.int32()))
    table = Iceberg(tmp_path / "t", rows, ["p"])
    first = table.version
    for change in (
        lambda schema: schema.rename_column("x", "z").delete_column("y").update_column("small", LongType()),
        lambda schema: schema.add_column("x", DoubleType()).add_column("y", DoubleType()),
        lambda schema: schema.rename_column("s.a", "c").add_column(("s", "d"), StringType()).rename_column("p", "q"),
    ):
        with table.table.update_schema() as schema:
            change(schema)
    assert_as_the_library(table, "z > 0 AND s.c = 1.5 AND q = 'u'", exact=("s",), parts=3)
    found = read(table.path)
    assert (found.columns["z"], found.columns["x"], found.columns["y"]) == ([1, 2, 3], [None] * 3, [None] * 3)
    assert found.table["small"].type == pa.int64()
    assert read(table.path, snapshot=first, where="x > 1").columns["y"] == [5, 6]


def test_iceberg_files_without_ids_go_by_the_name_mapping(tmp_path):
    rows = day(1).drop_columns("emb")
    table = Iceberg(tmp_path / "t", rows[:0])
    pq.write_table(rows, tmp_path / "added.parquet")
    table.table.add_files([f"file://{tmp_path}/added.parquet"])
    pyarrow.orc.write_table(day(2).drop_columns("emb"), tmp_path / "added.orc")
    table.add_file(tmp_path / "added.orc", DataFileContent.DATA, "ORC", 60)
    with table.table.update_schema() as schema:
        schema.rename_column("price", "cost")
    assert_as_the_library(table, parts=3, batch_rows=7)
    assert_as_the_library(table, "cost > 0")
    assert read(table.path).table["cost"].null_count == 0


def test_iceberg_deletion_vectors_and_several_delete_files(tmp_path):
    table = Iceberg(tmp_path / "t", day(1))
    table.append(day(2))
    table.delete_positions([1, 59], puffin=True)
    table.delete_positions([2, 59])
    assert_as_the_library(table, parts=3)
    assert len(table.rows()) == 117


def test_an_iceberg_table_has_three_spellings_and_takes_tags(tmp_path, monkeypatch):
    table = Iceberg(tmp_path / "t", day(1))
    first = table.table.metadata_location
    table.table.manage_snapshots().create_tag(table.version, "2026-01-31").commit()
    table.append(day(2))
    for path in (table.path, table.table.metadata_location, table.in_catalog(monkeypatch)):
        assert (len(read(path).table), len(read(path, snapshot="2026-01-31").table)) == (120, 60)
    assert len(read(first).table) == 60


def test_lance_columns_tags_and_bfloat16(tmp_path):
    bits = pa.array([b"\x80\x3f", b"\x00\x40"] * 60, pa.binary(2))
    halves = pa.FixedSizeListArray.from_arrays(pa.ExtensionArray.from_storage(BFloat16Type(), bits), 2)
    table = Lance(tmp_path / "t", day(1).append_column("halves", halves), max_rows_per_file=25)
    table.open().tags.create("first", 1)
    table.open().add_columns({"twice": "price * 2"})
    table.open().alter_columns({"path": "price", "name": "cost"})
    found = read(table.path, where="twice > 0")
    assert found.table.drop_columns("halves").to_pylist() == table.rows("cost > 0").drop_columns("halves").to_pylist()
    assert found.columns["halves"][0] == [1, 2]
    assert "price" in read(table.path, snapshot="first").columns


def test_a_delta_table_behind_a_link(tmp_path):
    table = Delta(tmp_path / "t", day(1), ["country"])
    table.append(day(2))
    table.delete_positions([3])
    Path(tmp_path / "link").symlink_to(table.path)
    assert by_id(read(tmp_path / "link", where="id < 200").table) == by_id(table.rows("id < 200"))
    assert len(open_source([str(tmp_path / "link")], InputOptions(where="id < 200")).fragments) == 3


def test_a_struct_field_does_not_take_the_value_of_a_delta_partition_of_its_name(tmp_path):
    table = Delta(tmp_path / "t", pa.table({"id": [1], "day": [5], "s": [{"a": 1}]}), ["day"])
    table.append(pa.table({"id": [2], "day": [6], "s": [{"a": 1, "day": 9}]}), schema_mode="merge")
    assert [row["s"]["day"] for row in by_id(read(table.path).table)] == [None, 9]


@pytest.fixture(scope="module")
def two_files(tmp_path_factory):
    """A Delta table with the id 2 in one file and 10 in the other."""

    def row(n):
        columns = {"id": [n], "tiny": pa.array([n], pa.int8()), "text": [str(n)], "s": [{"a": n}], "My Col": [n]}
        columns |= {"money": pa.array([Decimal(f"{n}.25")], pa.decimal128(9, 2))}
        columns |= {"single": pa.array([n + 0.1], pa.float32()), "x": [n + 0.5]}
        columns |= {"day": [datetime.date(2020, 1, n)], "seen": [datetime.datetime(2020, 1, n, tzinfo=datetime.UTC)]}
        return pa.table(columns)

    table = Delta(tmp_path_factory.mktemp("lake") / "t", row(2))
    table.append(row(10))
    return table


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("id < 2.5", [2]),
        ("x > 0 AND 2.5 > id", [2]),
        ("id NOT IN (2.5)", [2, 10]),
        ("id < cast(2.5 AS double)", [2]),
        ("s.a < 25e-1", [2]),
        ("tiny < 300", [2, 10]),
        ("money < 2.251", [2]),
        ("single < 2.1", [2]),
        ("text > 5", [10]),
        ("day < timestamp '2020-01-02 12:00:00'", [2]),
    ],
)
def test_no_delta_file_is_ruled_out_by_a_literal_of_another_type(two_files, where, ids):
    assert sorted(read(two_files.path, where=where).columns["id"]) == ids
    assert sorted(two_files.rows(where)["id"].to_pylist()) == ids


@pytest.mark.parametrize(
    "where",
    [
        "id<=2",
        "NOT (id BETWEEN 3 AND 20) AND text IS NOT NULL",
        "text IN ('2', 'it''s') OR x < 2.75",
        "day = date '2020-01-02' and s.a = 2",
        '"My Col" = 2',
        "seen < '2020-01-03T00:00:00Z'",
    ],
)
def test_delta_files_are_ruled_out_by_literals_of_their_columns_types(two_files, where):
    assert len(open_source([two_files.path], InputOptions(where=where)).fragments) == 1
    assert read(two_files.path, where=where).columns["id"] == [2]
