"""All of a table's input files as one source of Arrow batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from ...quantization.errors import DataError, FeatpackError
from ..files import filesystem
from .format import Batch, InputFile, InputFormat, InputOptions, Piece, Roles
from .parquet import Parquet

FORMATS: dict[str, InputFormat] = {"parquet": Parquet()}


@dataclass
class Source:
    schema: pa.Schema
    pieces: list[Piece]
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""


@contextmanager
def _reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except FeatpackError:
        raise
    except (pa.ArrowException, OSError) as error:
        _check_unchanged(file)
        raise DataError(f"{file.path} is cut short or corrupt: {error} Write it again, or leave it out.") from None


def _check_unchanged(file: InputFile) -> None:
    now = filesystem(file.path).stat(file.path)
    if now is None or (now.size, now.version) != (file.size, file.version):
        raise DataError(f"{file.path} changed while the job ran. Run again once the input is complete.")


def survey(files: list[InputFile], options: InputOptions, roles: Roles) -> Source:
    """Settle the schema from footers or a bounded sample, and split the files into pieces."""
    schemas, pieces = [], []
    for file in files:
        file.format = options.input_format or "parquet"
        with _reading(file):
            schema, own = FORMATS[file.format].probe(file, options, roles)
        schemas.append(schema.remove_metadata())
        pieces += own
    unified = pa.unify_schemas(schemas, promote_options="permissive")
    types = [(f.name, f.type.value_type if pa.types.is_dictionary(f.type) else f.type) for f in unified]
    return Source(pa.schema(types), pieces)


def read_piece(piece: Piece, schema: pa.Schema, options: InputOptions, batch_rows: int) -> Iterator[Batch]:
    """The piece's rows with exactly the columns of `schema`, a selection from the source's."""
    _check_unchanged(piece.file)
    with _reading(piece.file):
        for batch in FORMATS[piece.file.format].read(piece, schema, options, batch_rows):
            if not batch.data.schema.equals(schema):
                batch.data = batch.data.select(schema.names).cast(schema)
            yield batch
    _check_unchanged(piece.file)


def cut_piece(piece: Piece, parts: int) -> list[Piece]:
    return FORMATS[piece.file.format].cut(piece, parts)


def place_of(piece: Piece, row: int, options: InputOptions) -> str:
    """The file and the place in it of a piece's row."""
    return f"{piece.file.path}, {FORMATS[piece.file.format].place(piece, row, options)}"
