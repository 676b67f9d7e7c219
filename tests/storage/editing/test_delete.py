import json
import pickle
import shutil
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.pipeline import Config, compact, delete, run
from featpack.pipeline.cli import run_command
from featpack.quantization import ConfigError, DataError, FeatpackError
from featpack.reader import FeatureStore, PackedDataset, PackedGraph
from featpack.storage import ManifestError, Output, RowStore, pack
from featpack.storage.job import commit
from featpack.storage.tools.describe import describe
from featpack.storage.tools.verify import verify
from support.data import ROOT, normal
from support.editing import (
    FORMATS,
    HERE,
    add,
    assert_whole,
    contents,
    files_with,
    ids_of,
    rows_with,
    runs_of,
    three_days,
)
from support.jobs import command
from support.operations import before_call, day, featpack, interrupt, snapshot


@pytest.fixture
def out(tmp_path):
    return three_days(tmp_path)


def shard_paths(output):
    return [shard.path for shard in Output(output).table().entry.shards]


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_shards_with_those_ids_are_rewritten(tmp_path, format):
    out = three_days(tmp_path, format=format)
    before, paths, reader = contents(out), shard_paths(out), RowStore(out)
    change = delete(out, ids=[205, 999, 100, 206, 205], **HERE)
    assert (change.removed_rows, change.not_found, change.rows) == (3, [999], 117)
    assert (change.shards_replaced, change.shards_written) == (2, 2)
    assert [old == new for old, new in zip(paths, shard_paths(out), strict=True)] == [0, 1, 0, 1, 1, 1]
    assert contents(out) == [row for row in before if row["id"] not in (100, 205, 206)]
    assert runs_of(out) == {"d1": 39, "d2": 38, "d3": 40} and Output(out).manifest.format_version == 2
    assert_whole(out)
    assert reader.take(reader.schema.names).to_pylist() == before
    assert len(list(out.glob("part-*"))) == (6 if "tfrecord" in format else 0)  # What a glob finds is current.
    delete(out, ids=[101, 207], **HERE)
    featpack("clean", out)
    assert_whole(out, [tmp_path / "in"])
    assert Output(out).table().removed_rows(Output(out).table().entry.runs[1])["row"].to_pylist() == [5, 6, 7]


def test_a_dry_run_or_a_repeat_changes_nothing(out):
    before = snapshot(out)
    foreseen = delete(out, ids=[105, 7], dry_run=True)
    assert snapshot(out) == before and foreseen.dry_run
    done = delete(out, ids=[105, 7], **HERE)
    assert (foreseen.tables, foreseen.not_found, foreseen.warnings) == (done.tables, done.not_found, done.warnings)
    manifest = (out / "manifest.json").read_bytes()
    for _ in range(2):
        assert delete(out, ids=[105, 7], **HERE).not_found == [105, 7]
    assert (out / "manifest.json").read_bytes() == manifest and not list(out.rglob("ids.arrow"))


def test_an_open_store_keeps_its_version_until_it_is_refreshed(out):
    store, loaded, dataset = (
        FeatureStore(out),
        FeatureStore(out).share_memory_(),
        PackedDataset(out, shuffle=False, batch_size=200, runs="d1"),
    )
    rows, pickles = store[:], [pickle.dumps(each) for each in (RowStore(out), dataset)]
    delete(out, ids=[100], **HERE)
    add(out, "d4", day(4, 40, 400))
    compact(out, **HERE)
    assert np.array_equal(store.lookup([100]), rows[:1]) and len(pickle.loads(pickles[0])) == 120
    assert next(iter(pickle.loads(pickles[1])))["id"].tolist() == list(range(100, 140))
    for each in store, loaded:
        assert each.refresh() and not each.refresh() and len(each) == 159
        assert np.array_equal(each.lookup([101]), rows[1:2]) and np.array_equal(each[:119], rows[1:])
    assert loaded.is_shared()
    featpack("clean", out)
    with pytest.raises(ManifestError, match="was replaced"):
        pickle.loads(pickles[0])


