"""Deleting and compacting: the shards that are rewritten, the time beside a copy's, and the memory."""

import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from featpack.storage import Output, RowStore

from .inputs import FOLDER
from .measure import PYTHON, Cost, Figure, run_once
from .outputs import stored

SHARDS, DELETED, HIT_SHARDS = 1000, 100, (10, 500, 990)
EDITED, IDS = FOLDER / "editing/output", FOLDER / "deleted-ids.npy"


def _cost(table: Path, command: list[str]) -> Cost:
    """On a new copy of the output. Its files are hard links, since no job writes into an existing file."""
    shutil.rmtree(EDITED, ignore_errors=True)
    shutil.copytree(table, EDITED, copy_function=os.link)
    os.sync()
    return run_once(command)


def _featpack(*words: object) -> list[str]:
    return [str(Path(PYTHON).with_name("featpack")), *map(str, words), "--workers", "2"]


def _delete(table: Path) -> Cost:
    store = RowStore(table)
    shard_rows = store.shards[0].rows
    rows = [HIT_SHARDS[number % len(HIT_SHARDS)] * shard_rows + number for number in range(DELETED)]
    np.save(IDS, store.take(["id"], rows)["id"].to_numpy())
    return _cost(table, _featpack("delete", EDITED, "--ids", IDS))


def _paths(output: Path) -> set[str]:
    return {shard.path for shard in Output(output).table().entry.shards}


def editing(rows: int, repeats: int) -> Iterator[Figure]:
    small, large = stored(SHARDS, rows // 800), stored(SHARDS, rows // 80)
    _delete(small)  # Compiles the kernels.
    few, many = _delete(small), _delete(large)
    size = sum(shard.bytes for shard in Output(large).table().entry.shards)
    what = f"Shards rewritten to delete {DELETED} ids that lie in {len(HIT_SHARDS)} of {SHARDS:,}"
    detail = f"{many.seconds:.1f} s for {Output(large).manifest.rows:,} rows in {size / 1e9:.1f} GB"
    yield Figure(what, len(_paths(EDITED) - _paths(large)), "<= 3", detail)
    yield _memory("that delete", few, many)

    copy = f"mkdir {EDITED}/copy && cp {EDITED}/*.arrow {EDITED}/copy"
    commands = {
        "compact": _featpack("compact", EDITED),
        "copying the shards and syncing them": ["sh", "-c", f"{copy} && sync -f {EDITED}"],
        "copying them into the page cache": ["sh", "-c", copy],
    }
    rounds = [{name: _cost(large, command) for name, command in commands.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(costs[name].seconds for costs in rounds) for name in commands}
    for name, target in zip(list(commands)[1:], ("<= 3", ""), strict=True):
        detail = f"{seconds['compact']:.1f} s, against {seconds[name]:.1f} s"
        yield Figure(f"Time to compact them over {name}", seconds["compact"] / seconds[name], target, detail)
    yield _memory("compacting", _cost(small, commands["compact"]), rounds[-1]["compact"])
    shutil.rmtree(EDITED)


def _memory(what: str, few: Cost, many: Cost) -> Figure:
    detail = f"{many.gigabytes:.2f} GB, against {few.gigabytes:.2f} GB"
    return Figure(f"Memory of {what} for ten times the rows", many.gigabytes / few.gigabytes, "<= 1.2", detail)
