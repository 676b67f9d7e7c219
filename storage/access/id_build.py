"""Builds one hash table of the id index in bounded memory, by an external partition on the ids' hashes.

Most of the work is reading the shards into spill files. All processes that need the table share that.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..output.manifest import Shard
from .cache import Build, Usable, build_once, cached_file, cached_paths, prune, writable_folder
from .id_keys import Keys
from .id_merge import write_id_table
from .id_spill import TableLayout, is_whole, write_spill
from .id_table import IdTable
from .index_plan import IndexPart

ReadIds = Callable[[Shard], Iterable[pa.Array]]
_SPILL_ROWS = 2**21


class TableBuilder:
    """Builds the table of one part. `find_earlier` gives an id's row in the parts before it, or -1."""

    def __init__(
        self, part: IndexPart, kind: pa.DataType, read_ids: ReadIds, find_earlier: Callable[[Keys], np.ndarray]
    ) -> None:
        self._part, self._read_ids, self._find_earlier = part, read_ids, find_earlier
        self._layout = TableLayout(range(part.first_row, part.first_row + part.rows), kind)

    def __call__(self, path: Path) -> None:
        """Write the table to `path` without help. The spill files go in a temporary folder beside it."""
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            spills = list(self._spills(Path(folder)))
            for spill, write, _ in spills:
                write(spill)
            write_id_table(path, [spill for spill, _, _ in spills], self._layout)

    def cached(self, output: str) -> Path:
        """The table in an output's cache. If it is absent, build it together with the other processes that ask."""
        for path in cached_paths(output, self._part.name, IdTable.is_whole):
            return path
        prune(output)
        path = writable_folder(output) / self._part.name
        spills = list(self._spills(path.parent))

        def merge(temporary: Path) -> None:
            for spill in spills:
                build_once(*spill)
            write_id_table(temporary, [spill for spill, _, _ in spills], self._layout)

        for spill in spills:
            if path.exists() and IdTable.is_whole(path):
                break
            build_once(*spill, wait=False)
        path = cached_file(output, self._part.name, merge, IdTable.is_whole)
        for spill_path, _, _ in spills:
            with contextlib.suppress(OSError):  # Another process may have removed it.
                spill_path.unlink()
        return path

    def _spills(self, folder: Path) -> Iterator[tuple[Path, Build, Usable]]:
        shards: list[Shard] = []
        first_row = stop = self._part.first_row
        for shard in self._part.shards:
            shards.append(shard)
            stop += shard.rows
            if stop - first_row >= _SPILL_ROWS or shard is self._part.shards[-1]:
                path = folder / f"{Path(self._part.name).stem}-{first_row}.keys"
                write = partial(self._write_spill, shards, first_row)
                yield path, write, partial(is_whole, layout=self._layout, rows=stop - first_row)
                shards, first_row = [], stop

    def _write_spill(self, shards: list[Shard], first_row: int, path: Path) -> None:
        batches = (batch for shard in shards for batch in self._read_ids(shard))
        write_spill(path, batches, first_row, self._layout, self._find_earlier)
