"""An upsert, a delete and a compaction give the same rows on every engine."""

import pyarrow.parquet as pq
import pytest

from featpack.pipeline.cli import run_command
from support.data import ROOT
from support.editing import assert_whole, contents, ids_of
from support.runners.harness import ROWS, Engine, job_words
from support.stores import upload

pytestmark = pytest.mark.runners


@pytest.mark.parametrize("engine", ["prism", "embedded_flink"])
def test_upsert_delete_and_compact(engine, request, start, source, output, tmp_path):
    engine = request.getfixturevalue(engine)
    assert run_command(job_words(source, output)) == 0
    before, fixed = contents(output), [5, 600]
    pq.write_table(
        pq.read_table(source).filter(pq.filters_to_expression([("id", "in", fixed)])), tmp_path / "fix.parquet"
    )
    (tmp_path / "ids.txt").write_text("0\n5\n-1\n")
    upserted = start(engine, "run", f"--input={tmp_path}/fix.parquet", f"--output={output}", "--upsert").finish()
    deleted = start(engine, "delete", output, f"--ids={tmp_path}/ids.txt").finish()
    compacted = start(engine, "compact", output).finish()
    assert (upserted["run"]["upserted_rows"], deleted["not_found"], compacted["shards_written"]) == (2, [-1], 1)
    assert contents(output) == [row for row in before if row["id"] not in (0, *fixed)] + [before[600]]
    assert_whole(output)


def test_a_delete_on_the_dataflow_stand_in(dataflow, start, source, tmp_path):
    output = f"{dataflow.bucket}/edited"
    assert run_command(job_words(upload(source, f"{dataflow.bucket}/edited-input"), output)) == 0
    (tmp_path / "ids.txt").write_text("0\n")
    engine = Engine([ROOT / "configs/runners/dataflow.yaml", *dataflow.flags], dataflow.environment)
    assert start(engine, "delete", output, f"--ids={tmp_path}/ids.txt").finish()["removed_rows"] == 1
    assert ids_of(output) == list(range(1, ROWS))
