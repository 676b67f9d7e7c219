"""Rows in the caller's memory as a source. Only the process that holds them can read them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pyarrow as pa

from ..options import InputOptions
from .convert import MemoryChunk
from .source import ChunkedSource


class MemorySource(ChunkedSource[MemoryChunk]):
    """The plan records only its token, which is usually `content_hash`."""

    kind: ClassVar[str] = "memory"

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        source = cls(plain["rows_name"], plain["token"], [], options)
        source.empty_is_missing = plain["empty_is_missing"]
        return source

    def schema_groups(self) -> list[tuple[pa.Schema, list[MemoryChunk]]]:
        groups: dict[bytes, tuple[pa.Schema, list[MemoryChunk]]] = {}
        for chunk in self.chunks:
            groups.setdefault(chunk.schema.serialize().to_pybytes(), (chunk.schema, []))[1].append(chunk)
        return list(groups.values())
