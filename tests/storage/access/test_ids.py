"""The id index of tables that grow by appends, and of consecutive ids."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from featpack.pipeline import Config, run
from featpack.pipeline.cli import run_command
from featpack.storage import DuplicateIdError, Output, RowStore, ShardError
from featpack.storage.access import id_build
from featpack.storage.access.index_plan import plan_index
from featpack.storage.base.consecutive import ConsecutiveIds
from featpack.storage.tools.verify import verify
from support.data import write_shards
from support.jobs import pack
from support.page_cache import disk_reads, evict


def append(folder, values, **options):
    """Add a run with these ids, and open the output."""
    columns = {"id": values, "v": np.arange(float(len(values)))}
    if not (folder / "out").exists():
        return pack(folder, columns, id="id", **options)
    source = write_shards(folder / f"in-{len(list(folder.iterdir()))}", columns)
    run(Config(input=source, output=folder / "out", append=True, workers=1, **options))
    return RowStore(folder / "out")


def found(store, values, **options):
    return store.rows_of(values, allow_unknown=True, **options).tolist()


@pytest.fixture
def indexed(monkeypatch):
    """The rows of each hash table that is written."""
    written, write = [], id_build.write_id_table

    def counted(path, spills, layout):
        written.append(layout.rows)
        write(path, spills, layout)

    monkeypatch.setattr(id_build, "write_id_table", counted)
    return written


@pytest.mark.parametrize("kind", [int, str])
def test_an_append_indexes_only_its_own_rows(tmp_path, indexed, kind):
    values = [kind(7 * number) for number in range(90)]
    for start, stop in (0, 40), (40, 80), (80, 90):
        store = append(tmp_path, values[start:stop])
        assert run_command(["clean", str(tmp_path / "out")]) == 0
        assert found(store, values) == [*range(stop), *[-1] * (90 - stop)]
    assert indexed == [range(40), range(40, 80), range(80, 90)]
    assert verify(Output(tmp_path / "out")) == []


@pytest.mark.parametrize("first_run", [[1, 2, 3], [1, 3, 2], ["1", "2", "3"]], ids=["range", "integers", "strings"])
def test_an_id_that_a_later_run_repeats(tmp_path, first_run):
    kind = type(first_run[0])
    before = pickle.dumps(append(tmp_path, first_run))
    append(tmp_path, [kind(9), kind(7)])
    store = append(tmp_path, [kind(8), kind(1), kind(7), kind(1)])
    with pytest.raises(DuplicateIdError, match=r"in rows 0 and 6 \(3 such rows"):
        store.rows_of([kind(9)])
    assert found(store, list(map(kind, [1, 7, 9, 8, 5])), duplicates="latest") == [8, 7, 3, 5, -1]
    assert "in rows 0 and 6" in verify(Output(tmp_path / "out"))[0]
    assert found(pickle.loads(before), [kind(1), kind(7)]) == [0, -1]


def test_a_replaced_run_changes_the_rows_and_repeats_of_later_ones(tmp_path):
    append(tmp_path, [5, 1, 3], run_name="first")
    assert found(append(tmp_path, [20, 10]), [10, 5]) == [4, 0]
    assert found(append(tmp_path, [8, 6], run_name="first"), [10, 5, 6]) == [3, -1, 1]
    with pytest.raises(DuplicateIdError, match="id 10 is a duplicate, in rows 0 and 3"):
        append(tmp_path, [10, 6], run_name="first").rows_of([6])


def test_a_year_of_appends_keeps_few_tables_and_indexes_each_row_a_few_times():
    runs, tables, most = [], {}, 0
    for day in range(365):
        runs.append(SimpleNamespace(rows=10, shards=[SimpleNamespace(rows=10, checksum=str(day), first_id=None)]))
        parts = plan_index(SimpleNamespace(id="id", runs=runs, shards=[run.shards[0] for run in runs])).parts
        assert [shard.checksum for part in parts for shard in part.shards] == list(map(str, range(day + 1)))
        assert all(part.first_row == 10 * int(part.shards[0].checksum) for part in parts)
        tables |= {part.name: part.rows for part in parts}
        most = max(most, len(parts))
    assert most <= 12 and sum(tables.values()) <= 5 * 3650


def test_merged_tables_replace_their_parts_in_the_cache(tmp_path):
    for number in range(4):
        store = append(tmp_path, [10 * number + 5, 10 * number])
        assert found(store, [5, 10 * number]) == [0, 2 * number + 1]
    run_command(["clean", str(tmp_path / "out")])
    assert [path.name for path in tmp_path.glob("out/.cache/*.ids")] == [store.index_name]


@pytest.mark.parametrize("shards", ["arrow", "parquet", "tfrecord"])
def test_consecutive_ids_need_no_index(tmp_path, indexed, shards):
    append(tmp_path, np.arange(-5, 25), format=shards, num_shards=3)
    store = append(tmp_path, np.arange(25, 30))
    assert found(store, [-6, -5, 0, 29, 30, None, -(2**63)]) == [-1, 0, 5, 34, -1, -1, -1]
    assert verify(Output(tmp_path / "out")) == [] and not indexed
    assert found(append(tmp_path, [31, 32]), [29, 30, 32]) == [34, -1, 36]
    assert indexed == [range(35, 37)]


@pytest.mark.parametrize(
    ("values", "unknown"),
    [
        (pa.array([2**63 - 1, 2**63, 2**63 + 1], pa.uint64()), -(2**63)),
        (pa.array([2**64 - 2, 2**64 - 1], pa.uint64()), 0),
        (pa.array([-2, -1, 0], pa.int8()), 2**64 - 1),
    ],
    ids=["across the sign bit", "the largest", "negative"],
)
def test_consecutive_ids_at_the_limits_of_their_type(tmp_path, indexed, values, unknown):
    store = append(tmp_path, values)
    assert found(store, values) == list(range(len(values))) and found(store, [unknown]) == [-1] and not indexed


@pytest.mark.parametrize(
    ("batches", "first"),
    [
        ([[], [4, 5], [], [6]], 4),
        ([[4, 5], [7]], None),
        ([[4, 6], [6]], None),
        ([[4, 6, 5, 7]], None),
        ([[4, None, 6]], None),
        ([[126, 127, -128]], None),
        ([[]], None),
    ],
)
def test_only_ids_that_count_up_by_one_are_consecutive(batches, first):
    consecutive = ConsecutiveIds()
    for batch in batches:
        consecutive.add(pa.array(batch, pa.int8()))
    assert consecutive.first == first


def test_a_wrong_first_id_in_the_manifest_is_found(tmp_path):
    append(tmp_path, [4, 5, 6])
    path = tmp_path / "out/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["tables"]["default"]["runs"][0]["shards"][0]["first_id"] = 5
    path.write_text(json.dumps(manifest))
    with pytest.raises(ShardError, match="does not start with the id 5"):
        RowStore(tmp_path / "out").rows_of([5])
    (fault,) = verify(Output(tmp_path / "out"))
    assert "does not have the consecutive ids from 5" in fault


def test_an_index_built_as_one_file_is_used_and_verified(tmp_path, indexed):
    append(tmp_path, [1007, 1003])
    store, cache = append(tmp_path, [1005]), tmp_path / "out/.cache"
    cache.mkdir()
    store.build_index(path := cache / store.index_name)
    assert found(store, [1005, 1007]) == [2, 0] and indexed == [range(3)]
    path.write_bytes(path.read_bytes().replace(np.int64([1007, 1]).tobytes(), np.int64([1007, 2]).tobytes()))
    (fault,) = verify(Output(tmp_path / "out"))
    assert str(path) in fault


def test_a_cold_lookup_reads_only_its_slots(tmp_path):
    values = 3 * np.arange(400_000)
    append(tmp_path, values).rows_of([0])
    evict(tmp_path, "*.ids")
    store = RowStore(tmp_path / "out")
    with disk_reads() as reads:
        assert found(store, values[::2000]) == list(range(0, 400_000, 2000))
    assert 150 < reads.pages < 250


def test_no_ids_of_another_type_find_no_string_ids(tmp_path):
    store = pack(tmp_path, {"id": ["a", "b"], "x": [1.0, 2]}, id="id")
    assert store.rows_of(np.zeros(0, np.int64)).shape == (0,)
