"""Outputs of any size and number of shards. Their random codes are written directly, since only reading is measured."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featpack.pipeline import Config, run
from featpack.storage import Output
from featpack.storage.base.batches import packed_array
from featpack.storage.filesystems.files import file_checksum
from featpack.storage.output.manifest import Shard
from featpack.storage.output.shards import Stamp
from featpack.storage.table.packing import batch_rows

from .inputs import FOLDER, floats, sparse_ids

WIDTH = 128
IDS: dict[str, Callable[[int, int], pa.Array]] = {
    "sparse": lambda first, rows: pa.array(sparse_ids(first, rows)),
    "consecutive": lambda first, rows: pa.array(np.arange(first, first + rows)),
    "string": lambda first, rows: pa.array(sparse_ids(first, rows)).cast(pa.string()),
}


def stored(shards: int, shard_rows: int, ids: str = "sparse") -> Path:
    """An output of 128 features at 4 bits and an id, in record batches as long as a job's. It is kept between runs."""
    folder = FOLDER / f"stored-{shards}x{shard_rows}-{ids}"
    if not folder.exists():
        staging = folder.with_suffix(".partial")
        shutil.rmtree(staging, ignore_errors=True)
        _pack_sample(staging, ids)
        _replace_shards(staging / "out", shards, shard_rows, ids)
        (staging / "out").rename(folder)
        shutil.rmtree(staging)
    return folder


def _pack_sample(folder: Path, ids: str) -> None:
    folder.mkdir(parents=True)
    x = pa.FixedSizeListArray.from_arrays(floats(1000, WIDTH).reshape(-1), WIDTH)
    pq.write_table(pa.table({"id": IDS[ids](0, 1000), "x": x}), folder / "in.parquet")
    run(Config(input=folder / "in.parquet", output=folder / "out", id="id", bits=4, workers=1))


def _replace_shards(folder: Path, count: int, shard_rows: int, ids: str) -> None:
    table, rng, shards = Output(folder).table(), np.random.default_rng(0), []
    entry, schema = table.entry, table.entry.shard_schema
    for index in range(count):
        path, tag = folder / f"part-{index}.arrow", str(index)
        codes = packed_array(rng.integers(0, 2**64, (shard_rows, entry.bytes_per_row // 8), np.uint64).view(np.uint8))
        rows = pa.table({"id": IDS[ids](index * shard_rows, shard_rows), entry.packed_column: codes}, schema)
        with path.open("wb") as sink, table.format.writer(sink, schema, Stamp(entry.fit_id, tag)) as writer:
            for batch in rows.to_batches(batch_rows(WIDTH)):
                writer.write_batch(batch)
        first_id = index * shard_rows if ids == "consecutive" else None
        size, checksum = path.stat().st_size, file_checksum(str(path))
        shards.append(Shard(path=path.name, rows=shard_rows, bytes=size, checksum=checksum, tag=tag, first_id=first_id))
    entry.runs[0].shards = shards
    table.output.manifest.rows = entry.rows = entry.runs[0].rows = count * shard_rows
    (folder / "manifest.json").write_bytes(table.output.manifest.to_bytes())
