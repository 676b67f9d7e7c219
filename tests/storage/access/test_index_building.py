"""Building the id index through spill files, in several processes, and what it leaves in the cache."""

import multiprocessing
import os
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from featpack.pipeline.cli import run_command
from featpack.storage import Output, RowStore, ShardError
from featpack.storage.access import id_build, id_keys, id_spill
from featpack.storage.access.ids import IdIndex
from featpack.storage.access.index_plan import IndexPart, IndexPlan
from featpack.storage.output.manifest import Shard
from featpack.storage.tools.verify import verify
from support.jobs import pack

SHARDS, IDS = 6, 7 * np.arange(600)


def shrink(patch, spill_rows=100):
    patch.setattr(id_build, "_SPILL_ROWS", spill_rows)
    patch.setattr(id_spill, "_SEGMENT_ROWS", 16)
    patch.setattr(id_spill, "_REGION_SLOTS", 4)


def index_of(runs, kind, folder):
    """One table for each run, which is a list of shards' ids."""
    parts, values, rows = [], {}, 0
    for run in runs:
        shards = []
        for ids in run:
            values[path := str(len(values))] = pa.array(ids, kind)
            shards.append(Shard(path=path, rows=len(ids), bytes=0, checksum="", tag=""))
        parts.append(IndexPart(f"{len(parts)}.ids", rows, shards))
        rows += parts[-1].rows

    def obtain(name, write):
        write(folder / name)
        return folder / name

    return IdIndex.open(IndexPlan(range(0), parts), kind, lambda shard: [values[shard.path]], obtain)


@pytest.mark.parametrize("ids", ["integers", "strings", "strings with equal hashes"])
@given(st.lists(st.lists(st.lists(st.none() | st.integers(0, 150), max_size=40), min_size=1, max_size=4), max_size=3))
def test_many_small_regions_find_what_a_dict_does(tmp_path_factory, ids, runs):
    """With four slots in a region, probes often run into the next, and from the last into the first."""
    kind = pa.int64() if ids == "integers" else pa.string()
    wanted = list(range(151)) if ids == "integers" else [str(number) * (number % 3 + 1) for number in range(150)] + [""]
    runs = [[[None if value is None else wanted[value] for value in shard] for shard in run] for run in runs]
    last, repeats = {}, []
    for row, value in enumerate(value for run in runs for shard in run for value in shard):
        if value is not None:
            repeats += [[last[value], row]] if value in last else []
            last[value] = row
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, 30)
        if ids == "strings with equal hashes":
            patch.setattr(id_keys, "_hash_strings", lambda offsets, data: np.diff(offsets))
        index = index_of(runs, kind, tmp_path_factory.mktemp("index"))
        assert index.find(pa.array(wanted, kind)).tolist() == [last.get(value, -1) for value in wanted]
    assert (index.repeats, index.first_repeat) == (len(repeats), repeats[0] if repeats else [0, 0])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    pack(folder, {"id": IDS, "v": IDS / 2}, id="id", num_shards=SHARDS)
    return folder / "out"


@pytest.fixture
def output(original, tmp_path, monkeypatch):
    shrink(monkeypatch)
    return shutil.copytree(original, tmp_path / "out")


def cached(output):
    return sorted(path.suffix for path in output.glob(".cache/*"))


def finds_all(output):
    return RowStore(output).rows_of(IDS).tolist() == list(range(len(IDS)))


def test_opening_and_reading_by_position_build_nothing(output):
    store = RowStore(output)
    assert store.take(["id"], [5])["id"].to_pylist() == [35] and store.decode([5]).shape == (1, 1)
    assert cached(output) == []


def test_processes_divide_the_shards_between_them(output, tmp_path, monkeypatch):
    RowStore(output).build_index(tmp_path / "alone")
    context, read_ids, log = multiprocessing.get_context("fork"), RowStore._ids, tmp_path / "log"
    all_reading = context.Barrier(3)

    def logged(store, shard):
        with log.open("a") as file:
            file.write(f"{os.getpid()} {shard.path}\n")
        all_reading.wait(60)
        return read_ids(store, shard)

    monkeypatch.setattr(RowStore, "_ids", logged)
    processes = [context.Process(target=lambda: os._exit(not finds_all(output))) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    pids, shards = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert list(Counter(pids).values()) == [2] * 3 and len(set(shards)) == SHARDS
    assert cached(output) == [".ids"] and verify(Output(output)) == []
    assert next(output.glob(".cache/*.ids")).read_bytes() == (tmp_path / "alone").read_bytes()


def test_a_failed_build_goes_on_from_its_whole_spill_files(output, monkeypatch):
    path = output / RowStore(output).shards[4].path
    content, read, read_ids = path.read_bytes(), [], RowStore._ids
    path.write_bytes(content.replace(IDS[400:402].tobytes(), bytes(16)))
    with pytest.raises(ShardError, match="checksum"):
        finds_all(output)
    assert cached(output) == [".keys"] * 4
    path.write_bytes(content)
    (cut,) = output.glob(".cache/*-100.keys")
    cut.write_bytes(cut.read_bytes()[:-8])
    monkeypatch.setattr(
        RowStore, "_ids", lambda store, shard: read.append(store.shards.index(shard)) or read_ids(store, shard)
    )
    assert finds_all(output) and read == [1, 4, 5] and cached(output) == [".ids"]


def test_a_new_index_removes_the_files_of_runs_that_are_gone(output, tmp_path):
    before = RowStore(output)
    assert before.rows_of([7]) == 1
    (old,) = output.glob(".cache/*.ids")
    for name in f"{old.name}.lock", f"{old.stem}-0.keys", f"{'0' * 16}.ids.tmp", "mine.lock":
        (old.parent / name).touch()
    for path in old.parent.iterdir():
        os.utime(path, (0, 0))
    store = pack(tmp_path, {"id": [5, 3], "v": [0.0, 1]}, id="id", overwrite=True)
    assert store.rows_of([3]) == 1 and before.rows_of([14]) == 2
    assert {path.name for path in old.parent.iterdir()} == {store.index_name, "mine.lock"}


def test_clean_removes_the_locks_that_nobody_holds(output):
    assert finds_all(output)
    idle, held = (output / ".cache" / f"{digit * 16}.ids.lock" for digit in "01")
    idle.touch()
    with FileLock(held):
        assert run_command(["clean", str(output), "--dry-run"]) == 0 and idle.exists()
        assert run_command(["clean", str(output)]) == 0
        assert held.exists() and cached(output) == [".ids", ".lock"]
