import datetime

import numpy as np
import pyarrow as pa
import pytest

from featpack.storage import RowStore
from support.jobs import pack

ROWS = np.arange(60)
COLUMNS = pa.table(
    {
        "small": pa.array(ROWS - 30, pa.int8()),
        "big": pa.array([2**64 - 1 - int(row) for row in ROWS], pa.uint64()),
        "score": ROWS / 7,
        "day": [datetime.date(2020, 1, 1) + datetime.timedelta(int(row)) for row in ROWS],
        "when": pa.array(ROWS, pa.timestamp("us", "UTC")),
        "late_null": pa.array(ROWS, mask=ROWS == 55),
        "flag": ROWS % 3 == 0,
        "text": [str(row) for row in ROWS],
    }
)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("take")
    pack(folder, COLUMNS.append_column("v", pa.array(ROWS / 2)), [20, 20, 20], features=["v"], num_shards=3)
    return folder / "out"


@pytest.mark.parametrize("max_mapped", [1, 3])
@pytest.mark.parametrize(
    "rows", [[], [55], [59, 0, 20, 0, 55, 39], [3, 25], list(range(60)) * 20], ids=lambda rows: str(len(rows))
)
def test_columns_of_every_kind_are_those_of_the_input(output, rows, max_mapped):
    names = COLUMNS.column_names[::-1]
    taken = RowStore(output, max_mapped=max_mapped).take(names, rows)
    assert taken.equals(COLUMNS.select(names).take(pa.array(rows, pa.int64())))
