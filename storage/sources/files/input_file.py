"""An input file as the plan records it."""

from dataclasses import dataclass, field
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from ....quantization.errors import DataError
from ...filesystems import files
from ..source import Piece

IndexRange = tuple[int, int, int]
"""The start, stop and step of a pandas `RangeIndex`."""


@dataclass
class SidePiece:
    """A piece of an id or label file, as stored."""

    file: "InputFile"
    start: int
    stop: int
    weight: int
    rows: int | None

    @classmethod
    def of(cls, piece: "FilePiece") -> "SidePiece":
        """The stored form of a piece."""
        return cls(piece.fragment, piece.start, piece.stop, piece.weight, piece.rows)

    def piece(self) -> "FilePiece":
        """The inverse of `of`."""
        return Piece(self.file, self.start, self.stop, self.weight, self.rows)


@dataclass
class SideColumn:
    """Where an input file's ids or labels are, when they come from files of their own."""

    column: str
    wrapped: bool
    """Whether the values are stored as a matrix of one column."""
    parts: list[tuple[int, int, SidePiece]]
    """Each piece, after the row of the input file at which it starts (which may be negative) and its row count."""


@dataclass
class FileDetails:
    """What the driver learns of a file, so that workers need not learn it again."""

    partition: dict[str, str | None] = field(default_factory=dict)
    """The values in its path's `key=value` folders."""
    compression: str | None = None
    """Of the file as a whole."""
    skipped: bool = False
    """It gave no piece: it is empty, holds ids or labels, or is not data."""
    fingerprint: str | None = None
    """A hash by which an append recognises a copy."""
    aligned: dict[str, SideColumn] = field(default_factory=dict)
    """By the column's name in the table."""
    row_starts: list[tuple[int, int]] = field(default_factory=list)
    """Where rows need numbers and pieces do not count them: each piece's start, and its first row."""
    index: Annotated[dict[str, IndexRange | None], Field(exclude=True)] = field(default_factory=dict)
    """The columns of its data frame's index, with the range of each that it does not store. Not stored."""
    ranges: dict[str, IndexRange] = field(default_factory=dict)
    """Those ranges that the job reads."""
    replaced: list[str] = field(default_factory=list)
    """Its unnamed index columns that are appended as nulls, since the output has them in another type."""
    columns: str = ""
    """Text and TFRecord: the columns, encoded by `sampled.record_columns`."""
    end: int = 0
    """Text and TFRecord: the uncompressed size, which may be an estimate."""
    multiline: bool = False
    """CSV: the sample has a quoted line break."""
    delimiter: str | None = None
    """CSV without a header: the separator, which the first row alone does not tell."""
    width: int = 0
    """CSV without a header: the number of columns."""
    whole_floats: list[str] = field(default_factory=list)
    """JSON Lines: the integer columns that are written as floats."""
    min_valid_chain_bytes: Annotated[int, Field(alias="proof")] = 0
    """TFRecord: how many bytes of valid records must follow a position for it to count as a record's start."""
    uncounted: bool = False
    """Arrow stream: its batches were not counted, so it cannot be split."""
    members: dict[str, str] = field(default_factory=dict)
    """`.npz` and safetensors: the array that holds each column."""
    flat_length: Annotated[int, Field(exclude=True)] = 0
    """NumPy: the length of its matrix, if that has one dimension. Not stored."""
    unread: Annotated[list[str], Field(exclude=True)] = field(default_factory=list)
    """`.npz` and safetensors: its other arrays. Not stored."""


@dataclass
class InputFile:
    """A file as it was when the job was planned."""

    path: str
    size: int
    version: str
    format: str = ""
    details: FileDetails = field(default_factory=FileDetails)
    found_in: Annotated[str | None, Field(exclude=True)] = None
    """The folder or glob that the user gave, unless they named the file itself. Not stored."""
    notes: Annotated[list[str], Field(exclude=True)] = field(default_factory=list)
    """Warnings from the search that found it. Not stored."""

    def open(self) -> pa.NativeFile:
        """Open the file for random access."""
        return files.filesystem(self.path).open(self.path)

    def is_unchanged(self) -> bool:
        """Whether the file still has the recorded size and version."""
        now = files.filesystem(self.path).stat(self.path)
        return now is not None and (now.size, now.version) == (self.size, self.version)

    def check_unchanged(self) -> None:
        """Raise `ChangedError` unless `is_unchanged`."""
        if not self.is_unchanged():
            raise ChangedError(f"{self.path} changed while the job ran. Run again once the input is complete.")


FilePiece = Piece[InputFile]


class ChangedError(DataError):
    """An input file is no longer the one that was planned."""
