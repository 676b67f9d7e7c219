"""The `duplicates` option: what happens to rows with the same id."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError
from ...storage.access.id_keys import as_ids
from ...storage.access.ids import IdIndex
from ...storage.access.index_plan import IndexPlan, plan_index, plan_single_table
from ...storage.access.mapping import verified_batches
from ...storage.access.partial_store import PartialStreamedStore
from ...storage.access.rowstore import shards_digest
from ...storage.base.spans import mask_of
from ...storage.filesystems import files
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from .scan import RowFilter
from .selection import Selection

Duplicates = Literal["keep", "latest", "error"]
ShardParts = dict[str, list[range]]
"""By path, the chosen runs' rows in each shard that also holds other runs."""


def without_duplicates(
    selection: Selection, table: OutputTable, parts: ShardParts, duplicates: Duplicates
) -> Selection:
    """Ids are compared across all of `table`, so that an outdated row never stands in for one that is filtered out."""
    if (column := table.entry.id) is None:
        raise ConfigError(f"duplicates={duplicates!r} needs ids, and {table.output.folder} was packed without --id.")

    def read_ids(shard: Shard) -> Iterator[pa.Array]:  # `RowStore.index` would keep a copy of each remote shard.
        first = 0
        for ids in (batch.column(0) for batch in verified_batches(table, shard, [column], cache=False)):
            rows = range(first, first := first + len(ids))
            yield (
                ids.take(pa.array(np.arange(len(ids)), mask=~mask_of(parts[shard.path], rows)))
                if shard.path in parts
                else ids
            )

    kind, folder, plan = table.entry.shard_schema.field(column).type, table.output.folder, plan_index(table.entry)
    if parts:
        (whole,) = plan_single_table(table.entry).parts
        plan = IndexPlan(range(0), [replace(whole, name=f"{files.checksum(repr([whole.name, parts]).encode())}.ids")])
    index = IdIndex.open(plan, kind, read_ids, lambda _, builder: builder.cached(folder))
    if not index.repeats:
        return selection
    if duplicates == "error":
        PartialStreamedStore(table).check_unique(index)
    return _Latest(table, column, parts, index).apply(selection)[0]


class _Latest(RowFilter):
    """Keeps the rows whose id no later row has."""

    def __init__(self, table: OutputTable, column: str, parts: ShardParts, index: IdIndex) -> None:
        super().__init__(table)
        self.columns, self._index, shards = [column], index, table.entry.shards
        starts = accumulate((shard.rows for shard in shards), initial=0)
        self._starts = {shard.path: start for shard, start in zip(shards, starts, strict=False)}
        self._digest = shards_digest(shards) + (repr(parts) if parts else "")

    def key(self, shard: Shard) -> str:
        return json.dumps(["latest", self.columns, self._digest, self._starts[shard.path]])

    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        last_rows = self._index.find(as_ids(chunk.column(0))[0])
        masks: np.ndarray = (last_rows <= self._starts[shard.path] + first_row + np.arange(len(chunk)))[None]
        return masks
