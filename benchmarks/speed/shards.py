"""How the CPU time of reading grows with the number of shards."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from featpack.reader import PackedDataset
from featpack.storage import Output, RowStore
from featpack.storage.tools.verify import verify

from .measure import Figure
from .outputs import stored

SHARD_ROWS = 100


def _cpu_seconds(action: Callable[[Path], object], folder: Path) -> float:
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    start = time.process_time()
    action(folder)
    return time.process_time() - start


def _tenfold(what: str, action: Callable[[Path], object], small: Path, large: Path, repeats: int) -> Figure:
    action(small)  # Loads the kernels.
    few, many = (min(map(partial(_cpu_seconds, action), [folder] * repeats)) for folder in (small, large))
    return Figure(what, many / few, "<= 15", f"{many:.2f} s, against {few:.2f} s")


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
