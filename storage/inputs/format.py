"""What an input format provides, and the terms in which input is split into work."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from ...quantization.errors import BadValueError
from ...quantization.options import Options


class InputOptions(Options):
    """How to read the input. Each is a key of the config file and a flag."""

    input_format: str | None = None
    """The input's format, when its name and first bytes do not tell."""


@dataclass(frozen=True)
class Roles:
    """What the user has said of the columns, as names or globs. A format without types of its own may need it."""

    id: str | None = None
    label: str | None = None
    exact: tuple[str, ...] = ()
    """Other columns that must pass through unchanged: kept ones and edge endpoints."""
    features: tuple[str, ...] = ()
    """Those named as features. Empty if the default applies."""
    sparse: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


@dataclass
class InputFile:
    """A file as it was when the job was planned."""

    path: str
    size: int
    version: str
    format: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """What the format needs to remember of the file, as JSON."""


@dataclass
class Piece:
    """The part of a file from `start` to `stop`, in the format's own unit. Pieces that touch may be joined."""

    file: InputFile
    start: int
    stop: int
    weight: int
    """Roughly the bytes of its values once decoded."""
    rows: int | None
    """If known without reading them."""


@dataclass
class Batch:
    """Rows in file order. A row that could not be parsed keeps its place, with nulls, and has a problem."""

    data: pa.RecordBatch
    problems: list[BadValueError] = field(default_factory=list)


class InputFormat(ABC):
    name: ClassVar[str]

    @abstractmethod
    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[Piece]]:
        """The file's columns, and the pieces that can be read apart at no extra cost."""

    @abstractmethod
    def read(self, piece: Piece, schema: pa.Schema, options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        """The piece's rows, with those columns of `schema` that the file has."""

    def cut(self, piece: Piece, parts: int) -> list[Piece]:
        """Split a piece further, even at some cost. The default cannot."""
        return [piece]

    @abstractmethod
    def place(self, piece: Piece, row: int, options: InputOptions) -> str:
        """Where the piece's row is in the file, in words that lead a user to it."""
