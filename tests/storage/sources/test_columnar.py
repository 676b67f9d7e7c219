import errno
import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from featpack.quantization import ConfigError, DataError
from featpack.storage.filesystems import files
from featpack.storage.sources import InputOptions, Roles, open_source
from support.data import normal, vectors
from support.inputs import SPARK_VECTOR, put, read

X = normal(130, 3)


def parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def ipc(path, columns, opener=pa.ipc.new_file, rows=None):
    table = pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    with opener(path, table.schema) as writer:
        writer.write_table(table, rows)
    return path


def test_a_spark_folder(tmp_path):
    for value, folder in enumerate(["day=07/c=a%2Fb", "day=10/c=__HIVE_DEFAULT_PARTITION__", "day=9/_c=x"]):
        parquet(tmp_path / folder / "part-0000.c000", {"a": [float(value)]})
    parquet(tmp_path / "day=07/empty.parquet", {"a": pa.array([], pa.string())})
    parquet(tmp_path / "_temporary/0/part-1.parquet", {"a": [9.0]})
    parquet(tmp_path / "_old.parquet", {"a": [9.0]})
    for name in ("_SUCCESS", "day=9/.part-0.crc", "README.md", "notes.txt", "day=9_$folder$"):
        put(tmp_path / name, "x")
    put(tmp_path / "day=9/000000_0", "")
    got = read(tmp_path)
    assert got.columns == {"a": [0, 2, 1], "day": ["07", "9", "10"], "c": ["a/b", None, None], "_c": [None, "x", None]}
    assert [name in " ".join(got.notes) for name in ("_old", "notes.txt", "000000_0", "part-1")] == [1, 1, 1, 0]
    assert read(tmp_path / "day=07").columns == {"a": [0], "day": ["07"], "c": ["a/b"]}
    assert read(tmp_path / "day=?/**/part*").columns["a"] == [2]
    assert read(tmp_path / "*").columns == got.columns


def test_nothing_that_could_be_data_is_skipped_in_silence(tmp_path):
    parquet(tmp_path / "a.parquet", {"a": [1.0]})
    other = put(tmp_path / "b.csv", "a\n2\n")
    with pytest.raises(ConfigError, match=r"mixes formats.*a\.parquet.*b\.csv"):
        read(tmp_path)
    assert read([tmp_path / "a.parquet", other]).columns == {"a": [1, 2]}
    other.rename(tmp_path / "part-1")
    with pytest.raises(DataError, match=r"part-1: .*--input-format"):
        read(tmp_path)
    assert read(tmp_path / "part-1", input_format="csv").columns == {"a": [2]}


@pytest.mark.parametrize(
    ("kind", "log"), [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/x"), ("Iceberg", "metadata/v1.metadata.json")]
)
def test_a_folder_in_or_above_a_table_is_refused_and_a_list_of_its_files_is_not(tmp_path, kind, log):
    table = tmp_path / "lake/t"
    put(table / log, "{}")
    paths = [parquet(table / f"data/day=1/{i}.parquet", {"a": [float(i)]}) for i in range(3)]
    for folder in (table.parent, table / "data/day=1", *[table] * (kind == "Hudi")):
        with pytest.raises(ConfigError, match=f"{kind} table.*@FILE"):
            read(folder)
    listed = put(tmp_path / "list.txt", f"file:{paths[2]}\r\n\nlake/t/data/day=1/1.parquet\n")
    assert read(f"@{listed}").columns == read(paths[1:]).columns == {"a": [1, 2], "day": ["1", "1"]}
    assert kind in read(table / "data/*/*.parquet").notes[0]


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (pa.array([1], pa.float32()), pa.array([0.1]), pa.float64()),
        (pa.array([1], pa.uint32()), pa.array([-1], pa.int8()), pa.int64()),
        (pa.array([1], pa.uint64()), pa.array([-1]), pa.int64()),
        (pa.array([1]), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.nulls(1), pa.array([0.5]), pa.float64()),
        (pa.array([None], pa.float64()), pa.array([2**60 + 1]), pa.int64()),
        (pa.array([None], pa.string()), pa.array([[0.5]]), pa.list_(pa.float64())),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), pa.large_string()),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("10.25")]), pa.decimal128(4, 2)),
        (pa.array([[1]], pa.list_(pa.float32(), 1)), pa.array([[0.1]], pa.large_list(pa.float64())), None),
        (pa.array([[]]), pa.array([["a"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))), pa.list_(pa.string())),
        (pa.array([{"p": 1, "q": "a"}]), pa.array([{"q": "b", "p": 2}]), None),
    ],
)
def test_shards_unify_by_name(tmp_path, first, second, kind):
    parquet(tmp_path / "1.parquet", {"n": [1], "a": first})
    parquet(tmp_path / "2.parquet", pa.table([second, [2]], pa.schema([("a", second.type, False), ("n", pa.int8())])))
    got = read(tmp_path)
    assert got.columns == {"n": [1, 2], "a": first.to_pylist() + second.to_pylist()}
    assert kind in (None, got.table["a"].type)


