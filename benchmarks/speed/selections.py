"""What choosing rows and joining other stores add to a `PackedDataset`."""

import pickle
import tracemalloc
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from featpack.reader import FeatureStore, PackedDataset

from .measure import Figure, race
from .outputs import stored

SHARDS, STEPS = 20, 400
HALF = pc.bit_wise_and(pc.field("id"), 1) == 0


def _steps(batches: Iterable[object]) -> None:
    for _ in islice(batches, STEPS):
        pass


def _over(what: str, seconds: dict[str, float], name: str, base: str) -> Figure:
    detail = f"{seconds[name] * 1e3:.0f} ms, against {seconds[base] * 1e3:.0f} ms"
    return Figure(what, seconds[name] / seconds[base], "", detail)


def selections(rows: int, repeats: int) -> Iterator[Figure]:
    folder = stored(SHARDS, rows // SHARDS)
    whole, listed = PackedDataset(folder), np.random.default_rng(0).permutation(rows)[: rows // 2]
    openers = {
        "`split`": lambda: whole.split(0.8, 0.2)[0],
        "`where`": lambda: PackedDataset(folder, where=HALF),
        "a list of `rows`": lambda: PackedDataset(folder, rows=listed),
    }
    datasets = {"all": whole} | {name: open_dataset() for name, open_dataset in openers.items()}
    seconds = race({name: partial(_steps, dataset) for name, dataset in datasets.items()}, 3 * repeats)
    for name in openers:
        yield _over(f"Time for {STEPS} shuffled batches with {name} over all rows", seconds, name, "all")

    seconds = race(openers | {"epoch": lambda: sum(1 for _ in whole)}, 1)
    for name, open_dataset in openers.items():
        yield _over(f"Time to open {rows:,} rows with {name} over one epoch", seconds, name, "epoch")
        tracemalloc.start()
        dataset = open_dataset()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        bits = 8 * len(pickle.dumps(dataset._source.selection)) / rows
        yield Figure(f"Bits held for each row of the table with {name}", bits, "", f"{peak / 1e6:.1f} MB at the peak")

    store = FeatureStore(folder)
    steps = {
        "lookups": partial(_steps, PackedDataset(folder, lookups={"other": (store, "id")})),
        "loop": lambda: _steps(store.lookup(batch["id"]) for batch in whole),
    }
    yield _over("Time with `lookups` over `store.lookup` in the loop", race(steps, 3 * repeats), "lookups", "loop")
