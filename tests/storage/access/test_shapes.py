"""Finding the regular columns from the manifest."""

import numpy as np
import pyarrow as pa
import pytest

from featpack.storage import Output
from featpack.storage.access import shapes
from support.operations import count_calls, day, pack, save


@pytest.mark.parametrize("shards", ["parquet", "tfrecord"])
def test_scalar_columns_need_no_scan_and_get_the_shapes_that_one_finds(tmp_path, monkeypatch, shards):
    output, numbers = tmp_path / "out", np.arange(400)
    extras = {"flag": numbers % 2 == 0, "time": pa.array(numbers, pa.timestamp("ms"))} if shards == "parquet" else {}
    for number, null_at in ((1, -1), (2, 399), (3, -1)):
        table = day(number, late=pa.array(numbers, mask=numbers == null_at), tags=[[1, 2]] * 400, **extras)
        pack(save(tmp_path / str(number), table), output, "--append", "--format", shards)
    table, reads = Output(output).table(), count_calls(monkeypatch, shapes, "column_batches")
    scalars = ["id", "label", "late", *extras]
    expected = {name: [] for name in scalars if name != "late"}
    assert shapes.table_shapes(table, scalars) == expected and not reads
    assert shapes.table_shapes(table, ["id", "tags"]) == {"id": [], "tags": [2]}
    table.entry.runs[1].null_columns = None
    assert shapes.table_shapes(table, scalars) == expected and reads[-1][2] == scalars
