"""How time and memory grow with rows, features and workers."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from featpack.pipeline import Config, run
from featpack.storage import RowStore

from .inputs import FOLDER, dataset, floats, repeated
from .measure import Cost, Figure, featpack, run_all

PLOT = FOLDER / "growth.png"


def growth(rows: int, repeats: int) -> Iterator[Figure]:
    lengths, widths = [rows // 10, rows, 10 * rows], [128, 1024, 4096]
    inputs = {f"rows {count}": dataset("vector", count) for count in lengths[:2]}
    inputs[f"rows {10 * rows}"] = repeated(dataset("vector", rows), 10)
    inputs |= {f"width {width}": dataset("vector", rows * 128 // width, width) for width in widths[1:]}
    inputs |= {kind: dataset(kind, rows) for kind in ("one-file", "one-group")}
    commands = {name: featpack(source, "--id", "id") for name, source in inputs.items()}
    commands |= {f"alone {count}": [*commands[f"rows {count}"], "--workers", "1"] for count in lengths[1:]}
    cost = run_all(commands, repeats)
    full = cost["width 128"] = cost[f"rows {rows}"]
    tenfold, wide = cost[f"rows {10 * rows}"], cost["width 4096"]

    def timed(what: str, a: Cost, b: Cost, target: str) -> Figure:
        return Figure(what, a.seconds / b.seconds, target, f"{a.seconds:.1f} s, against {b.seconds:.1f} s")

    yield timed("Time for ten times the rows", tenfold, full, "<= 11")
    detail = f"{tenfold.gigabytes:.2f} GB, against {full.gigabytes:.2f} GB"
    yield Figure("Memory for ten times the rows", tenfold.gigabytes / full.gigabytes, "<= 1.2", detail)
    yield timed("Time for each value at 4,096 features over that at 128", wide, full, "<= 2")
    yield Figure("Peak GB at 4,096 features", wide.gigabytes, "<= 2", "")
    for count in lengths[1:]:
        what = f"Time with one worker over that with two, {count:,} rows"
        yield timed(what, cost[f"alone {count}"], cost[f"rows {count}"], ">= 1.6")
    yield timed("Time for one large file over that for eight", cost["one-file"], full, "")
    yield timed("Time for a single row group over that for eight files", cost["one-group"], full, "")
    yield Figure("Peak GB for a single row group", cost["one-group"].gigabytes, "<= 1", "")
    by_length, by_width = {n: cost[f"rows {n}"] for n in lengths}, {w: cost[f"width {w}"] for w in widths}
    _plot({"rows of 128 features": by_length, f"features, at {rows * 128 / 1e6:.0f} million values": by_width})


def long_rows(rows: int, repeats: int) -> Iterator[Figure]:
    """Strings of 500 kB that pass through, as pyarrow writes them by default: 1,024 to a page."""
    counts = (1500, 6000)
    costs = run_all({str(count): featpack(_long_strings(count), "--id", "id") for count in counts}, repeats)
    for count, cost in zip(counts, costs.values(), strict=True):
        yield Figure(f"Peak GB for {count:,} strings of 500 kB", cost.gigabytes, "<= 1", f"{cost.seconds:.1f} s")


def _long_strings(rows: int) -> Path:
    path = FOLDER / f"strings-{rows}.parquet"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        texts = pa.chunked_array([pa.array([f"{row:010}" * 50_000 for row in range(1500)])] * (rows // 1500))
        pq.write_table(pa.table({"id": np.arange(rows), "x": floats(rows, 1)[:, 0], "text": texts}), path)
    return path


def _plot(series: dict[str, dict[int, Cost]]) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas((9, 3), layout="constrained")
    for axes, (label, points) in zip(canvas.subplots(1, 2), series.items(), strict=True):
        for own, measure, colour in ((axes, "seconds", "C0"), (axes.twinx(), "gigabytes", "C1")):
            heights = [getattr(cost, measure) for cost in points.values()]
            own.plot(list(points), heights, "o-" if own is axes else "s--", color=colour)
            own.set_ylabel(measure, color=colour)
            own.set_ylim(0, max(heights) * (1.15 if own is axes else 1.6))
        axes.set_xlabel(label)
        axes.set_xticks([count for count in points if 40 * count > max(points)])
        axes.xaxis.set_major_formatter("{x:,.0f}")
    canvas.savefig(PLOT, dpi=90)


def large_store(rows: int, repeats: int) -> Iterator[Figure]:
    """One shard of 100 million rows and 2.4 GB, whose marked rows must read right."""
    rows, folder = 25 * rows, FOLDER / "large"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    marked = np.unique(np.minimum([0, 2**31 // 24, 2**31 // 24 + 1, rows - 1], rows - 1))
    source = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (rows, 6))
    source[marked] = values = 1 + np.arange(6 * len(marked)).reshape(-1, 6)
    source.flush()
    del source
    run(Config(input=folder / "x.npy", output=folder / "out", raw=["x"], num_shards=1))
    before = psutil.Process().memory_info()
    store = RowStore(folder / "out")
    np.testing.assert_array_equal(store.decode(marked), values)
    after = psutil.Process().memory_info()
    grown = (after.rss - after.shared) - (before.rss - before.shared)
    detail = f"{grown / 1e6:.1f} MB; the row at byte {24 * marked[-1]:,} read right"
    yield Figure(f"Bytes of memory for each row of an open store of {rows:,}", grown / rows, "<= 0.5", detail)
    shutil.rmtree(folder)
