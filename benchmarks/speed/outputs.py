"""Outputs: what real ones take on disk, and made-up ones of any size and number of shards to measure reading on."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featpack.pipeline import Config, run
from featpack.quantization.base.serialization import to_bytes
from featpack.storage import Output
from featpack.storage.base.batches import packed_array
from featpack.storage.filesystems.files import file_checksum
from featpack.storage.output.manifest import Shard
from featpack.storage.output.shards import Stamp
from featpack.storage.output.sizes import Sizes
from featpack.storage.output.summaries import write_summaries
from featpack.storage.table.packing import batch_rows

from .inputs import FOLDER, floats, sparse_ids
from .measure import PYTHON, Figure, race, run_once

WIDTH = 128
BANKING77 = Path("../shared/data/banking77")
APPENDS = 100
CLASSES = 1_000_000
IDS: dict[str, Callable[[int, int], pa.Array]] = {
    "sparse": lambda first, rows: pa.array(sparse_ids(first, rows)),
    "consecutive": lambda first, rows: pa.array(np.arange(first, first + rows)),
    "string": lambda first, rows: pa.array(sparse_ids(first, rows)).cast(pa.string()),
}


def disk(rows: int, repeats: int) -> Iterator[Figure]:
    """The sizes of three awkward outputs, in full and lean. They depend on neither `rows` nor the machine."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        folder = Path(scratch)
        days = [_vectors(folder / f"day-{day}.parquet", 2000, 32, day) for day in range(APPENDS)]
        cases = {
            f"{APPENDS} appends of 2,000 × 32": (days, {"append": True}),
            "1,000 × 16,384": ([_vectors(folder / "wide.parquet", 1000, 16_384, 0)], {}),
        }
        if BANKING77.exists():
            cases["banking77 at 48 bytes a row"] = [BANKING77], {"bytes_per_row": 48, "label": "label"}
        for number, (name, (sources, options)) in enumerate(cases.items()):
            for lean in (False, True):
                output = folder / f"out-{number}-{lean}"
                for source in sources[: 10 if lean else None]:  # A lean run's size does not depend on those before.
                    run(Config(input=source, output=output, id="id", workers=1, lean=lean, **options))
                yield from _lean_figures(name, Output(output)) if lean else _figures(name, Output(output), repeats)


def many_classes(rows: int, repeats: int) -> Iterator[Figure]:
    """The peak memory of each command on a million classes of 16 features, with two rows in each class."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        source, output = f"{scratch}/in.parquet", f"{scratch}/out"
        x = pa.FixedSizeListArray.from_arrays(floats(2 * CLASSES, 16).reshape(-1), 16)
        pq.write_table(pa.table({"label": np.arange(2 * CLASSES) % CLASSES, "x": x}), source, row_group_size=250_000)
        commands = {
            "run": ["run", "--input", source, "--output", output, "--label", "label", "--workers", "2"],
            "inspect --json": ["inspect", output, "--json"],
            "report": ["report", output],
        }
        for name, words in commands.items():
            cost = run_once([str(Path(PYTHON).with_name("featpack")), *words])
            yield Figure(f"Peak GB of `{name}`, {CLASSES:,} classes × 16 features", cost.gigabytes, "<= 1", "")


def _vectors(path: Path, rows: int, width: int, seed: int) -> Path:
    x = pa.FixedSizeListArray.from_arrays(floats(rows, width, seed).reshape(-1), width)
    pq.write_table(pa.table({"id": np.arange(rows) + seed * rows, "x": x}), path, use_dictionary=False)
    return path


def _figures(name: str, output: Output, repeats: int) -> Iterator[Figure]:
    entry, sizes = output.table().entry, Sizes(output)
    paths = {entry.summaries, *(each.summaries for each in entry.runs)}
    plain = sum(len(to_bytes(output.summaries(path).to_plain())) for path in paths)
    saved, parts = sum(Path(output.path(path)).stat().st_size for path in paths), sizes.of_table(entry)
    yield Figure(
        f"{name}: statistics as arrays / stored", plain / saved, "", f"{plain / 1e6:.1f} and {saved / 1e6:.1f} MB"
    )
    detail = f"{parts['stored_bytes'] / 1e6:.1f} of shards, {parts['codec_bytes'] / 1e6:.1f} of codec"
    yield Figure(f"{name}: MB in the folder", (sizes.folder_bytes or 0) / 1e6, "", detail)
    statistics = output.table().statistics()
    steps = {
        "plain": lambda: to_bytes(statistics.to_plain()),
        "stored": lambda: write_summaries(io.BytesIO(), statistics),
    }
    seconds = race(steps, repeats)
    detail = f"{seconds['stored']:.3f} and {seconds['plain']:.3f} s, to memory"
    yield Figure(f"{name}: time to write them, stored / as arrays", seconds["stored"] / seconds["plain"], "", detail)


def _lean_figures(name: str, output: Output) -> Iterator[Figure]:
    table, sizes = output.table(), Sizes(output)
    parts, total, runs = sizes.of_table(table.entry), sizes.folder_bytes or 0, len(table.entry.runs)
    rest = (total - parts["stored_bytes"] - parts["codec_bytes"]) / table.fit().layout.width / runs
    detail = f"{total / 1e6:.2f} MB in the folder of {runs} run{'s' * (runs > 1)}"
    yield Figure(f"{name}, lean: other bytes a feature and run", rest, "<= 1000", detail)


def stored(shards: int, shard_rows: int, ids: str = "sparse") -> Path:
    """An output of 128 features at 4 bits and an id, in record batches as long as a job's. It is kept between runs.

    Its random codes are written directly, since only reading is measured.
    """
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
