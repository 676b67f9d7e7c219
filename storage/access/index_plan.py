"""Divides a table's ids into a consecutive range and a few hash tables, from the manifest alone.

The division of the first runs does not depend on later ones, so an append finds the earlier tables in the cache.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..filesystems import files
from ..output.manifest import Shard, TableEntry

# A table is merged with all later ones once they have this many times its rows. Its ids then move to a table four
# times as large, so each id is indexed again, and a lookup tries, a number of tables logarithmic in the runs.
_MERGE_RATIO = 3


@dataclass(frozen=True)
class IndexPart:
    """The rows of one hash table: those of `shards`, which start at `first_row`."""

    name: str
    """The file's name. It changes with these shards and all before them, since the file counts repeats of their ids."""
    first_row: int
    shards: list[Shard]

    @property
    def rows(self) -> int:
        """The number of rows."""
        return sum(shard.rows for shard in self.shards)


@dataclass(frozen=True)
class IndexPlan:
    """The ids of the first rows are `consecutive`, and `parts` hold the rest, in row order."""

    consecutive: range
    parts: list[IndexPart]


def plan_index(entry: TableEntry) -> IndexPlan:
    """The plan that lets an append index only its own rows, apart from occasional merges."""
    runs = [run.shards for run in entry.runs if run.shards]  # A compacted run's rows may be listed under another.
    consecutive, covered = _consecutive_runs(runs)
    bounds = list(accumulate(map(len, runs), initial=0))
    starts: list[int] = []  # Each part's first run.
    rows = list(accumulate((sum(shard.rows for shard in shards) for shards in runs), initial=0))
    for run in range(covered, len(runs)):
        starts.append(run)
        for part, (first, following) in enumerate(pairwise(starts)):
            if rows[run + 1] - rows[following] >= _MERGE_RATIO * (rows[following] - rows[first]):
                del starts[part + 1 :]
                break
    shards = entry.shards
    spans = pairwise([*starts, len(runs)])
    return IndexPlan(consecutive, [_part(entry, shards[: bounds[b]], bounds[a], rows[a]) for a, b in spans])


def plan_single_table(entry: TableEntry) -> IndexPlan:
    """The plan with all ids in one hash table."""
    return IndexPlan(range(0), [_part(entry, entry.shards, 0, 0)])


def _part(entry: TableEntry, shards: list[Shard], first_shard: int, first_row: int) -> IndexPart:
    key = " ".join([str(entry.id), str(first_row), *(shard.checksum for shard in shards)])
    return IndexPart(f"{files.checksum(key.encode())}.ids", first_row, shards[first_shard:])


def _consecutive_runs(runs: list[list[Shard]]) -> tuple[range, int]:
    """The ids of the longest sequence of first runs whose ids count up by one, and the number of those runs."""
    first = next((shard.first_id for shards in runs for shard in shards if shard.rows), None) or 0
    stop = first
    for index, shards in enumerate(runs):
        *expected, end = accumulate((shard.rows for shard in shards), initial=stop)
        if any(shard.rows and shard.first_id != first_id for shard, first_id in zip(shards, expected, strict=True)):
            return range(first, stop), index
        stop = end
    return range(first, stop), len(runs)
