"""Recognising rows in memory that a job has seen before."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ...base.columns import is_bytes, is_text, is_vector
from .convert import MemoryChunk


def content_hash(chunks: Sequence[MemoryChunk]) -> str:
    """A hash of the columns and values, by which a repeated call is known. It does not depend on their batching."""
    streams, names = _Streams(), dict.fromkeys(name for chunk in chunks for name in chunk.schema.names)
    for chunk in chunks:
        for batch in chunk.read(0, chunk.rows, chunk.schema.names):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name in names:
                streams.add((name,), columns[name] if name in columns else pa.nulls(len(batch)))
    return streams.digest()


class _Streams:
    """Hashes each column's null positions, lengths and values apart, so that the ends of batches leave no mark."""

    def __init__(self) -> None:
        self._hashers = defaultdict[tuple[str, ...], xxhash.xxh3_128](xxhash.xxh3_128)
        self._counts, self._types = Counter[tuple[str, ...]](), dict[tuple[str, ...], pa.DataType]()

    def add(self, path: tuple[str, ...], array: pa.Array) -> None:
        first, kind = self._counts[path], array.type
        self._counts[path] += len(array)
        if array.null_count:
            self._feed(path, "nulls", first + np.flatnonzero(array.is_null()))
            array = array.drop_null()
        if not len(array):
            return
        if pa.types.is_map(kind):
            self.add((*path, "entries"), array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        elif pa.types.is_struct(kind):
            for name, field in zip(kind.names, array.flatten(), strict=True):
                self.add((*path, name), field)
        elif is_vector(kind):
            self._feed(path, "lengths", pc.list_value_length(array).to_numpy().astype(np.int64))
            self.add((*path, "items"), array.flatten())
        elif is_text(kind) or is_bytes(kind):
            array = array.cast(pa.large_binary())
            ends = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
            self._feed(path, "lengths", np.diff(ends))
            self._feed(path, "bytes", (array.buffers()[2] or b"")[ends[0] : ends[-1]])
        elif pa.types.is_nested(kind):  # A union.
            self._feed(path, "text", "".join(f"{value!r}\n" for value in array.to_pylist()).encode())
        else:
            if self._types.get(path) != kind:
                self._feed(path, "types", f"{kind} from {first if path in self._types else 0}".encode())
                self._types[path] = kind
            array = array.cast(pa.uint8()) if pa.types.is_boolean(kind) else array
            size = array.type.byte_width
            self._feed(path, "values", array.buffers()[1].slice(size * array.offset, size * len(array)))

    def _feed(self, path: tuple[str, ...], stream: str, content: Any) -> None:
        self._hashers[*path, stream].update(content)

    def digest(self) -> str:
        columns = [path for path in self._counts if len(path) == 1]
        hashes = sorted((path, hasher.hexdigest()) for path, hasher in self._hashers.items())
        return xxhash.xxh3_128_hexdigest(json.dumps([columns, hashes]).encode())
