"""`verify --source` compares every column, and no cached file can mislead a reader unnoticed."""

import shutil
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.pipeline import Config, run
from featpack.storage import Output, RowStore, ShardError
from featpack.storage.access.shapes import table_shapes
from featpack.storage.tools.verify import verify
from support.data import normal, write_shards
from support.inputs import put
from support.jobs import command, pack

NAN = float("nan")
FORMATS = ["arrow", "parquet", "tfrecord"]
# Three rows' values, a value that differs from the last, and their type.
EXAMPLE_COLUMNS = {
    "label": ([0, None, 1], 0, pa.int64()),
    "text": (["", None, "a"], "b", pa.string()),
    "blank": (["a", "", None], "", pa.string()),
    "blob": ([b"\xff", None, b"a"], None, pa.binary()),
    "flag": ([True, None, False], True, pa.bool_()),
    "weight": ([NAN, None, NAN], None, pa.float32()),
    "time": ([1, None, 2**62], 2**62 + 1, pa.timestamp("ns")),
    "scores": ([[NAN], None, []], None, pa.list_(pa.float32())),
    "tags": ([[], None, ["a", "b"]], ["a"], pa.list_(pa.string())),
}
ARROW_COLUMNS = {
    "price": ([Decimal("1.5"), None, Decimal("2.5")], Decimal("2.6"), pa.decimal128(5, 1)),
    "far": ([1, None, 2**60], 2**60 + 1, pa.timestamp("ms")),
    "pair": ([[NAN, 1], [None, 2], [NAN, 3]], [NAN, 4], pa.list_(pa.float64(), 2)),
    "user": ([{"f": NAN}, None, {"f": NAN, "n": 1}], {"f": NAN}, pa.struct({"f": pa.float64(), "n": pa.int8()})),
    "counts": ([[("a", NAN)], None, [("b", NAN)]], [("c", NAN)], pa.map_(pa.string(), pa.float64())),
}
WORDS = pa.map_(pa.int32(), pa.float32())


def job(**options):
    return run(Config(workers=1, **options))


def faults(output, *source, **options):
    return "\n".join(verify(Output(output), source=list(map(str, source)), **options))


@pytest.mark.parametrize("shards", FORMATS)
def test_a_change_in_any_column_is_found(tmp_path, shards):
    cases = EXAMPLE_COLUMNS | ({} if shards == "tfrecord" else ARROW_COLUMNS)
    kept = list(cases)
    cases |= {"id": ([7, 8, 9], 10, pa.int64()), "v": ([0, 1, 2], 1, pa.float32())}
    cases["words"] = ([[(1, 0.5)], None, [(2, 4.0)]], [(2, 0.5)], WORDS)
    columns = {name: pa.array(values, kind) for name, (values, _, kind) in cases.items()}
    store = pack(tmp_path, columns, [1, 2], id="id", label="label", keep=kept, sparse="words", format=shards)
    store.packed(slice(None))
    assert faults(tmp_path / "out") == ""
    changes = [*cases.items(), ("words", (cases["words"][0], [(1, 4.0)], WORDS))]
    for name, (values, other, kind) in changes:
        write_shards(tmp_path / "in", columns | {name: pa.array([*values[:2], other], kind)}, [1, 2])
        found = faults(tmp_path / "out")
        assert f"part-1.parquet, row 1 (counting from 0), column {name!r}" in found and "row 2 of the output" in found


def test_flipped_labels_fail_the_command_with_both_values(capsys, tmp_path):
    pack(tmp_path, {"y": ["cat", "dog"], "v": [0.0, 1]}, label="y")
    other = write_shards(tmp_path / "other", {"y": ["dog", "cat"], "v": [0.0, 1]})
    outcome = command(capsys, "verify", tmp_path / "out", "--source", other)
    assert outcome.status == 3
    assert """column 'y': the source has "dog", but row 0 of the output has "cat".""" in outcome.err


