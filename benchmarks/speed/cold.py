"""Reading a store that is not in the page cache. Only the store's own files are evicted."""

import ctypes
import itertools
import math
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from featpack.pipeline import Config, run
from featpack.quantization.kernels.jit import frozen
from featpack.reader import FeatureStore, PackedDataset, PackedGraph, SubgraphCollator
from featpack.storage import Output, RowStore
from featpack.storage.access import mapping
from featpack.storage.filesystems.files import filesystem

from .inputs import dataset, sparse_ids
from .measure import Figure, race
from .outputs import WIDTH, stored

GATHER, SHARD_ROWS = 4096, 1_040_000
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Reading(NamedTuple):
    seconds: float
    megabytes: float
    """Read from disk by this process."""

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s and {self.megabytes:,.1f} MB"


def _disk_bytes() -> int:
    return psutil.Process().io_counters().read_bytes


def evict(folder: Path) -> None:
    """Drop a store's shards from the page cache. The kernel keeps pages that a process has mapped, so unmap ours."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder.resolve()}/" in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            _madvise(start, stop - start, mmap.MADV_DONTNEED)
    for path in folder.rglob("*.arrow"):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cold(folder: Path, action: Callable[[], object]) -> Reading:
    evict(folder)
    before, start = _disk_bytes(), time.perf_counter()
    action()
    return Reading(time.perf_counter() - start, (_disk_bytes() - before) / 1e6)


def _race_cold(folder: Path, actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, Reading]:
    results = [{name: _cold(folder, action) for name, action in actions.items()} for _ in range(rounds)]
    return {
        name: Reading(*map(statistics.median, zip(*(result[name] for result in results), strict=True)))
        for name in actions
    }


class _PlainMapping:
    """The baselines: the same decoder on mappings that featpack has given no advice."""

    def __init__(self, folder: Path) -> None:
        self._store = RowStore(folder)
        self._store.packed(np.arange(0, len(self._store), SHARD_ROWS))
        self._view, self._size = self._store._map.view, self._store.codec.bytes_per_row
        for shard in self._view.shards.values():
            _madvise(shard.memory.address, shard.memory.size, mmap.MADV_NORMAL)

    def pages(self, rows: np.ndarray) -> np.ndarray:
        addresses = self._view.addresses(frozen(rows))
        return np.unique(np.concatenate([addresses, addresses + self._size - 1]) // mmap.PAGESIZE)

    def decode(self, rows: np.ndarray, out: np.ndarray | None = None) -> None:
        out = np.empty((len(rows), self._store.codec.width), np.float32) if out is None else out
        self._store.codec.decode_scattered(self._view.addresses(frozen(rows)), out)

    def advise_and_decode(self, rows: np.ndarray) -> None:
        for page in self.pages(rows).tolist():
            _madvise(page * mmap.PAGESIZE, mmap.PAGESIZE, mmap.MADV_WILLNEED)
        self.decode(rows)


def _scan(read: Callable[[np.ndarray, np.ndarray], object], rows: int, batch: int) -> None:
    out = np.empty((batch, WIDTH), np.float32)
    for start in range(0, rows - batch + 1, batch):
        read(np.arange(start, start + batch), out)


def _large_store(rows: int) -> Path:
    return stored(7 * rows // SHARD_ROWS + 1, SHARD_ROWS)


def cold_gathers(rows: int, repeats: int) -> Iterator[Figure]:
    folder = _large_store(rows)
    store, plain = FeatureStore(folder), _PlainMapping(folder)
    picks = np.random.default_rng(0).integers(0, len(store), GATHER)
    store[picks]
    actions = {
        "own": lambda: store[picks],
        "first": lambda: FeatureStore(folder)[picks],
        "advised": lambda: plain.advise_and_decode(picks),
    }
    cost = _race_cold(folder, actions, 3 * repeats) | _race_cold(folder, {"plain": lambda: plain.decode(picks)}, 1)
    needed = len(plain.pages(picks)) * mmap.PAGESIZE / 1e6
    for name, what in ("own", "a cold gather"), ("first", "opening the store and a first cold gather"):
        detail = f"{cost[name].megabytes:.1f} MB, against {needed:.1f} MB"
        yield Figure(f"Bytes read by {what} over its rows' pages", cost[name].megabytes / needed, "<= 2", detail)
        detail = f"{cost[name].seconds:.3f} s, against {cost['advised'].seconds:.3f} s"
        ratio = cost[name].seconds / cost["advised"].seconds
        yield Figure(f"Time of {what} over advising and reading", ratio, "<= 2", detail)
    ratio, detail = cost["plain"].seconds / cost["own"].seconds, f"{cost['own']}, against {cost['plain']}"
    yield Figure("Speed of a cold gather over one with no advice", ratio, "", detail)
    yield from _warm(store._rows, plain, repeats)
    for batch in (512, 65_536):
        readers = {"own": store._rows.decode_flat, "plain": plain.decode}
        scans = {name: partial(_scan, read, len(store) // 8, batch) for name, read in readers.items()}
        cost = _race_cold(folder, scans, 3 * repeats)
        ratio, detail = cost["own"].seconds / cost["plain"].seconds, f"{cost['own']}, against {cost['plain']}"
        yield Figure(f"Time of a cold scan in {batch:,} rows over one with no advice", ratio, "<= 1.2", detail)


def _warm(store: RowStore, plain: _PlainMapping, repeats: int) -> Iterator[Figure]:
    """Every call takes other rows, so that none is still in the processor's cache."""
    rows, rng = len(store) // 8, np.random.default_rng(1)
    for read in (store.decode_flat, plain.decode):
        _scan(read, rows, 65_536)
    out = np.empty((GATHER, store.codec.width), np.float32)
    seconds = race(
        {
            "own": lambda: store.decode_flat(rng.integers(0, rows, GATHER), out),
            "plain": lambda: plain.decode(rng.integers(0, rows, GATHER), out),
        },
        500 * repeats,
    )
    detail = f"{seconds['own'] * 1e6:.0f} µs, against {seconds['plain'] * 1e6:.0f} µs"
    what = "Time of a warm gather over one that does not check for missing pages"
    yield Figure(what, seconds["own"] / seconds["plain"], "<= 1.05", detail)


