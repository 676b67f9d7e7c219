"""The `duplicates` option: what happens to rows with the same id."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError
from ...storage.access.id_keys import as_ids
from ...storage.access.ids import IdIndex
from ...storage.access.index_plan import plan_index
from ...storage.access.mapping import verified_batches
from ...storage.access.partial_store import PartialStreamedStore
from ...storage.access.rowstore import shards_digest
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from .scan import RowFilter
from .selection import Selection

Duplicates = Literal["keep", "latest", "error"]


def without_duplicates(selection: Selection, table: OutputTable, duplicates: Duplicates) -> Selection:
    """Ids are compared across all of `table`, so that an outdated row never stands in for one that is filtered out."""
    if (column := table.entry.id) is None:
        raise ConfigError(f"duplicates={duplicates!r} needs ids, and {table.output.folder} was packed without --id.")

    def read_ids(shard: Shard) -> Iterator[pa.Array]:  # `RowStore.index` would keep a copy of each remote shard.
        return (batch.column(0) for batch in verified_batches(table, shard, [column], cache=False))

    kind, folder = table.entry.shard_schema.field(column).type, table.output.folder
    index = IdIndex.open(plan_index(table.entry), kind, read_ids, lambda _, builder: builder.cached(folder))
    if not index.repeats:
        return selection
    if duplicates == "error":
        PartialStreamedStore(table).check_unique(index)
    return _Latest(table, column, index).apply(selection)[0]


class _Latest(RowFilter):
    """Keeps the rows whose id no later row has."""

    def __init__(self, table: OutputTable, column: str, index: IdIndex) -> None:
        super().__init__(table)
        self.columns, self._index, shards = [column], index, table.entry.shards
        starts = accumulate((shard.rows for shard in shards), initial=0)
        self._starts = {shard.path: start for shard, start in zip(shards, starts, strict=False)}
        self._digest = shards_digest(shards)

    def key(self, shard: Shard) -> str:
        return json.dumps(["latest", self.columns, self._digest, self._starts[shard.path]])

    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        last_rows = self._index.find(as_ids(chunk.column(0))[0])
        masks: np.ndarray = (last_rows <= self._starts[shard.path] + first_row + np.arange(len(chunk)))[None]
        return masks