def test_the_ends_of_edges_are_compared(tmp_path):
    nodes = write_shards(tmp_path / "nodes", {"id": [1, 2], "v": [0.0, 1]})
    edges = write_shards(tmp_path / "edges", {"a": [1, 2], "b": [2, 1]})
    tables = {"nodes": {"input": nodes, "id": "id"}, "edges": {"input": edges, "src": "a", "dst": "b"}}
    job(output=tmp_path / "out", tables=tables)
    assert faults(tmp_path / "out") == ""
    write_shards(edges, {"a": [1, 2], "b": [2, 2]})
    assert "column 'b': the source has 2, but row 1 of the output has 1" in faults(tmp_path / "out")


def test_side_files_are_those_that_the_job_read_wherever_verify_runs(capsys, tmp_path, monkeypatch):
    for folder in ("job", "elsewhere"):
        put(tmp_path / folder / "ids.txt", "a\nb\nc\n")
        np.save(tmp_path / folder / "y.npy", [0, 1, 0])
    np.save(tmp_path / "job/x.npy", normal(3, 2))
    monkeypatch.chdir(tmp_path / "job")
    job(input="x.npy", id_file="ids.txt", label_file="y.npy", output=(output := tmp_path / "out"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert faults(output) == ""
    np.save(tmp_path / "job/y.npy", [0, 1, 1])
    assert "row 2 (counting from 0), column 'label'" in faults(output)
    assert command(capsys, "verify", output, "--source", "--label-file", "y.npy").status == 0
    put(tmp_path / "job/ids.txt", "a\nB\nc\n")
    assert "row 1 (counting from 0), column 'id'" in faults(output, tmp_path / "job/x.npy")
    (tmp_path / "job/ids.txt").unlink()
    assert "Give its place with --id-file" in faults(output)
    assert faults(output, id_file="ids.txt", label_file="y.npy") == ""
    assert command(capsys, "verify", output, "--id-file", "ids.txt").status == 2


def test_each_appended_run_is_read_with_its_options_and_in_its_place(tmp_path):
    days, output = tmp_path / "days", tmp_path / "out"
    late = put(days / "2.csv", "id,y,v\n3,a,0.5\n4,b,oops\n5,a,2.5\n")
    job(input=late, output=output, id="id", label="y", on_bad_row="skip", max_bad_share=0.5, append=True)
    job(input=put(days / "1.csv", "id:y:v\n1:a:0.5\n2:b:1.5\n"), output=output, delimiter=":", append=True)
    copy = shutil.copytree(days, tmp_path / "copy")
    assert faults(output) == faults(output, days) == faults(output, copy) == ""
    put(copy / "1.csv", "id:y:v\n1:a:0.5\n2:a:1.5\n")
    assert "copy/1.csv, line 3" in faults(output, copy) and "row 3 of the output" in faults(output, copy)
    joined = put(tmp_path / "all.csv", "id:y:v\n3:a:0.5\n4:b:oops\n5:a:2.5\n1:a:0.5\n2:b:1.5\n")
    assert faults(output, joined) == ""
    late.unlink()
    assert "2.csv, which the job read, is absent" in faults(output)


def test_a_run_of_floats_after_one_of_bfloat16(tmp_path):
    x = np.float32([0.5, 1.5, -2])
    pack(tmp_path, {"v": (x.view(np.uint32) >> 16).astype(np.uint16)}, bfloat16="v")
    job(input=write_shards(tmp_path / "floats", {"v": x}), output=tmp_path / "out", append=True)
    assert faults(tmp_path / "out") == ""


def test_skipped_rows_are_the_jobs_and_are_said(capsys, tmp_path):
    text = "y,v,w,dropped\na,0.5,0.5,0.5\nb,1.5,oops,0.5\nc,2.5,0.5,oops\nd,3.5,0.5,0.5\n"
    source, output = put(tmp_path / "a.csv", text), tmp_path / "out"
    job(input=source, output=output, label="y", drop="dropped", on_bad_row="skip", max_bad_share=0.5)
    outcome = command(capsys, "verify", output, "--source")
    assert (outcome.status, "skipped 1 bad rows" in outcome.out) == (0, True), outcome.err
    put(source, text.replace("d,3", "e,3"))
    assert "line 5 (row 3, counting from 0), column 'y'" in faults(output)
    put(source, text + "e,oops,0.5,0.5\n")
    assert "has 2 bad rows, but the job skipped only 1" in faults(output)


def test_a_folder_is_read_again_as_the_job_read_it(tmp_path):
    put(tmp_path / "in/day=07/hour/1.csv", "v\n0.5\n1.5\n")
    put(tmp_path / "in/notes.txt", "Exported on Monday\n")
    late = put(tmp_path / "in/day=07/hour/2.csv", "")
    job(input=tmp_path / "in", output=tmp_path / "out")
    assert faults(tmp_path / "out") == ""
    put(late, "v\n2.5\n")
    assert "more rows" in faults(tmp_path / "out")


IDS, LABELS = np.arange(1000, 1080, 2), np.arange(5000, 5040)


def numbered(folder, shards):
    pack(folder, {"id": IDS, "y": LABELS, "v": normal(40, 1)[:, 0]}, id="id", label="y", format=shards)
    return folder / "out"


def swap_first_two(path, values):
    content = path.read_bytes()
    assert values[:2].tobytes() in content
    path.write_bytes(content.replace(values[:2].tobytes(), values[1::-1].tobytes()))
    return content


@pytest.mark.parametrize("shards", FORMATS)
def test_verify_finds_and_removes_a_damaged_index(capsys, tmp_path, shards):
    output = numbered(tmp_path, shards)
    assert verify(Output(output)) == [] and not (output / ".cache").exists()
    assert RowStore(output).rows_of([1000]) == 0 and verify(Output(output)) == []
    (index,) = output.glob(".cache/*.ids")
    index.write_bytes(index.read_bytes().replace(np.int64([1000, 1]).tobytes(), np.int64([1000, 2]).tobytes()))
    assert RowStore(output).rows_of([1000]) == 1
    outcome = command(capsys, "verify", output, "--allow-duplicates")
    assert (outcome.status, f"{index}, the cached id index, is damaged" in outcome.err) == (3, True)
    assert RowStore(output).rows_of([1000]) == 0 and verify(Output(output)) == []


@pytest.mark.parametrize("shards", ["parquet", "tfrecord"])
@pytest.mark.parametrize("values", [IDS, LABELS], ids=["id", "label"])
def test_a_damaged_copy_is_found_and_never_enters_the_index(tmp_path, shards, values):
    output = numbered(tmp_path, shards)
    whole = RowStore(output).take(["id", "y"]).to_pydict()
    (copy,) = output.glob(".cache/*.shard")
    swap_first_two(copy, values)
    assert RowStore(output).rows_of(IDS).tolist() == list(range(40))
    (fault,) = verify(Output(output))
    assert f"{copy}, the cached copy of" in fault
    assert RowStore(output).take(["id", "y"]).to_pydict() == whole


def test_no_index_is_built_from_a_damaged_shard(tmp_path):
    output = numbered(tmp_path, "arrow")
    (shard,) = output.rglob("part-*.arrow")
    original = swap_first_two(shard, IDS)
    with pytest.raises(ShardError, match="fails its checksum"):
        RowStore(output).rows_of([1000])
    opened_before_the_repair = RowStore(output)
    opened_before_the_repair.packed([0])
    put(tmp_path / "restored", original).replace(shard)
    assert opened_before_the_repair.rows_of([1000]) == RowStore(output).rows_of([1000]) == 0


def test_no_index_is_built_from_a_damaged_parquet_page(tmp_path):
    output = numbered(tmp_path, "parquet")
    (shard,) = output.rglob("part-*.parquet")
    content = bytearray(shard.read_bytes())
    content[pq.read_metadata(shard).row_group(0).column(0).data_page_offset - 9] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ShardError):
        RowStore(output).rows_of([1000])
    assert not list(output.glob(".cache/*.ids"))


def test_damaged_cached_shapes_are_built_again(tmp_path):
    table = Output(output := numbered(tmp_path, "parquet")).table()
    table.entry.runs[0].null_columns = None  # As in the first release.
    assert table_shapes(table, ["y"]) == {"y": []}
    (shapes,) = output.glob(".cache/*.shapes")
    shapes.write_bytes(shapes.read_bytes().replace(b'"y"', b'"z"'))
    assert table_shapes(table, ["y"]) == {"y": []}