def _epoch(folder: Path, cache_bytes: float, steps: int | None = None, pause: float = 0, **options: Any) -> Reading:
    """Whenever `cache_bytes` have been read the store is evicted, so that the page cache never holds more of it."""
    batches, seconds = PackedDataset(folder, **options), 0.0
    evict(folder)
    before = evicted_at = _disk_bytes()
    start = time.perf_counter()
    for step, _ in enumerate(itertools.islice(batches, steps)):
        if pause:
            time.sleep(pause)
        if step % 4 == 0 and _disk_bytes() - evicted_at > cache_bytes:
            seconds += time.perf_counter() - start
            evict(folder)
            evicted_at, start = _disk_bytes(), time.perf_counter()
    return Reading(seconds + time.perf_counter() - start, (_disk_bytes() - before) / 1e6)


def cold_epochs(rows: int, repeats: int) -> Iterator[Figure]:
    folder = stored(32, rows // 64)
    size = sum(path.stat().st_size for path in folder.glob("*.arrow"))
    _epoch(folder, size, 20)  # Loads the kernels.
    fits = _epoch(folder, 2 * size)
    for stream in (False, True):
        held = _epoch(folder, size / 4, stream=stream, buffer_bytes=size // 8)
        what = f"Time of an epoch with `stream={stream!r}` and a quarter cached, over a mapped one with room for all"
        yield Figure(what, held.seconds / fits.seconds, "", f"{held}, against {fits}")
    yield _streamed_bytes(folder, size)
    yield _fetching_ahead(_large_store(rows), repeats)
    yield from _cold_graphs(rows, repeats)
    yield from _streamed_copies(rows)


def _streamed_bytes(folder: Path, size: int) -> Figure:
    """The store is evicted after each buffer, so that the page cache never holds more than one."""
    batches = PackedDataset(folder, stream=True, buffer_bytes=size // 8)
    buffered_steps = batches.state_dict()["buffered_steps"]

    def epoch() -> None:
        for step, _ in enumerate(batches, start=1):
            if step % buffered_steps == 0:
                evict(folder)

    read = _cold(folder, epoch).megabytes
    what = "Bytes read by a streamed epoch with one buffer cached, over the store's size"
    return Figure(what, read * 1e6 / size, "<= 1.2", f"{read:.0f} MB, against {size / 1e6:.0f} MB")


def _fetching_ahead(folder: Path, repeats: int) -> Figure:
    """The steps read less than a quarter of this store, so that no eviction takes the pages that were fetched ahead."""
    steps, ahead, without = partial(_epoch, folder, math.inf, 200, 0.005, columns=[]), [], []
    for _ in range(repeats):
        ahead.append(steps().seconds)
        with mock.patch.object(RowStore, "prefetch"):
            without.append(steps().seconds)
    own, other = statistics.median(ahead), statistics.median(without)
    what = "Time of 200 cold steps on the larger store, with a model that takes 5 ms, over that with no fetching ahead"
    return Figure(what, own / other, "", f"{own:.2f} s, against {other:.2f} s")


def _streamed_copies(rows: int) -> Iterator[Figure]:
    """Local Parquet shards take the same path through the cache as those on an object store."""
    with tempfile.TemporaryDirectory(dir=(source := dataset("vector", rows)).parent) as scratch:
        folder, cache = Path(scratch, "out"), Path(scratch, "cache")
        run(Config(input=source, output=folder, id="id", bits=4, format="parquet", num_shards=256, workers=2))
        size = sum(shard.bytes for shard in Output(folder).table().entry.shards)
        for workers in (1, 4):
            with mock.patch.dict(os.environ, FEATPACK_CACHE=str(cache / str(workers))):
                fetched, peak = _stream(folder, cache / str(workers), workers, size // 64)
            what = f"Bytes of shards fetched by a streamed epoch with `num_workers={workers}`, over their size"
            yield Figure(what, fetched / size, "<= 1.1", f"{fetched / 1e6:.0f} MB, against {size / 1e6:.0f} MB")
        yield Figure(
            "Peak bytes of copies in that epoch, over the shards' size", peak / size, "", f"{peak / 1e6:.0f} MB"
        )


def _stream(folder: Path, cache: Path, workers: int, buffer_bytes: int) -> tuple[int, int]:
    """The bytes of the shards that all workers copied in an epoch, and the most that the cache held."""
    fetched, copy, peak = multiprocessing.Value("q"), mapping._copy, 0

    def counted(table: Any, shard: Any, path: Path) -> None:
        with fetched.get_lock():
            fetched.value += shard.bytes
        copy(table, shard, path)

    with mock.patch.object(mapping, "_copy", counted), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        batches = PackedDataset(folder, 4096, buffer_bytes=buffer_bytes)
        for _ in DataLoader(batches, batch_size=None, num_workers=workers, multiprocessing_context="fork"):
            peak = max(peak, sum(file.size for file in filesystem(str(cache)).walk(str(cache))))
    return fetched.value, peak


def _cold_graphs(rows: int, repeats: int) -> Iterator[Figure]:
    steps, roots, degree = 30, 128, 10
    with tempfile.TemporaryDirectory(dir=(source := dataset("vector", rows)).parent) as scratch:
        folder, ids, rng = Path(scratch, "out"), sparse_ids(0, rows), np.random.default_rng(0)
        targets = np.repeat(ids[: steps * roots], degree)
        pq.write_table(pa.table({"src": rng.choice(ids, len(targets)), "dst": targets}), f"{scratch}/edges.parquet")
        nodes, edges = {"input": source, "id": "id"}, {"input": f"{scratch}/edges.parquet", "src": "src", "dst": "dst"}
        run(Config(tables={"nodes": nodes, "edges": edges}, output=folder, workers=2))
        collate = SubgraphCollator(graph := PackedGraph(folder), hops=1)
        samples = graph.edge_index()[1, ::degree].split(roots)
        loops = {"ahead": lambda: _train(collate.fetch_ahead(samples)), "plain": lambda: _train(map(collate, samples))}
        loops["ahead"]()  # Loads the kernels.
        cost = _race_cold(folder, loops, repeats)
    what = f"Time of {steps} cold graph batches with `fetch_ahead` and a model that takes 20 ms, over that without"
    yield Figure(what, cost["ahead"].seconds / cost["plain"].seconds, "", f"{cost['ahead']}, against {cost['plain']}")


def _train(batches: Iterable[object]) -> None:
    for _ in batches:
        time.sleep(0.02)
