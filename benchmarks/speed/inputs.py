"""Generated input, kept between runs."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path("build/bench")
FILES = 8


def floats(rows: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, width), dtype=np.float32)


def sparse_ids(first: int, rows: int) -> np.ndarray:
    """Distinct int64 ids scattered over the whole range."""
    return (np.arange(first, first + rows, dtype=np.uint64) * np.uint64(0x2545F4914F6CDD1D)).view(np.int64)


def _vector(x: np.ndarray) -> dict[str, pa.Array]:
    return {"x": pa.ListArray.from_arrays(np.arange(len(x) + 1, dtype=np.int32) * x.shape[1], x.reshape(-1))}


def _write_vector(path: Path, ids: np.ndarray, x: np.ndarray, **options: Any) -> None:
    pq.write_table(pa.table({"id": ids, **_vector(x)}), path.with_suffix(".parquet"), **options)


def _write_scalars(path: Path, ids: np.ndarray, x: np.ndarray, **options: Any) -> None:
    columns = {f"f{j}": column for j, column in enumerate(np.ascontiguousarray(x.T))}
    pq.write_table(pa.table({"id": ids, **columns}), path.with_suffix(".parquet"), **options)


def _write_one_group(path: Path, ids: np.ndarray, x: np.ndarray) -> None:
    pq.write_table(pa.table({"id": ids, **_vector(x)}), path.with_suffix(".parquet"), row_group_size=len(x))


def _write_npy(path: Path, ids: np.ndarray, x: np.ndarray) -> None:
    np.save(path.with_suffix(".npy"), x)


def _write_tfrecord(path: Path, ids: np.ndarray, x: np.ndarray) -> None:
    from featpack.storage.output.shards import Stamp, shard_format

    table = pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1])})
    kind = shard_format("tfrecord")
    with path.with_suffix(".tfrecord").open("wb") as sink, kind.writer(sink, table.schema, Stamp("", "")) as writer:
        for batch in table.to_batches(16_384):
            writer.write_batch(batch)


_WRITERS: dict[str, Callable[[Path, np.ndarray, np.ndarray], None]] = {
    "vector": _write_vector,
    "vector-zstd": partial(_write_vector, compression="zstd"),
    "vector-plain": partial(_write_vector, compression="none", use_dictionary=False),
    "vector-groups": partial(_write_vector, use_dictionary=False, row_group_size=50_000),
    "scalars": _write_scalars,
    "scalars-zstd": partial(_write_scalars, compression="zstd"),
    "scalars-plain": partial(_write_scalars, compression="none", use_dictionary=False),
    "one-file": _write_vector,
    "one-group": _write_one_group,
    "npy": _write_npy,
    "tfrecord": _write_tfrecord,
}


def dataset(kind: str, rows: int, width: int = 128, files: int = FILES) -> Path:
    """A folder of standard normal values with ids. Parquet is written with pyarrow's defaults, or as `kind` says."""
    files = 1 if kind.startswith("one-") else files
    folder = FOLDER / f"{kind}-{rows}x{width}"
    if not folder.exists():
        staging = folder.with_suffix(".partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        for index in range(files):
            ids, x = sparse_ids(index * (rows // files), rows // files), floats(rows // files, width, index)
            _WRITERS[kind](staging / f"part-{index}", ids, x)
        staging.rename(folder)
    return folder


def repeated(source: Path, times: int) -> Path:
    """A folder with several hard links to each file, so that a large input still fits the page cache."""
    folder = source.with_name(f"{source.name}-{times}-times")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for copy, path in itertools.product(range(times), source.iterdir()):
        (folder / f"{copy}-{path.name}").hardlink_to(path)
    return folder
