"""The data sets, each split into rows to fit on and rows to measure."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featpack.quantization.base.layout import Column, Layout
from featpack.quantization.levels.allocation import units

FEWEST_ROWS = 512  # faiss trains 256 centroids on half of them.
TEST_ROWS = 10_000
IDX_HEADER_BYTES, PIXELS = 16, 28 * 28


@dataclass
class Data:
    """`deviation` is what each feature's error is measured against.

    `sizes`, in bytes a row, and `bits`, for each feature, are what the methods are compared at by default.
    """

    train: np.ndarray
    test: np.ndarray
    deviation: np.ndarray
    is_embedding: bool
    sizes: tuple[int, ...] = ()
    bits: tuple[int, ...] = (1, 2, 4)

    @property
    def width(self) -> int:
        return self.train.shape[1]

    def row_bytes(self, bits: int) -> int:
        """The bytes that hold this many bits for each feature."""
        return -(-bits * self.width // 8)


def load(folder: Path, fit_rows: int, parquet_rows: int) -> Data:
    """Load a folder that `make bench-quality` has fetched, or any folder of Parquet files."""
    if (path := folder / "vectors.npy").exists():
        x = np.load(path, mmap_mode="r")
        order = np.random.default_rng(0).permutation(len(x))
        return vectors(x[order[TEST_ROWS:][:fit_rows]], x[order[:TEST_ROWS]], sizes=(30, 75))
    if (path := folder / "train-images-idx3-ubyte.gz").exists():
        return vectors(images(path)[:fit_rows], images(folder / "t10k-images-idx3-ubyte.gz"), sizes=(49,))
    return load_parquet(folder, max(parquet_rows, FEWEST_ROWS))


def vectors(train: np.ndarray, test: np.ndarray, sizes: tuple[int, ...]) -> Data:
    """Vectors whose error is the total squared error over the total variance."""
    deviation = np.full(train.shape[1], np.sqrt(train.var(axis=0, dtype=np.float64).mean()), np.float32)
    return Data(train, test, deviation, is_embedding=True, sizes=sizes, bits=(1, 2))


def images(path: Path) -> np.ndarray:
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=IDX_HEADER_BYTES)
    return pixels.reshape(-1, PIXELS).astype(np.float32)


def holds_floats(kind: pa.DataType) -> bool:
    return pa.types.is_floating(getattr(kind, "value_type", kind))


def load_parquet(folder: Path, most_rows: int) -> Data:
    """The float and float-vector columns, but `id` and `label`, of the first files that have any.

    Half of the complete rows are fitted on. Errors are in the units that featpack's budgets use.
    """
    blocks, columns = [], []
    for path in sorted(folder.rglob("*.parquet")):
        fields = [f for f in pq.read_schema(path) if holds_floats(f.type) and f.name not in ("id", "label")]
        if not fields or (columns and [f.name for f in fields] != [column.name for column in columns]):
            continue
        for batch in pq.ParquetFile(path).iter_batches(columns=[field.name for field in fields]):
            if sum(map(len, blocks)) >= most_rows:
                break
            if not len(batch := batch.drop_null()):
                continue
            vectors = [not pa.types.is_floating(field.type) for field in fields]
            parts = [pc.list_flatten(a) if vector else a for a, vector in zip(batch.columns, vectors, strict=True)]
            parts = [part.to_numpy(zero_copy_only=False).reshape(len(batch), -1) for part in parts]
            columns = [Column(f.name, p.shape[1], v) for f, p, v in zip(fields, parts, vectors, strict=True)]
            block = np.hstack(parts).astype(np.float32)
            blocks.append(block[np.isfinite(block).all(axis=1)])
    if sum(map(len, blocks)) < FEWEST_ROWS:
        raise SystemExit(f"{folder} needs Parquet files with float columns and at least {FEWEST_ROWS} complete rows.")
    x = np.concatenate(blocks)
    train, test = np.array_split(np.random.default_rng(0).permutation(x)[:most_rows], 2)
    unit = units(Layout(tuple(columns)), train.var(axis=0, dtype=np.float64), [None] * x.shape[1])
    return Data(train, test, np.sqrt(unit).astype(np.float32), len(columns) == 1 and columns[0].vector)
