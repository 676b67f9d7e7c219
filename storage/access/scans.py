"""Reads a few columns of a shard without keeping a copy of it, and caches what is worked out from them."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from ..filesystems import files
from ..output.folder import OutputTable
from ..output.manifest import Shard
from .cache import cached_file
from .mapping import is_mapped_in_place, map_file, verified_batches


def column_batches(table: OutputTable, shard: Shard, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """A shard's non-empty batches. Consume them all: a damaged file may raise `ShardError` only at the end."""
    if not is_mapped_in_place(table):
        yield from verified_batches(table, shard, columns, cache=False)
    elif shard.rows:
        for batch in map_file(table, shard, table.locate(shard)):
            yield table.checked(shard, batch.select(columns))


def cached_bytes(table: OutputTable, key: str, suffix: str, compute: Callable[[], bytes]) -> bytes:
    """The result of `compute`, which `key` must determine. One process of a machine computes it for all.

    The file holds a checksum, a newline and the result. A corrupt one is built again.
    """
    name, results = files.checksum(key.encode()), []

    def with_checksum(result: bytes) -> bytes:
        results.append(result)  # Not read again afterwards, when the cache may have been pruned.
        return files.checksum(name.encode() + result).encode() + b"\n" + result

    def build(path: Path) -> None:
        path.write_bytes(with_checksum(compute()))

    def is_intact(path: Path) -> bool:
        content = files.read_if_present(str(path)) or b""
        return content == with_checksum(content.partition(b"\n")[2])

    cached_file(table.output.folder, name + suffix, build, is_intact)
    return results[-1]
