import os

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from featpack.pipeline import Config, compact, delete, dry_run, run
from featpack.quantization import ConfigError, DataError
from featpack.reader import PackedDataset
from featpack.storage import Output, RowStore, load_fit, pack
from featpack.transforms import WritePacked
from support import tables
from support.editing import FORMATS, HERE, add, assert_whole, contents, ids_of, rows_with, runs_of, three_days
from support.operations import day, featpack, snapshot


@pytest.fixture
def out(tmp_path):
    return three_days(tmp_path)


def assert_latest(output, table):
    store = RowStore(output)
    np.testing.assert_array_equal(store.packed(store.rows_of(table["id"])), load_fit(output).encode(table))


@pytest.mark.parametrize("format", FORMATS)
def test_new_rows_take_the_place_of_older_ones_in_one_commit(tmp_path, format):
    out, new = three_days(tmp_path, format=format), rows_with([305, 900, 101], 7)
    before, config = contents(out), add(out, "fix", new, upsert=True)
    assert contents(out)[:-3] == [row for row in before if row["id"] not in (305, 101)]
    assert_latest(out, new)
    assert sorted(next(iter(PackedDataset(out, batch_size=200)))["id"].tolist()) == sorted({*ids_of(out)})
    assert Output(out).table().entry.runs[-1].upserted_rows == 2
    assert_whole(out)
    files = snapshot(out)
    run(config)
    run(config.replace(run_name=None))
    assert snapshot(out) == files


def test_a_dry_run_tells_what_the_command_does(out, tmp_path):
    pq.write_table(rows_with([*range(100, 140), 200, 900], 7), tmp_path / "fix.parquet")
    words, files = (
        ["run", "--input", tmp_path / "fix.parquet", "--output", out, "--upsert", "--workers", 1],
        snapshot(out),
    )
    foreseen = featpack(*words, "--dry-run")
    assert snapshot(out) == files
    assert foreseen["tables"]["default"] == {
        "rows": 121,
        "added_rows": 42,
        "removed_rows": 41,
        "dropped_runs": ["d1"],
        "shards_replaced": 3,
        "shards_written": 1,
    }
    done = featpack(*words)
    assert (done["rows"], done["run"]["upserted_rows"], done["dropped_runs"]) == (121, 41, ["d1"])
    assert featpack(*words, "--dry-run")["added_rows"] == 0
    assert_whole(out)


@pytest.mark.parametrize("call", [run, dry_run])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("5,6,5", r"fix.csv, line 4 .*, column 'id': the id 5 repeats that of .*fix.csv, line 2"),
        ("5,,6", "line 3 .*, column 'id': --upsert needs an id"),
    ],
)
def test_each_new_row_needs_an_id_of_its_own(tmp_path, call, cells, message):
    (tmp_path / "fix.csv").write_text("id,a\n" + "".join(f"{cell},0.5\n" for cell in cells.split(",")))
    with pytest.raises(DataError, match=message):
        call(Config(input=tmp_path / "fix.csv", output=tmp_path / "out", id="id", upsert=True, **HERE))
    assert not (tmp_path / "out/manifest.json").exists()


def test_an_output_without_ids_is_refused(tmp_path):
    pack(day(1), tmp_path)
    with pytest.raises(ConfigError, match="needs an output with --id"):
        pack(day(2), tmp_path, upsert=True)


def test_a_file_that_is_written_again_is_upserted_again(out):
    for seed in (7, 8, 7):
        add(out, "fix", new := rows_with([100, 100 + seed], seed), upsert=True, run_name=None)
        assert_latest(out, new)
    assert (
        len(ids_of(out)) == 120
        and "featpack delete"
        in Output(out).table().read_quality(Output(out).table().entry.runs[-1]).warnings[-1].message
    )


def test_a_file_that_was_only_touched_does_not_undo_later_upserts(out, tmp_path):
    add(out, "fix", fixed := rows_with([100], 7), upsert=True)
    os.utime(tmp_path / "in/d1.parquet", (0, 0))
    run(Config(input=tmp_path / "in", output=out, upsert=True, **HERE))
    assert_latest(out, fixed)


def test_appended_corrections_are_cured_by_upserting_their_run(out):
    config = add(out, "fix", new := rows_with([100, 200], 7))
    run(config.replace(upsert=True))
    assert_latest(out, new)


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("upsert", [False, True])
def test_a_backfill_leaves_later_upserts_in_force(out, compacted, upsert):
    add(out, "fix", fixed := rows_with([205, 239], 7), upsert=True)
    if compacted:
        compact(out, **HERE)
    add(out, "d2", again := day(9, 41, 200), upsert=upsert, num_shards=3)
    assert runs_of(out) == {"d1": 40, "d2": 39, "d3": 40, "fix": 2}
    assert_latest(out, pa.concat_tables([fixed, again[:5], again[40:]]))
    assert_whole(out)


def test_rows_in_memory_and_in_a_pipeline(out):
    first, second, third = (rows_with([100, 300], seed) for seed in (7, 8, 9))
    for table, runs in (first, 4), (first, 4), (second, 4), (first, 4):
        pack(table, out, upsert=True)
        assert_latest(out, table)
        assert len(runs_of(out)) == runs
    with beam.Pipeline(FnApiRunner()) as pipeline:
        _ = pipeline | beam.Create([third]) | WritePacked(out, upsert=True)
    assert_latest(out, third)
    with pytest.raises(DataError, match="the id 1 repeats"):
        pack(iter([rows_with([1, 1], 7)]), out, upsert=True)
    delete(out, ids=[101], **HERE)
    assert len(ids_of(out)) == 119


@pytest.mark.parametrize("format", tables.FORMATS)
def test_a_table_s_changed_rows(tmp_path, format):
    table, out = format(tmp_path / "t", tables.day(1)), tmp_path / "out"
    config = Config(input=table.path, output=out, id="id", append=True, **HERE)
    run(config)
    table.delete("id = 105")
    table.append(changed := tables.day(2)[:1].set_column(0, "id", pa.array([105])))
    with pytest.raises(DataError, match="--upsert takes in changed rows"):
        run(config)
    run(config.replace(upsert=True))
    assert_latest(out, changed)
    table.append(tables.day(3))
    assert run(config).rows == 120
    assert_whole(out)
