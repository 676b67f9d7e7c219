"""Tables of values and their counts, and the sorted files in which they wait when memory would not hold them."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..filesystems import files

_BLOCK_BYTES = 2**18


def counted(values: pa.Array, counts: np.ndarray | pa.Array) -> pa.RecordBatch:
    """The table that this module's functions take and give."""
    return pa.record_batch([values, pa.array(counts, pa.int64())], ["value", "count"])


def summed(tables: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Each distinct value once, with the sum of its counts."""
    values, counts = pa.concat_batches(tables).columns
    encoded = values.dictionary_encode()
    sums = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(sums, encoded.indices.to_numpy(), counts.to_numpy())
    return counted(encoded.dictionary, sums)


def write_run(folder: str, blocks: Iterable[pa.RecordBatch], schema: pa.Schema) -> str:
    """Write blocks of distinct values, each above the block before, as one sorted file. Returns its path."""
    path = f"{folder}/{secrets.token_hex(7)}.arrow"
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with files.filesystem(path).create(path) as sink, pa.ipc.new_file(sink, schema, options=options) as writer:
        for block in filter(len, blocks):
            ordered, step = block.sort_by("value"), max(len(block) * _BLOCK_BYTES // block.nbytes, 1)
            for start in range(0, len(ordered), step):
                writer.write_batch(ordered.slice(start, step))
    return path


def merged(paths: Sequence[str], rest: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """The sum of some files and of a table of distinct values, as blocks that each lie above the block before.

    It holds a few of each file's batches at a time.
    """
    with ExitStack() as stack:
        runs = [_batches(stack.enter_context(files.filesystem(path).open(path))) for path in paths]
        runs.append(filter(len, [rest.sort_by("value")]))
        heads = {run: head for run in runs if (head := next(run, None)) is not None}
        while heads:
            # No run has an unread value below its head's last, so all counts up to the least of those are complete.
            frontier = pc.min(pa.concat_arrays([head["value"][-1:] for head in heads.values()]))
            ready = []
            for run, head in list(heads.items()):
                count = _count_up_to(head["value"], frontier)
                ready.append(head[:count])
                heads[run] = head[count:]
                # A head that is nearly used up would hold the frontier back, and make the next block tiny.
                if heads[run].nbytes < _BLOCK_BYTES // 2 and (more := next(run, None)) is not None:
                    heads[run] = pa.concat_batches([heads[run], more])
                if not len(heads[run]):
                    del heads[run]
            yield summed(ready)


def _batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    return (reader.get_batch(index) for index in range(reader.num_record_batches))


def _count_up_to(ascending: pa.Array, limit: pa.Scalar) -> int:
    low, high, bound = 0, len(ascending), limit.as_py()
    while low < high:  # Python orders text by code point, which is the order of its UTF-8 bytes, as in Arrow.
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle].as_py() <= bound else (low, middle)
    return low


def most_frequent(blocks: Iterable[pa.RecordBatch], schema: pa.Schema, limit: int) -> tuple[pa.RecordBatch, int]:
    """The `limit` most frequent values of blocks from `merged`, and the number of all. A tie goes to the lower."""
    held, rows, floor, distinct = [pa.RecordBatch.from_pylist([], schema)], 0, 0, 0

    def trimmed() -> pa.RecordBatch:
        table = pa.concat_batches(held)
        held.clear()
        return table.take(pc.sort_indices(table, [("count", "descending"), ("value", "ascending")])[:limit])

    for block in blocks:
        distinct += len(block)
        held.append(block.filter(pc.greater(block["count"], floor)))  # A later value loses a tie.
        if (rows := rows + len(held[-1])) > limit + limit // 2:
            held, rows = [trimmed()], limit
            floor = held[0]["count"][-1].as_py()
    return trimmed(), distinct
