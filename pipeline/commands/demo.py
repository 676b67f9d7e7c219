"""Pack generated data at each width, read it back, and print sizes and errors."""

import argparse
import importlib
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich.filesize import decimal

from ...storage import Output, RowStore
from ...storage.output.sizes import Sizes
from ..config.job import Config
from ..console.outcome import print_outcome
from ..driver import run

_SHARDS, _ROWS, _WIDTH = 4, 25_000, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack demo`."""
    parser.add_argument("--output", metavar="DIR", help="keep the generated input and the outputs here")


def _generate(folder: Path) -> np.ndarray:
    """Write shards with a class embedding, a price and an age. Returns the feature matrix."""
    random, rows = np.random.default_rng(0), _SHARDS * _ROWS
    labels = random.integers(0, 5, rows)
    embedding = (random.normal(size=(5, _WIDTH))[labels] + random.normal(size=(rows, _WIDTH))).astype(np.float32)
    price = random.lognormal(3, 0.5, rows).astype(np.float32)
    age = np.where(random.random(rows) < 0.02, np.nan, random.uniform(18, 90, rows)).astype(np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(embedding.reshape(-1), _WIDTH)
    table = pa.table({"id": 7 * np.arange(rows), "label": labels, "embedding": vectors, "price": price, "age": age})
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(_SHARDS):
        pq.write_table(table.slice(shard * _ROWS, _ROWS), folder / f"part-{shard}.parquet")
    return np.column_stack([embedding, price, age])


def _read_back(output: Path, with_torch: bool) -> np.ndarray:
    if with_torch:  # Imported by name, because the pipeline package must not depend on the reader or torch.
        return np.asarray(importlib.import_module("featpack.reader").FeatureStore(output)[:])
    return RowStore(output).decode(slice(None))


def main(arguments: argparse.Namespace) -> None:
    """Run one job for each bit width, and print a table of the results."""
    with_torch = importlib.util.find_spec("torch") is not None
    with tempfile.TemporaryDirectory(prefix="featpack-demo-") as scratch:
        folder = Path(arguments.output or scratch)
        x, lines = _generate(folder / "input"), []
        for bits in (8, 4, 2, 1):
            output = folder / f"{bits}-bit"
            config = Config(input=folder / "input", output=output, id="id", label="label", bits=bits, overwrite=True)
            entry = run(config, progress=bits == 4).tables["default"]
            if bits == 4:
                print_outcome(config)
            error = np.mean(np.nanmean((_read_back(output, with_torch) - x) ** 2, axis=0) / np.nanvar(x, axis=0))
            sizes, row_bytes = Sizes(Output(output)), entry.bytes_per_row
            ratio = x.nbytes / (len(x) * row_bytes + sizes.of_table(entry)["codec_bytes"])
            lines.append(f"{bits:>6}{row_bytes:>13}{ratio:>9.1f}{decimal(sizes.folder_bytes or 0):>11}{error:>12.3g}")
    reader = "torch's FeatureStore" if with_torch else "NumPy (install the extra `torch` for the torch reader)"
    print("\nBelow, `smaller` counts the codec, and the folder also holds the ids, the labels and the statistics.")
    print(f"{len(x):,} rows × {x.shape[1]} features, read back through {reader}:")
    print(f"{'bits':>6}{'bytes/row':>13}{'smaller':>9}{'folder':>11}{'error':>12}", *lines, sep="\n")
