"""How the CPU time of reading grows with the number of shards and ids."""

import multiprocessing
import shutil
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, cycle, pairwise
from pathlib import Path

import numpy as np

from featpack.reader import PackedDataset
from featpack.storage import Output, RowStore
from featpack.storage.tools.verify import verify

from .measure import Figure, race
from .outputs import stored

SHARD_ROWS, ID_SHARDS = 100, 100


def _cpu_seconds(action: Callable[[Path], object], folder: Path) -> float:
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    start = time.process_time()
    action(folder)
    return time.process_time() - start


def _tenfold(what: str, action: Callable[[Path], object], small: Path, large: Path, repeats: int) -> Figure:
    action(small)  # Loads the kernels.
    few, many = (min(map(partial(_cpu_seconds, action), [folder] * repeats)) for folder in (small, large))
    return Figure(what, many / few, "", f"{many:.2f} s, against {few:.2f} s")


def _gather_from_each_shard(folder: Path) -> None:
    store = RowStore(folder)
    for row in range(0, len(store), SHARD_ROWS):
        store.decode([row])


def _build_index(folder: Path) -> object:
    return RowStore(folder).index


def many_shards(rows: int, repeats: int) -> Iterator[Figure]:
    count = rows // 400
    small, large = stored(count // 10, SHARD_ROWS), stored(count, SHARD_ROWS)
    actions: dict[str, Callable[[Path], object]] = {
        "reading a column": lambda folder: RowStore(folder).take(["id"]),
        "a gather from each shard in turn": _gather_from_each_shard,
        "building the id index": _build_index,
        "`verify`": lambda folder: verify(Output(folder)),
        "opening a `PackedDataset` and one epoch": lambda folder: sum(1 for _ in PackedDataset(folder)),
    }
    for name, action in actions.items():
        yield _tenfold(f"CPU time for {count:,} shards over {count // 10:,}: {name}", action, small, large, repeats)


def _as_runs(folder: Path, *shard_counts: int) -> RowStore:
    """The store as if runs with these numbers of shards had written its first shards."""
    output = Output(folder)
    entry = output.table().entry
    (run,), bounds = entry.runs, pairwise(accumulate(shard_counts, initial=0))
    parts = [run.shards[start:stop] for start, stop in bounds]
    entry.runs = [run.model_copy(update={"shards": part, "rows": sum(shard.rows for shard in part)}) for part in parts]
    entry.rows = sum(run.rows for run in entry.runs)
    return RowStore(output)


def _index_peak_bytes(folder: Path) -> int:
    """What NumPy and the kernels allocate. Mapped files are left out, since the kernel can evict them."""
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    tracemalloc.start()
    _build_index(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _index_seconds(folder: Path, count: int) -> float:
    """The time until `count` processes that start together all have the index."""
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    processes = [multiprocessing.get_context("fork").Process(target=_build_index, args=(folder,)) for _ in range(count)]
    start = time.perf_counter()
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return time.perf_counter() - start


def _index_building(rows: int, repeats: int) -> Iterator[Figure]:
    shard_rows = rows // 10
    small, large = (stored(shards, shard_rows) for shards in (ID_SHARDS // 10, ID_SHARDS))
    count = ID_SHARDS * shard_rows
    _index_peak_bytes(small)  # Loads the kernels.
    few, many = map(_index_peak_bytes, (small, large))
    size = sum(path.stat().st_size for path in large.glob(".cache/*.ids"))
    detail = f"{many / 1e6:.0f} MB, against {few / 1e6:.0f} MB; the index has {size / 1e6:,.0f} MB"
    yield Figure(f"Peak memory to index {count:,} integer ids over {count // 10:,}", many / few, "<= 1.2", detail)
    one, two = (min(_index_seconds(large, processes) for _ in range(repeats)) for processes in (1, 2))
    yield Figure("Time for two processes to index them over one", two / one, "", f"{two:.2f} s, against {one:.2f} s")


def many_ids(rows: int, repeats: int) -> Iterator[Figure]:
    shard_rows = rows // 40
    count = ID_SHARDS * shard_rows
    small, large = (stored(shards, shard_rows, "string") for shards in (ID_SHARDS // 10, ID_SHARDS))
    what = f"CPU time to index {count:,} string ids over {count // 10:,}"
    yield _tenfold(what, _build_index, small, large, repeats)

    whole = _cpu_seconds(lambda folder: _as_runs(folder, ID_SHARDS - 1).index, large)
    start = time.process_time()
    index = _as_runs(large, ID_SHARDS - 1, 1).index
    appended = time.process_time() - start
    assert not index.repeats
    what = "CPU time to index an append of a hundredth of those rows over the rest"
    yield Figure(what, appended / whole, "<= 0.05", f"{appended:.3f} s, against {whole:.2f} s")

    stores = {"one": _as_runs(large, ID_SHARDS), "many": _as_runs(large, *[1] * ID_SHARDS)}
    picks = (np.random.default_rng(seed).integers(0, count, 8192) for seed in range(41))
    wanted = cycle([stores["one"].take(["id"], pick)["id"].combine_chunks() for pick in picks])
    shutil.rmtree(large / ".cache")
    for name in ("many", "one"):  # The other way round, both would use the single table.
        stores[name].rows_of(next(wanted))
    seconds = race({name: lambda store=store: store.rows_of(next(wanted)) for name, store in stores.items()}, 300)
    detail = f"{seconds['many'] * 1e6:,.0f} µs, against {seconds['one'] * 1e6:,.0f} µs"
    yield Figure(
        f"Time to find 8,192 of them in {ID_SHARDS} runs over in one", seconds["many"] / seconds["one"], "", detail
    )

    folder = stored(ID_SHARDS // 10, shard_rows, "consecutive")
    opening = _cpu_seconds(_build_index, folder)
    size = sum(path.stat().st_size for path in folder.glob(".cache/*"))
    yield Figure(f"Bytes of index for {count // 10:,} consecutive ids", size, "<= 0", f"{opening:.3f} s to open")
    yield from _index_building(rows, repeats)
