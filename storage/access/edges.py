"""Maps the node ids of edges to row numbers of their node tables."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...quantization.errors import ConfigError, DataError
from ..base.columns import is_text, plain_array, plain_type
from ..errors import UnknownIdError
from ..output.folder import Output
from ..table.roles import Edges
from .id_keys import as_ids
from .ids import IdIndex
from .rowstore import RowStore


class UnknownNodeError(UnknownIdError):
    """An edge starts or ends at a node that its node table does not have."""


def _edges(output: Output, name: str) -> Edges:
    edges = output.table(name).entry.edges
    if edges is None:
        raise ConfigError(f"{output.folder}: {name!r} is not an edge table. Pack it with `src` and `dst`.")
    return edges


def endpoint_tables(output: Output, name: str) -> tuple[str, str]:
    """The names of an edge table's source and destination node tables."""
    edges = _edges(output, name)
    if edges.src_table is None or edges.dst_table is None:
        raise ConfigError(
            f"{output.folder}: the edge table {name!r} was packed without its nodes. "
            "Put both under `tables` in one config, and give the nodes an `id`."
        )
    return edges.src_table, edges.dst_table


def node_rows(index: IdIndex, kind: pa.DataType, ids: pa.Array) -> np.ndarray:
    """The rows of a shard's `ids` in an index of ids of the type `kind`, or -1.

    A shard stores UUIDs as plain 16 bytes, and the nodes may have them as text.
    """
    rows = index.find(as_ids(ids)[0])
    if plain_type(ids.type) == pa.binary(16) and is_text(plain_type(kind)):
        unknown = rows < 0
        rows[unknown] = index.find(plain_array(ids).filter(unknown).cast(pa.uuid()))
    return rows


def _rows_in(nodes: RowStore, ids: pa.Array) -> np.ndarray:
    nodes.check_unique(nodes.index)
    return node_rows(nodes.index, nodes.schema.field(nodes.id_column).type, ids)


def _endpoints(output: Output, name: str, ends: list[tuple[str, str]]) -> Iterator[list[np.ndarray]]:
    """For each batch of edges, the node rows of each `(column, node table)`."""
    stores = {table: RowStore(output, table) for _, table in ends}
    context, first = f"{output.folder}: edge table {name!r}", 0
    for batch in output.table(name).all_batches(list(dict(ends))):
        found = []
        for column, table in ends:
            ids = batch.column(column)
            try:
                rows = _rows_in(stores[table], ids)
            except ConfigError as error:
                raise DataError(f"{context}, column {column!r} cannot refer to the table {table!r}: {error}") from None
            for row in np.flatnonzero(rows < 0)[:1].tolist():
                raise UnknownNodeError(
                    f"{context}, row {first + row}, column {column!r}: unknown node {ids[row].as_py()!r}, which is not "
                    f"in the table {table!r}. Add the node or remove the edge, and pack again."
                )
            found.append(rows)
        yield found
        first += len(batch)


def edge_rows(output: Output, name: str) -> np.ndarray:
    """int64 `[2, edges]`: each edge's source and destination as row numbers of their node tables, in table order."""
    edges, (source, destination) = _edges(output, name), endpoint_tables(output, name)
    out, first = np.empty((2, output.table(name).entry.rows), np.int64), 0
    for sources, destinations in _endpoints(output, name, [(edges.src, source), (edges.dst, destination)]):
        out[0, first : first + len(sources)], out[1, first : first + len(sources)] = sources, destinations
        first += len(sources)
    return out


def check_edges(output: Output, name: str) -> None:
    """Raise `UnknownNodeError` for an edge to an absent node. An endpoint with no node table is not checked."""
    edges = _edges(output, name)
    pairs = (edges.src, edges.src_table), (edges.dst, edges.dst_table)
    if (ends := [(column, table) for column, table in pairs if table]) and output.table(name).entry.rows:
        for _ in _endpoints(output, name, ends):
            pass
