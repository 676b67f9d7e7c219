"""The `where` option: an Arrow expression on pass-through columns."""

import pickle
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.errors import ConfigError, DataError, listing
from ...storage import Fit
from ...storage.base.columns import is_vector, plain_array
from ...storage.categories.values import as_kind
from ...storage.categories.vocabulary import UNKNOWN
from ...storage.filesystems import files
from ...storage.output.folder import OutputTable
from ...storage.output.manifest import Shard
from .categories import ColumnValues
from .expressions import compared_constants
from .scan import RowFilter, chunk_ranges


class Where(RowFilter):
    """Keeps the rows for which an expression is true. As in SQL, null is not true.

    It sees a categorical column's values. A row with the code for unknown is decided only if the expression does no
    more than compare that column with values of its vocabulary.
    """

    def __init__(self, table: OutputTable, fit: Fit, expression: pc.Expression, passed_through: list[str]) -> None:
        super().__init__(table)
        if not isinstance(expression, pc.Expression):
            raise ConfigError(
                "where must be a pyarrow.compute expression, such as pc.field('country') == 'jp', not "
                f"{type(expression).__name__}. A mask goes in rows=."
            )
        self._expression = expression
        try:
            serialized = pickle.dumps(expression)
        except pa.ArrowException as error:
            raise ConfigError(f"where cannot be {expression} ({error}). Refer to each column by its name.") from None
        schema = table.entry.shard_schema
        known = [ColumnValues(name, schema, fit) for name in passed_through]
        empty = _plain(pa.schema((column.name, column.type) for column in known).empty_table())
        try:
            kind = _evaluate(expression, empty).type
        except pa.ArrowException as error:
            columns = listing((f"{field.name} ({field.type})" for field in empty.schema), 20) or "none"
            problem = re.sub(r"(?s)^No match for (.*?\)) in .*", r"there is no \1", str(error))
            raise ConfigError(
                f"where={expression} does not suit {table.output.folder}: {problem}. It can use "
                f"the pass-through and categorical columns, which are {columns}, and no features in x."
            ) from None
        if kind != pa.bool_():
            raise ConfigError(f"where={expression} gives {kind}. It must be true or false for each row.")
        # Arrow does not tell which columns an expression uses.
        mentioned = [column for column in known if column.name.encode() in serialized]
        self._used = [column for column in mentioned if not _binds(expression, empty.drop_columns([column.name]))]
        self.columns = list(dict.fromkeys(column.stored for column in self._used))
        self._stand_ins = {column.name: _stand_in(expression, column) for column in self._used}
        self.purpose, coded = f"where={expression}", [each for each in self._used if each.vocabulary is not None]
        self.needs_values = [column for column in coded if self._stand_ins[column.name] is None]
        self._key = None if _calls_python(expression) else f"where {pa.__version__} {files.checksum(serialized)}"
        if self._key and fit.vocabularies:
            self._key += f" {fit.fit_id}"

    def key(self, shard: Shard) -> str | None:
        return self._key

    def known_chunks(self, shard: Shard) -> Iterator[pa.Table] | None:
        return None if self.columns else (pa.table({"": pa.nulls(len(rows))}) for rows in chunk_ranges(shard))

    def masks(self, chunk: pa.Table, shard: Shard, first_row: int) -> np.ndarray:
        if self._used:
            chunk = pa.table({column.name: self._values(column, chunk[column.stored]) for column in self._used})
        try:
            is_kept = _evaluate(self._expression, _plain(chunk))
        except pa.ArrowException as error:
            path = self.table.output.path(shard.path)
            raise ConfigError(f"where={self._expression} fails on a row of {path}: {error}") from None
        return np.asarray(is_kept.fill_null(False))[None]

    def _values(self, column: ColumnValues, stored: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        if column.vocabulary is None or (stand_in := self._stand_ins[column.name]) is None:
            return column.known(stored)
        values = column.vocabulary.decode(stored)
        return (
            values if is_vector(values.type) else pc.if_else(pc.equal(plain_array(stored), UNKNOWN), stand_in, values)
        )


def _stand_in(expression: pc.Expression, column: ColumnValues) -> pa.Scalar | None:
    """A value for which the expression gives what it would for any unknown one. None if they may differ."""
    vocabulary = column.vocabulary
    if vocabulary is None or (constants := compared_constants(expression, column.name)) is None:
        return None
    try:
        if any((vocabulary.encode(values) == UNKNOWN).any() for values in constants):
            return None
    except DataError:
        return None
    numbers = pa.array(np.arange(len(vocabulary)))  # More than it has values.
    candidates = pa.array([False, True]) if vocabulary.column.kind == "boolean" else numbers
    unknown = candidates.filter(vocabulary.encode(candidates) == UNKNOWN)[:1]
    values, _ = as_kind(unknown, column.name, vocabulary.column.kind)
    return values.cast(vocabulary.value_type)[0] if len(values) else None


def _plain(table: pa.Table) -> pa.Table:
    """Without dictionaries and extension types, for which most of Arrow's functions have no kernel."""
    return pa.table([plain_array(column) for column in table.columns], table.column_names)


def _evaluate(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    from pyarrow import acero

    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    plan = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return plan.to_table(use_threads=False).column(0)  # Without threads, the rows stay in order.


def _binds(expression: pc.Expression, empty: pa.Table) -> bool:
    try:
        _evaluate(expression, empty)
    except pa.ArrowInvalid:
        return False
    return True


def _calls_python(expression: pc.Expression) -> bool:
    """Whether it calls a function that the user registered, which may do something else the next time."""
    text = str(expression)
    return any(f"{name}(" in text for name in pc.list_functions() if not hasattr(pc, name))
