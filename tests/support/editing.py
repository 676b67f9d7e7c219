"""Outputs to delete from, upsert into and compact."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.pipeline import Config, run
from featpack.storage import Output, RowStore
from featpack.storage.tools.verify import verify
from support.operations import day

FORMATS = ["arrow", *(pytest.param(name, marks=pytest.mark.slow) for name in ("parquet", "tfrecord", "tfrecord-gzip"))]
HERE = {"workers": 1}


def rows_with(ids, seed):
    """New values for these ids."""
    return day(seed, len(ids)).set_column(0, "id", pa.array(ids, pa.int64()))


def add(output, name, table, **options):
    """Save the table as a file of this name beside the output, and append that as a run of the name."""
    path = Path(output).parent / "in" / f"{name}.parquet"
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path)
    config = Config(input=path, output=output, **{"id": "id", "append": True, "run_name": name, **HERE, **options})
    run(config)
    return config


def three_days(folder, **options):
    """The runs d1 to d3 in `folder / "out"`. Run n has the ids from 100 n, in two shards of 20 rows."""
    output = Path(folder) / "out"
    for number in (1, 2, 3):
        add(output, f"d{number}", day(number, 40, 100 * number), **{"label": "label", "num_shards": 2, **options})
    return output


def contents(output, table=None):
    """All stored columns of each row, in order."""
    store = RowStore(output, table)
    return store.take(store.schema.names).to_pylist()


def ids_of(output, table=None):
    store = RowStore(output, table)
    return store.take([store.id_column]).column(0).to_pylist()


def runs_of(output, table=None):
    return {run.name: run.rows for run in Output(output).table(table).entry.runs}


def assert_whole(output, source=()):
    assert verify(Output(output), source=None if source is None else list(map(str, source))) == []


def files_with(folder, *needles):
    """The files below a folder that hold any of the byte strings."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.name for path in found if any(needle in path.read_bytes() for needle in needles))