def test_after_clean_nothing_holds_the_id_or_the_row(tmp_path, monkeypatch):
    out, x = tmp_path / "out", normal(300, 8, seed=1)
    ids, labels = [f"user-{row:04d}" for row in range(300)], ["only-theirs", *["a", "b"] * 150][:300]
    table = pa.table({"id": ids, "label": labels, "emb": [*x.tolist()]})
    bad = pa.table({"id": ["user-0000", "user-0999"], "label": ["a", "a"], "emb": [[1.0], [2.0]]})
    add(
        out,
        "first",
        pa.concat_tables([table, bad]),
        label="label",
        scheme="pca",
        bits=4,
        on_bad_row="skip",
        format="parquet",
    )
    add(out, "fixed", table[:2], upsert=True)
    packed = RowStore(out).packed([298]).tobytes()
    with monkeypatch.context() as patch, pytest.raises(FeatpackError):
        before_call(patch, commit, "_swap", interrupt)
        add(out, "abandoned", table[:1], format="parquet", allow_duplicates=True)
    reader = RowStore(out)
    assert run_command(["report", str(out)]) == 0
    (out / "mine.html").write_text("<title>notes</title>")
    assert Output(out).table().sampled_rows(Output(out).table().read_quality()) == 2

    delete(out, ids=["user-0000"], **HERE)
    assert reader.rows_of(["user-0000"]).tolist() == [298] and files_with(out / ".cache", b"user-0000")
    assert featpack("clean", out)["spared_jobs"] == []

    assert files_with(out, b"user-0000", packed, x[0].tobytes(), b"only-theirs") == []
    assert [path.name for path in out.glob("*.html")] == ["mine.html"]
    assert files_with(out, b"user-0999") == ["rejects.jsonl"]
    assert {row for path in out.rglob("*.parquet") for row in pq.read_table(path)["id"].to_pylist()} == set(ids[1:])
    for path in out.rglob("*summaries.npz"):
        statistics = Output(out).summaries(str(path.relative_to(out)))
        assert "sample" not in statistics.parts and "only-theirs" not in statistics.classes.labels
    assert_whole(out)
    assert run_command(["report", str(out)]) == 0


def test_statistics_say_that_they_still_count_deleted_rows(out, tmp_path, capsys):
    change = delete(out, ids=[100, 200], **HERE)
    assert "d1, d2 had under 10,000 rows" in change.warnings[0] and "only 40 rows" in change.warnings[1]
    add(out, "d4", day(4, 40, 400))
    described = describe(Output(out))
    assert described["removed_rows"] == 2 and any("still count 2 " in text for text in described["warnings"])
    table = Output(out).table()
    assert table.class_means().schema.metadata == {b"featpack.removed_rows": b"2"}
    assert b"featpack_removed_rows" in table.output.read(table.entry.statistics_pb)
    refit = featpack("fit", "--statistics", out, "--output", tmp_path / "refit", "--workers", 1)
    assert any("still count 2 " in text for text in refit["warnings"])
    delete(out, runs=["d1", "d2"], **HERE)
    described, table = describe(Output(out)), Output(out).table()
    assert described["removed_rows"] == 0 and not any("still count" in text for text in described["warnings"])
    assert table.statistics().rows == table.quality()["rows"] == sum(table.class_means()["rows"].to_pylist()) == 80
    assert "d2, d1" in command(capsys, "inspect", out).out


def test_a_large_table_gets_no_warning(tmp_path):
    pack(day(0, 10_000), tmp_path, id="id")
    assert delete(tmp_path, ids=[5], dry_run=True).warnings == []