@pytest.mark.parametrize(
    ("first", "second", "roles"),
    [([1.0], ["x"], {}), ([1.0], [[1.0]], {}), ([2**60], [0.5], {"id": "a"}), ([1], [0.5], {"features": ("b",)})],
)
def test_a_conflict_names_both_files(tmp_path, first, second, roles):
    parquet(tmp_path / "1.parquet", {"a": first, "b": [1.0]})
    parquet(tmp_path / "2.parquet", {"a": second, "b": [1.0]})
    with pytest.raises(DataError, match=r"'a' holds .*1\.parquet, but .*2\.parquet"):
        open_source([str(tmp_path)], InputOptions()).survey(Roles(**roles))
    assert read(tmp_path, dropped=("a",), only=["b"]).columns == {"b": [1, 1]}


def test_a_value_that_the_common_type_cannot_hold_is_an_error(tmp_path):
    parquet(tmp_path / "1.parquet", {"a": pa.array([2**63], pa.uint64())})
    parquet(tmp_path / "2.parquet", {"a": [-1]})
    with pytest.raises(DataError, match=r"1\.parquet: the column 'a'"):
        read(tmp_path)


def test_an_absent_column_is_null_and_a_repeated_one_an_error(tmp_path):
    parquet(tmp_path / "1.parquet", {"a": [1.0, 2.0]})
    parquet(tmp_path / "2.parquet", {"b": [3.0]})
    got = read(tmp_path, only=["b"])
    assert got.columns == {"b": [None, None, 3]} and "1 of 2 files" in got.notes[0]
    with pytest.raises(DataError, match="duplicate column names: 'a'"):
        read(parquet(tmp_path / "3.parquet", pa.table([[1], [2]], ["a", "a"])))


def test_struct_fields_go_by_dotted_name(tmp_path):
    rows = [{"age": 1.5, "at": {"x": 2, "y": 3}}, None]
    path = parquet(tmp_path / "a.parquet", {"user": rows, "a.b": [1.0, 2.0]})
    assert read(path).columns == {"user.age": [1.5, None], "user.at": [rows[0]["at"], None], "a.b": [1, 2]}
    assert read(path, features=("user.at.y",), only=["user.at.y"]).columns == {"user.at.y": [3, None]}
    assert read(path, features=("a.b",)).columns["user"] == read(path, exact=("user",)).columns["user"] == rows


def spark(*rows):
    return pa.array([row and dict(zip(SPARK_VECTOR.names, row, strict=True)) for row in rows], SPARK_VECTOR)


def test_spark_vectors(tmp_path):
    column = spark(None, (0, 3, [2], [5]), (1, None, None, [1, 2, 3]), (0, 3, [], []))
    path = parquet(tmp_path / "a.parquet", {"v": column})
    for batch_rows in (1, 9):
        got = read(path, batch_rows=batch_rows)
        assert (got.columns["v"], got.table["v"].type.list_size) == ([None, [0, 0, 5], [1, 2, 3], [0, 0, 0]], 3)
    assert read(path, sparse=("v",)).columns["v"] == column.to_pylist()
    with pytest.raises(DataError, match="--sparse v"):
        read(parquet(path, {"v": spark((0, 2**30, [2], [5]))}))


@pytest.mark.parametrize(
    "row",
    [(0, 2, [2], [1]), (0, 2, [-1], [1]), (0, 2**30, [], []), (0, 2, [0], []), (0, 2, [1, 1], [1, 2]), (5, 2, [], [])],
)
def test_a_bad_spark_vector_is_a_bad_row(tmp_path, row):
    got = read(parquet(tmp_path / "a.parquet", {"v": spark((1, None, None, [1, 2]), row, (0, 2, [1], [3]))}))
    assert got.columns["v"] == [[1, 2], None, [0, 3]]
    assert len(got.problems) == 1 and "row 1 " in got.problems[0]


@pytest.mark.parametrize("write", [parquet, ipc])
def test_null_and_sliced_fixed_size_vectors(tmp_path, write):
    column = pa.array([[0, 0], [1, 2], None, [3, 4]], pa.list_(pa.float32(), 2))[1:]
    table = pa.table({"v": column, "t": pa.array([1, 2, 3], pa.timestamp("s", "Asia/Tokyo"))})
    assert read(write(tmp_path / "a", table), batch_rows=1).table.to_pylist() == table.to_pylist()


