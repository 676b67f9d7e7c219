"""What the reader of a file format must provide, and the helpers that readers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from ....quantization.errors import ConfigError, DataError
from ...base.columns import index_entries
from ...filesystems import files
from ..options import InputOptions, Roles
from ..source import Batch
from ..structs import holders
from .input_file import ChangedError, FilePiece, IndexRange, InputFile

_Result = TypeVar("_Result")
_ENCRYPTED = "it is encrypted, and featpack takes no keys. Write a decrypted copy."
# Words in pyarrow's errors that a sound file can cause.
_CAUSES = {
    "encrypted": _ENCRYPTED,
    "decrypt": _ENCRYPTED,
    "Integers with more than 64 bits": (
        "it has 128-bit integers, as Polars' Int128, which pyarrow cannot read. Cast them to Int64 or String."
    ),
}


@dataclass
class FormatSurvey:
    """The schemas and pieces of the files of one format."""

    schemas: list[tuple[pa.Schema, list[InputFile]]] = field(default_factory=list)
    """Each distinct schema, with the files that have it."""
    pieces: list[FilePiece] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class InputFormat(ABC):
    """The reader of one file format."""

    @abstractmethod
    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        """The files' columns, and the pieces that can be read independently."""

    @abstractmethod
    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        """The piece's rows, with at least those of `columns` that the file has, or the structs that hold them."""

    def cut(self, piece: FilePiece, parts: int) -> list[FilePiece]:
        """Split a piece further, even if a later part has to decode what comes before it."""
        return piece.split(parts)

    def row_location(self, piece: FilePiece, row: int, options: InputOptions) -> str:
        """The row number or line of a piece's row in its file, for error messages."""
        return row_place(piece.start + row)


class TypedFormat(InputFormat):
    """A format whose files state their own columns."""

    @abstractmethod
    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[FilePiece]]:
        """One file's schema and pieces, from its metadata."""

    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        def probe(file: InputFile) -> tuple[pa.Schema, list[FilePiece]]:
            try:
                schema, pieces = self.probe(file, options, roles)
                _decode_names(schema)
            except UnicodeDecodeError as error:
                raise DataError(f"the name of a column, {error.object!r}, is not UTF-8. Rename the column.") from None
            return schema, pieces

        found, groups = FormatSurvey(), dict[bytes, tuple[pa.Schema, list[InputFile]]]()
        for file, (schema, pieces) in each_file(inputs, probe):
            file.details.index, schema = stated_index(schema), schema.remove_metadata()
            groups.setdefault(schema.serialize().to_pybytes(), (schema, []))[1].append(file)
            found.pieces += pieces
        found.schemas = list(groups.values())
        return found


def _decode_names(fields: Iterable[pa.Field]) -> None:
    """Raises `UnicodeDecodeError` now, while the file is known."""
    for column in fields:
        _ = column.name
        _decode_names(map(column.type.field, range(column.type.num_fields)))


def stated_index(schema: pa.Schema) -> dict[str, IndexRange | None]:
    """A file's index columns. A range of integers is kept only in the metadata, and the others are stored."""
    index: dict[str, IndexRange | None] = {}
    for entry in index_entries(schema):
        if isinstance(entry, str):
            index |= {entry: None} if entry in schema.names else {}
            continue
        name = "__index_level_0__" if entry.get("name") is None else str(entry["name"])
        start, stop, step = ends = [entry.get(key) for key in ("start", "stop", "step")]
        if name not in schema.names and all(type(end) is int and abs(end) < 2**62 for end in ends) and step:
            index[name] = (start, stop, step)  # type: ignore[assignment]
    return index


def row_place(row: int) -> str:
    """How a message names a row of a file."""
    return f"row {row} (counting from 0)"


def stored_names(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Those of a file's top-level `names` that are needed to read `columns`, which may be dotted struct fields."""
    wanted = {*columns, *holders(columns)}
    return [name for name in names if name in wanted]


def _is_damage(error: Exception) -> bool:
    """Arrow reports bytes that it cannot decode as a bare `OSError`. Tell those apart from I/O errors."""
    if isinstance(error, MemoryError | pa.ArrowCancelled):
        return False
    if not isinstance(error, OSError):
        return True
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    by_arrow = origin is not None and origin.tb_frame.f_code.co_filename.endswith("error.pxi")
    return by_arrow and type(error) is OSError and error.errno is None


@contextmanager
def file_errors(file: InputFile) -> Iterator[None]:
    """Add the file's path to parse errors. I/O errors propagate unchanged, to be retried."""
    try:
        yield
    except (ConfigError, DataError, pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, ConfigError | DataError):
            if isinstance(error, ChangedError) or str(error).startswith(file.path):
                raise
            file.check_unchanged()
            raise type(error)(f"{file.path}: {error}") from None
        file.check_unchanged()
        if not _is_damage(error):
            raise
        detail = " ".join(str(error).split())[:300].rstrip(".")
        for sign, cause in _CAUSES.items():
            if sign in detail:
                raise DataError(f"{file.path}: {cause}") from None
        raise DataError(f"{file.path} is cut short or corrupt ({detail}). Write it again, or leave it out.") from None


def each_file(inputs: list[InputFile], work: Callable[[InputFile], _Result]) -> Iterator[tuple[InputFile, _Result]]:
    """`work` on every file, in threads that hide a store's latency. Results and the first error come in order."""

    def guarded(chunk: list[InputFile]) -> list[_Result]:
        results = []
        for file in chunk:
            with file_errors(file):
                results.append(work(file))
        return results

    threads = 32 if inputs and files.is_remote(inputs[0].path) else 2
    step = min(max(len(inputs) // (4 * threads), 1), 32)
    chunks = [inputs[start : start + step] for start in range(0, len(inputs), step)]
    pool = ThreadPoolExecutor(threads)
    try:
        for chunk, results in zip(chunks, pool.map(guarded, chunks), strict=True):
            yield from zip(chunk, results, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