@pytest.mark.parametrize("compacted", [False, True])
def test_a_dropped_run_stays_away_until_it_is_asked_for(out, tmp_path, compacted):
    before, again = (
        contents(out),
        {"output": out, "id": "id", "label": "label", "num_shards": 2, "append": True, **HERE},
    )
    if compacted:
        compact(out, **HERE)
    change = delete(out, runs="d2", **HERE)
    assert change.tables["default"].dropped_runs == ["d2"] and change.shards_written == 2 * compacted
    assert delete(out, runs="d2", **HERE).removed_rows == 0
    run(Config(input=tmp_path / "in", **again))
    run(Config(input=tmp_path / "in/d2.parquet", run_name="d2", **again))
    assert contents(out) == before[:40] + before[80:]
    assert_whole(out, [tmp_path / "in"])
    (tmp_path / "in/d2.parquet").rename(tmp_path / "d2.parquet")
    assert_whole(out)
    assert_whole(out, [tmp_path / "in"])
    (tmp_path / "d2.parquet").rename(tmp_path / "in/d2.parquet")
    compact(out, **HERE)
    run(Config(input=tmp_path / "in/d2.parquet", run_name="d2", restore_deleted=True, **again))
    assert contents(out) == before and list(runs_of(out)) == ["d1", "d2", "d3"]
    assert Output(out).manifest.format_version == 1


def test_reruns_and_backfills_bring_no_deleted_row_back_unasked(tmp_path):
    out, first = tmp_path / "out", day(1, 40, 100)
    config = add(out, "d1", first, append=False)
    delete(out, ids=[105], **HERE)
    for rerun in config, config.replace(overwrite=True), config.replace(append=True, run_name=None):
        assert run(rerun).rows == 39
    with pytest.raises(DataError, match=r"input of the run d1 again.* such as 105.*--restore-deleted"):
        add(out, "d1", day(2, 40, 100))
    with pytest.raises(DataError, match="input of the run d1 again"):
        add(out, "d1", day(2, 40, 100), run_name="other", upsert=True)
    add(out, "d1", first.take([row for row in range(40) if row != 5]))
    delete(out, ids=[106], **HERE)
    add(out, "d1", first, restore_deleted=True)
    assert ids_of(out) == list(range(100, 140))


@pytest.mark.parametrize("what", [{"ids": [105]}, {"runs": "fix"}])
def test_an_older_version_of_a_deleted_row_does_not_return(out, tmp_path, what):
    add(out, "fix", rows_with([105, 900], 7), upsert=True)
    delete(out, **what, **HERE)
    for options in {}, {"upsert": True, "run_name": None}:
        with pytest.raises(DataError, match=r"input of the run d1 again.* such as 105"):
            add(out, "d1", day(8, 40, 100), **options)
    assert 105 not in ids_of(out)


def test_the_first_job_stays_refused_after_a_backfill_from_an_erased_copy(out, tmp_path):
    delete(out, ids=[100], **HERE)
    add(out, "erased", day(1, 40, 100)[1:], run_name="d1")
    with pytest.raises(DataError, match="such as 100"):
        add(out, "d1", day(1, 40, 100))


def test_a_dropped_run_returns_neither_with_its_touched_file_nor_with_another_run_s_flag(out, tmp_path):
    delete(out, runs="d1", **HERE)
    with pytest.raises(DataError, match="input of the run d1 again"):
        add(out, "d1", day(1, 40, 100))
    pq.write_table(day(4, 40, 400), tmp_path / "in/d4.parquet")
    run(Config(input=tmp_path / "in", output=out, upsert=True, restore_deleted=True, **HERE))
    assert min(ids_of(out)) == 200 and len(ids_of(out)) == 120
    add(out, "d1", day(9, 5, 0))
    assert ids_of(out)[:6] == [0, 1, 2, 3, 4, 200]


def test_an_overwrite_with_input_that_held_deleted_rows_must_ask_for_them(out, tmp_path):
    delete(out, ids=[100], **HERE)
    shutil.copy(tmp_path / "in/d1.parquet", tmp_path / "copy.parquet")
    for source in "in", "copy.parquet":
        with pytest.raises(DataError, match="--overwrite: packing the input of the run d1 again"):
            run(Config(input=tmp_path / source, output=out, overwrite=True, **HERE))
    assert run(Config(input=tmp_path / "in/d2.parquet", output=out, overwrite=True, **HERE)).rows == 40


