"""The columns that a job sees in a source that states its types, settled with a look at its first rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from .hidden_vectors import candidates, first_values, settle_vectors
from .options import InputOptions, Roles
from .reshape import logical_schema
from .source import Piece, Source, Survey
from .spark import vector_sizes

PEEK_ROWS = 1024
_PIECES, _BATCHES = 4, 8

FirstBatches = Callable[[pa.Schema], Iterator[pa.RecordBatch]]


def survey_by_peeking(source: Source[Any], stored: pa.Schema, pieces: list[Piece[Any]], roles: Roles) -> Survey[Any]:
    """The survey of a source whose columns are `stored`, from the start of a few of its pieces."""
    schema, unread_vectors = peeked_schema(stored, source.options, roles, partial(_first_batches, source, pieces))
    return Survey(schema, pieces, unread_vectors=unread_vectors)


def peeked_schema(
    stored: pa.Schema, options: InputOptions, roles: Roles, first_batches: FirstBatches
) -> tuple[pa.Schema, dict[str, str]]:
    """`stored` with struct fields, Spark vectors and hidden vectors as in files, and a survey's `unread_vectors`.

    Reads only if there are such columns.
    """

    def spark_width(column: pa.Field) -> int | None:
        sizes = (vector_sizes(batch.column(0)) for batch in first_batches(pa.schema([column])))
        return next((int(found[found > 0][0]) for found in sizes if (found > 0).any()), None)

    schema = logical_schema(stored, options, roles, spark_width)
    hiding = candidates(schema, roles)
    samples = first_values(hiding, first_batches(hiding)) if len(hiding) else {}
    return settle_vectors(schema, samples, options, roles)


def _first_batches(source: Source[Any], pieces: Sequence[Piece[Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for piece in pieces[:: max(-(-len(pieces) // _PIECES), 1)]:
        with closing(source.read(piece, schema, PEEK_ROWS)) as batches:
            yield from (batch.data for batch in islice(batches, _BATCHES))
