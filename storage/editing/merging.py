"""Which shards a compaction merges."""

from collections.abc import Iterator

from ..job.edit import TableEdit
from ..output.manifest import TableEntry


def merged_groups(entry: TableEntry, edit: TableEdit) -> list[range]:
    """The numbers of the consecutive shards that become one. All are listed if the format changes."""
    is_converted = edit.format not in (None, entry.format)
    return [group for group in _groups(entry, edit.shard_bytes or 0) if len(group) > 1 or is_converted]


def _groups(entry: TableEntry, full: int) -> Iterator[range]:
    """A shard of half the full size stays alone, so that a daily compaction does not rewrite it for a few more rows."""
    start, held, is_open = 0, 0, False
    for number, shard in enumerate(entry.shards):
        # The first release recorded only a file's size, which compression may have shrunk.
        size = shard.arrow_bytes or max(shard.bytes, shard.rows * entry.bytes_per_row)
        is_small = 2 * size < full
        if number and not (is_open and is_small and held + size <= full):
            yield range(start, number)
            start, held = number, 0
        held, is_open = held + size, is_small
    if entry.shards:
        yield range(start, len(entry.shards))