def test_floats_that_may_have_been_rounded_are_no_ids(tmp_path):
    pack({"id": [2**60, 2**60 + 3, 1], "a": [0.5, 1, 2]}, tmp_path, id="id")
    with pytest.raises(DataError, match="may have been rounded"):
        delete(tmp_path, ids=np.array([2**60 + 3, np.nan]))
    assert (
        delete(tmp_path, ids=np.array([1, np.nan]), dry_run=True).removed_rows
        == delete(tmp_path, ids=1, dry_run=True).removed_rows
        == 1
    )


def test_verify_accepts_a_source_that_has_erased_each_version_of_a_row(out, tmp_path):
    add(out, "fix", fixed := rows_with([100, 101], 7), upsert=True)
    delete(out, ids=[100], **HERE)
    pq.write_table(day(1, 40, 100)[1:], tmp_path / "in/d1.parquet")
    pq.write_table(fixed[1:], tmp_path / "in/fix.parquet")
    assert_whole(out)
    pq.write_table(pa.concat_tables([fixed[1:], day(5, 3)]), tmp_path / "in/fix.parquet")
    assert verify(Output(out), source=[])


def test_verify_accepts_a_source_that_has_erased_the_rows_too_and_no_other(out, tmp_path):
    delete(out, ids=[105], **HERE)
    rows = day(1, 40, 100)
    pq.write_table(pa.concat_tables([rows[:5], rows[6:]]), tmp_path / "in/d1.parquet")
    assert_whole(out)
    pq.write_table(pa.concat_tables([rows[:6], rows[7:]]), tmp_path / "in/d1.parquet")
    assert verify(Output(out), source=[])


def test_a_table_can_lose_all_its_rows_and_gain_others(out):
    assert delete(out, ids=range(400), **HERE).rows == 0
    assert len(FeatureStore(out)) == 0 and runs_of(out) == {"d3": 0} and describe(Output(out))["rows"] == 0
    assert_whole(out)
    add(out, "d4", day(4, 40, 400))
    assert runs_of(out) == {"d4": 40} and Output(out).table().statistics().rows == 40


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("ids.txt", "007\n\nx y\n", []),
        ("ids.csv", "\ufeffid\r\n007\r\nx y\r\n", []),
        ("ids.csv", "user\n007\nx y\n", []),
        ("ids.csv", "when;id\n1;007\n2;x y\n", []),
        ("ids.csv", "when,user\n1,007\n2,x y\n", ["--id", "user"]),
        ("ids.csv", "x y\n007\n", ["--no-header"]),
        ("ids.csv", "To erase\nid,why\n007,asked\nx y,asked\n", ["--skip-rows", 1]),
        ("ids", "007\nx y\n", ["--input-format", "csv", "--no-header"]),
        ("ids.jsonl", '{"id": "007"}\n{"id": "x y"}\n', []),
    ],
)
def test_files_of_ids(tmp_path, name, text, flags):
    pack({"id": ["7", "007", "x y", "z"], "a": [0.5, 1, 2, 3]}, tmp_path / "out", id="id")
    (tmp_path / name).write_text(text)
    result = featpack("delete", tmp_path / "out", "--ids", tmp_path / name, "--dry-run", *flags)
    assert (result["removed_rows"], result["not_found"]) == (2, [])


@pytest.mark.parametrize("as_bytes", [False, True])
def test_uuids(tmp_path, as_bytes):
    keys = [uuid.UUID(int=2**100 + number) for number in range(3)]
    ids = pa.array([key.bytes for key in keys], pa.binary(16)) if as_bytes else list(map(str, keys))
    pack({"id": ids, "a": [0.5, 1, 2]}, tmp_path / "out", id="id")
    (tmp_path / "ids.txt").write_text(f"{keys[0]}\n")
    assert delete(tmp_path / "out", ids=tmp_path / "ids.txt", **HERE).rows == 2
    assert delete(tmp_path / "out", ids=keys[:2], **HERE).not_found == keys[:1]


