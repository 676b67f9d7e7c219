"""One Flink job that reads a Delta, an Iceberg and a Lance table, while each takes another commit."""

import json

import numpy as np
import pytest

from featpack.pipeline.cli import run_command
from featpack.storage import Output, RowStore
from support.tables import FORMATS, day

pytestmark = pytest.mark.runners


def test_flink_gives_the_local_rows_of_the_pinned_versions(embedded_flink, start, output, gate, tmp_path):
    tables = [format(tmp_path / format.kind, day(1), ["day"]) for format in FORMATS]
    for table in tables:
        for number in (2, 3, 4):
            table.append(day(number))
        table.delete_positions([1, 2, 3])
    versions = [table.version for table in tables]
    shared = {"id": "id", "bits": 4, "num_shards": 4, "where": "price > -1.0"}
    config = tmp_path / "job.yaml"
    config.write_text(json.dumps({"tables": {table.kind: shared | {"input": table.path} for table in tables}}))
    assert run_command(["run", str(config), f"--output={tmp_path}/local"]) == 0

    command = start(embedded_flink, "run", config, f"--output={output}")
    gate.wait(command)
    for table in tables:
        table.append(day(5))
        table.delete("id >= 400")
    gate.open()
    command.finish()
    for table, version in zip(tables, versions, strict=True):
        found, expected = RowStore(output, table.kind), RowStore(tmp_path / "local", table.kind)
        np.testing.assert_array_equal(found.packed(slice(None)), expected.packed(slice(None)))
        ids = table.rows("price > -1.0", version)["id"].to_pylist()
        assert found.take(["id"], slice(None))["id"].to_pylist() == sorted(ids)
        assert Output(output).table(table.kind).entry.runs[0].source["version"] == version
