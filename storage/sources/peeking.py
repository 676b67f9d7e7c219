"""The columns that a job sees in a source that states its types, settled with a look at its first rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import pyarrow as pa

from .hidden_vectors import candidates, first_values, settle_vectors
from .options import Roles
from .reshape import logical_schema
from .source import Piece, Source, Survey
from .spark import vector_sizes

_PIECES, _BATCHES, _ROWS = 4, 8, 1024


def survey_by_peeking(source: Source[Any], stored: pa.Schema, pieces: list[Piece[Any]], roles: Roles) -> Survey[Any]:
    """`stored` with struct fields, Spark vectors and hidden vectors as in files. Reads only if it has such columns."""

    def spark_width(column: pa.Field) -> int | None:
        sizes = (vector_sizes(batch.column(0)) for batch in _first_batches(source, pieces, pa.schema([column])))
        return next((int(found[found > 0][0]) for found in sizes if (found > 0).any()), None)

    schema = logical_schema(stored, source.options, roles, spark_width)
    hiding = candidates(schema, roles)
    samples = first_values(hiding, _first_batches(source, pieces, hiding)) if len(hiding) else {}
    schema, unread_vectors = settle_vectors(schema, samples, source.options, roles)
    return Survey(schema, pieces, unread_vectors=unread_vectors)


def _first_batches(source: Source[Any], pieces: Sequence[Piece[Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for piece in pieces[:: max(-(-len(pieces) // _PIECES), 1)]:
        with closing(source.read(piece, schema, _ROWS)) as batches:
            yield from (batch.data for batch in islice(batches, _BATCHES))
