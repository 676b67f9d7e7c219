"""What a file format for shards provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO, ClassVar, NamedTuple, Protocol

import pyarrow as pa

from ....quantization.errors import DataError


class Stamp(NamedTuple):
    """What a shard says of itself."""

    fit_id: str
    tag: str

    def metadata(self) -> dict[str, str]:
        """The stamp as Arrow schema metadata."""
        return {"featpack.fit_id": self.fit_id, "featpack.tag": self.tag}

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes] | None) -> "Stamp":
        """Read a stamp from Arrow schema metadata. An absent key reads as "none"."""
        return cls(*((metadata or {}).get(key, b"none").decode() for key in (b"featpack.fit_id", b"featpack.tag")))


class BatchWriter(Protocol):
    """An open shard file."""

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Append rows that have the shard's schema."""


class ShardFormat(ABC):
    """A subclass names itself, and is found under that name."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    published: ClassVar[bool] = False
    """True if other programs find the shards by a glob, so that they get their names only after the commit."""
    _formats: ClassVar[dict[str, "ShardFormat"]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):  # A subclass that inherits its name must not replace the format that has it.
            ShardFormat._formats.setdefault(cls.name, cls())

    @property
    def job_suffix(self) -> str:
        """The suffix of a shard in its job's folder."""
        return ".staged" if self.published else self.suffix

    def check(self, schema: pa.Schema) -> None:  # noqa: B027
        """Raise a `ConfigError` for a column that the format cannot hold exactly."""

    @abstractmethod
    def writer(self, sink: BinaryIO, schema: pa.Schema, stamp: Stamp) -> AbstractContextManager[BatchWriter]:
        """A context manager that writes one shard to `sink`, and finishes the file on exit."""

    @abstractmethod
    def stamp(self, file: pa.NativeFile) -> Stamp | None:
        """None if the format has no place for one."""

    @abstractmethod
    def read(self, file: pa.NativeFile, schema: pa.Schema, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """The named columns of every row, with the types of `schema`."""


def shard_formats() -> list[ShardFormat]:
    """Every registered format."""
    return list(ShardFormat._formats.values())


def shard_format(name: str) -> ShardFormat:
    """Look up a shard format by name. Raises `DataError` if it is unknown."""
    if name not in ShardFormat._formats:
        raise DataError(f"the shards have the format {name!r}, which this featpack lacks. Upgrade featpack.")
    return ShardFormat._formats[name]