@pytest.mark.parametrize(
    ("text", "flags", "status", "message"),
    [
        ("x y\nz\n", [], 2, "taken for a header, but it is an id. Pass --no-header"),
        ("a,b\n1,2\n", [], 2, "Name one with --id"),
        ("id\nz\n", ["--run", "d"], 2, "either --ids or --run"),
        (None, ["--run", "e"], 2, "has no run 'e'"),
        (None, ["--run", "*"], 2, "with no run"),
        (None, ["--ids", "absent.txt"], 2, "absent.txt"),
        (None, ["--run", "d", "--wrokers", "2"], 2, "Did you mean '--workers'"),
    ],
)
def test_refusals(tmp_path, text, flags, status, message):
    pack({"id": ["x y", "z"], "a": [0.5, 1]}, tmp_path / "out", id="id", run_name="d")
    if text:
        (tmp_path / "ids.csv").write_text(text)
        flags = ["--ids", tmp_path / "ids.csv", *flags]
    assert message in featpack("delete", tmp_path / "out", "--workers", 1, *flags, status=status)["message"]
    assert ids_of(tmp_path / "out") == ["x y", "z"]


def test_an_id_of_the_wrong_type_is_named(out, tmp_path):
    (tmp_path / "ids.txt").write_text("100\nabc\n")
    with pytest.raises(FeatpackError, match=r"ids.txt, row 1 .* has 'abc'"):
        delete(out, ids=tmp_path / "ids.txt")
    with pytest.raises(ConfigError, match="cannot be looked up by string"):
        delete(out, ids=["100"])


def test_damage_is_not_copied_under_a_new_checksum(out):
    path = out / shard_paths(out)[0]
    content = bytearray(path.read_bytes())
    content[content.index(RowStore(out).packed([3]).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="fails its checksum"):
        delete(out, ids=[100], **HERE)


GRAPH = {"nodes": {"id": "id"}, "edges": {"src": "from", "dst": "to"}}


@pytest.fixture
def graph(tmp_path):
    for name, first, ends in ("old", 0, [(0, 1), (1, 2)]), ("new", 3, [(3, 4), (4, 0), (2, 5)]):
        edges = {"from": [a for a, _ in ends], "to": [b for _, b in ends], "w": np.linspace(0, 1, len(ends))}
        pack({"nodes": day(1, 3, first), "edges": edges}, tmp_path, tables=GRAPH, append=True, run_name=name)
    return tmp_path


@pytest.mark.parametrize(
    ("what", "count", "nodes", "edges"),
    [({"ids": [0]}, 2, [1, 2, 3, 4, 5], [(1, 2), (3, 4), (2, 5)]), ({"runs": "old"}, 2, [3, 4, 5], [(3, 4)])],
)
def test_a_node_goes_only_with_its_edges(graph, what, count, nodes, edges):
    with pytest.raises(ConfigError, match=f"{count} of the edges in the table edges .* --with-edges"):
        delete(graph, **what, **HERE)
    delete(graph, **what, with_edges=True, **HERE)
    assert ids_of(graph, "nodes") == nodes
    assert [(row["from"], row["to"]) for row in contents(graph, "edges")] == edges
    assert_whole(graph, None)
    PackedGraph(graph)


def test_the_first_release_s_tables(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/format-1/output", tmp_path / "out")
    before = {name: contents(out, name) for name in Output(out).manifest.tables}
    normalized = FeatureStore(out, "clip", normalize="quantile")[1:]
    for name in before.keys() - {"edges"}:
        assert delete(out, ids=[before[name][0]["id"]], table=name, with_edges=True, **HERE).tables[name].rows == 39
    compact(out, lean=True, table="clip", **HERE)
    featpack("clean", out)
    for name in before.keys() - {"edges"}:
        assert json.dumps(contents(out, name), default=repr) == json.dumps(before[name][1:], default=repr)
    np.testing.assert_array_equal(FeatureStore(out, "clip", normalize="quantile")[:], normalized)
    assert_whole(out, None)
