"""The id index: finds the row of an id in a range of consecutive ids, or in one of a few hash tables."""

import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..output.manifest import Shard
from .id_build import ReadIds, TableBuilder
from .id_keys import Keys, keys_of
from .id_table import IdTable
from .index_plan import IndexPart, IndexPlan

Obtain = Callable[[str, TableBuilder], Path]
"""Takes a file's name and what writes it, and returns the path of that file, old or new."""


class IdIndex:
    """The index of an id column of the type `kind`.

    Attributes:
        repeats: How many rows have the id of an earlier row.
        first_repeat: The first two rows found to have the same id.
    """

    def __init__(self, kind: pa.DataType, consecutive: range, tables: list[IdTable]) -> None:
        self._kind = kind
        self.repeats = sum(table.repeats for table in tables)
        self.first_repeat = next((table.first_repeat for table in tables if table.repeats), [0, 0])
        finders = [(table.rows, table.find) for table in reversed(tables)]
        if consecutive:
            finders.append((len(consecutive), partial(_find_in_range, consecutive)))
        if not self.repeats:  # Any match is then the only one, and the largest part has the most.
            finders.sort(key=lambda finder: -finder[0])
        self._finders = [find for _, find in finders]

    @classmethod
    def open(cls, plan: IndexPlan, kind: pa.DataType, read_ids: ReadIds, obtain: Obtain) -> "IdIndex":
        """Open the tables of a plan. Only the shards of those that `obtain` has to write are read."""
        tables: list[IdTable] = []
        for part in plan.parts:
            builder = TableBuilder(part, kind, read_ids, cls(kind, plan.consecutive, tables)._find_keys)
            tables.append(IdTable(obtain(part.name, builder)))
        return cls(kind, plan.consecutive, tables)

    @classmethod
    def of(cls, ids: Iterable[pa.Array], count: int, kind: pa.DataType) -> "IdIndex":
        """An index of `count` ids, in a temporary file that has no name once it is mapped."""
        whole = IndexPart("all.ids", 0, [Shard.model_construct(rows=count)])
        with tempfile.TemporaryDirectory() as folder:

            def obtain(name: str, write: TableBuilder) -> Path:
                write(path := Path(folder, name))
                return path

            return cls.open(IndexPlan(range(0), [whole] if count else []), kind, lambda _: ids, obtain)

    def find(self, ids: pa.Array) -> np.ndarray:
        """The last row of each id, or -1."""
        return self._find_keys(keys_of(ids, self._kind))

    def _find_keys(self, keys: Keys) -> np.ndarray:
        rows, wanted = np.empty(len(keys.keys), np.int64), keys.valid.nonzero()[0]
        rows.fill(-1)
        for tried, find in enumerate(self._finders):
            if tried:
                wanted = wanted[rows[wanted] < 0]
            if not len(wanted):
                break
            find(keys, wanted, rows)
        return rows


def _find_in_range(ids: range, keys: Keys, wanted: np.ndarray, rows: np.ndarray) -> None:
    """Modulo 2^64, which serves signed and unsigned ids alike."""
    offsets = keys.keys[wanted].view(np.uint64) - np.uint64(ids.start % 2**64)
    rows[wanted] = np.where(offsets < len(ids), offsets.view(np.int64), -1)