@pytest.mark.parametrize("parts", [1, 4, 500])
@pytest.mark.parametrize(
    "write",
    [
        parquet,
        lambda path, table: parquet(path, table, row_group_size=60),
        ipc,
        lambda path, table: ipc(path, table, rows=60),
        lambda path, table: ipc(path, table, pa.ipc.new_stream, 60),
        lambda path, table: pyarrow.feather.write_feather(pa.table(table), path, chunksize=60),
    ],
)
def test_any_cut_gives_the_same_rows(tmp_path, write, parts):
    column = spark(*[(1, None, None, [0] * (2 if row == 100 else 1)) for row in range(len(X))])
    write(tmp_path / "data", {"x": vectors(X), "v": column})
    got = read(tmp_path, parts=parts)
    assert np.array_equal(got.matrix(), X)
    assert "data, row 100 " in got.problems[0]


@pytest.mark.parametrize("write", [parquet, ipc, lambda path, table: ipc(path, table, pa.ipc.new_stream, 60)])
@pytest.mark.parametrize("lost", [8, 300])
def test_a_cut_file_is_an_error(tmp_path, write, lost):
    path = write(tmp_path / "data", {"x": vectors(X)})
    with pytest.raises(DataError, match=r"data.* cut short"):
        read(put(path, path.read_bytes()[:-lost]))


def test_offsets_from_an_arrow_file_are_not_trusted(tmp_path):
    path = ipc(tmp_path / "a", {"x": vectors(X)})
    offsets = np.arange(0, 12, 3, np.int32).tobytes()
    with pytest.raises(DataError, match="corrupt"):
        read(put(path, path.read_bytes().replace(offsets, offsets[:8] + b"\0\0\0\x70" + offsets[12:])))


def test_a_changed_file_is_an_error_and_a_failing_disk_is_left_to_the_runner(tmp_path, monkeypatch):
    path = parquet(tmp_path / "a.parquet", {"a": [1.0]})
    source = open_source([str(path)], InputOptions())
    survey = source.survey(Roles())

    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "try again")

    monkeypatch.setattr(files.LocalFileSystem, "open", lambda *_: pa.PythonFile(Failing(path.read_bytes()), "r"))
    with pytest.raises(OSError, match="try again"):
        list(source.read(survey.pieces[0], survey.schema, 10))
    parquet(path, {"a": [1.0, 2.0]})
    with pytest.raises(DataError, match="changed while the job ran"):
        list(source.read(survey.pieces[0], survey.schema, 10))


def test_a_saved_hugging_face_data_set(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-1f2e.arrow"):
        ipc(tmp_path / name, {"x": vectors(X)}, pa.ipc.new_stream)
    put(tmp_path / "state.json", json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    put(tmp_path / "dataset_info.json", '{"features": {}}')
    assert np.array_equal(read(tmp_path).matrix(), X)
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(DataError, match=r"state.json lists it"):
        read(tmp_path)


@pytest.mark.parametrize("write", [parquet, ipc])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_tensor_columns_are_vectors_in_logical_order(tmp_path, write, axes):
    tensors = normal(5, 24).reshape(5, 2, 3, 4).transpose(axes)
    path = write(tmp_path / "a", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    assert np.array_equal(read(path, batch_rows=2).matrix(), tensors.reshape(5, -1))


def test_views_and_run_ends_become_plain_types(tmp_path):
    columns = {
        "s": pa.array(["a", None], pa.string_view()),
        "v": pa.ListViewArray.from_arrays([1, 0], [2, 1], [1.0, 2.0, 3.0]),
        "r": pa.RunEndEncodedArray.from_arrays([2], [7]),
    }
    got = read(ipc(tmp_path / "a", columns))
    assert got.table.equals(pa.table({"s": ["a", None], "v": [[2.0, 3.0], [1.0]], "r": [7, 7]}))


def test_bfloat16_where_declared(tmp_path):
    bits = pa.array([0x3FC0, 0xC000, None], pa.uint16())
    columns = {
        "a": bits,
        "b": bits.view(pa.binary(2)),
        "v": pa.FixedSizeListArray.from_arrays(bits.view(pa.int16()), 1),
    }
    path = ipc(tmp_path / "a", columns | {"f": [1.0] * 3})
    got = read(path, bfloat16="a,b,v").columns
    assert got["a"] == got["b"] == [1.5, -2, None] and got["v"] == [[1.5], [-2], [None]]
    with pytest.raises(ConfigError, match="'f' holds double"):
        read(path, bfloat16="f")
