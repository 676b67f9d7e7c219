"""Finds the pass-through columns that are regular over a whole table, so that all their batches can be tensors.

A column is regular if a NumPy array holds it exactly: numbers, or equally long lists of numbers. Only floats may be
null, since they have NaN.
"""

import json
from collections.abc import Iterable
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc

from ..base.columns import is_vector, item_type, plain_array
from ..output.folder import OutputTable
from ..table.fit import Fit
from .mapping import is_mapped_in_place
from .scans import cached_bytes, column_batches

Shapes = dict[str, list[int]]
"""For each regular column the shape of one row's value: `[]`, or `[length]` for a list."""


def passed_through(table: OutputTable, fit: Fit) -> list[str]:
    """The names of the shards' columns that are not dense or sparse features. Categorical ones are among them."""
    sparse = {field.name for feature in fit.sparse for field in feature.fields(feature.name)}
    return [name for name in table.columns if name not in sparse]


def _has_numbers(kind: pa.DataType) -> bool:
    item = item_type(kind)
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_temporal
    return any(test(item) for test in tests) and not pa.types.is_interval(item)


def is_regular_without_nulls(kind: pa.DataType) -> bool:
    """Whether nulls alone decide if a column of this type is regular. A job records which such columns have any."""
    return bool(pa.types.is_primitive(kind) and _has_numbers(kind) and not pa.types.is_floating(kind))


def _shape(array: pa.Array) -> list[int] | None:
    items, shape = plain_array(array), []
    if is_vector(items.type):
        lengths = pc.min_max(pc.list_value_length(items)).as_py()
        if items.null_count or lengths["min"] != lengths["max"]:
            return None
        items, shape = plain_array(items.flatten()), [lengths["min"]]
    return shape if pa.types.is_floating(items.type) or not items.null_count else None


def regular_shapes(batch: pa.RecordBatch) -> Shapes:
    """The shapes of the regular columns of a non-empty batch."""
    shapes = {field.name: _shape(batch.column(field.name)) for field in batch.schema if _has_numbers(field.type)}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def common_shapes(parts: Iterable[Shapes]) -> Shapes:
    """The columns that are regular, with the same shape, in all parts."""
    common: Shapes | None = None
    for part in parts:
        common = part if common is None else {name: shape for name, shape in common.items() if part.get(name) == shape}
    return common or {}


def table_shapes(table: OutputTable, columns: list[str]) -> Shapes:
    """The shapes of those `columns` that are regular. Scans the shards where the manifest does not decide it."""
    kinds = {field.name: field.type for field in table.entry.shard_schema if field.name in columns}
    floats = {name for name, kind in kinds.items() if pa.types.is_floating(kind)}
    to_scan = [name for name, kind in kinds.items() if _has_numbers(kind) and name not in floats]
    shapes: Shapes = {name: [] for name in floats}
    with_nulls = table.entry.null_columns
    if with_nulls is not None and not is_mapped_in_place(table):  # A scan could fetch every shard.
        decided = {name for name in to_scan if is_regular_without_nulls(kinds[name])}
        shapes |= {name: [] for name in to_scan if name in decided and name not in with_nulls}
        to_scan = [name for name in to_scan if name not in decided]
    if not to_scan:
        return shapes
    if is_mapped_in_place(table):
        return shapes | _scan(table, to_scan)
    key = json.dumps(["checksummed", to_scan, [shard.checksum for shard in table.entry.shards]])
    content = cached_bytes(table, key, ".shapes", lambda: json.dumps(_scan(table, to_scan)).encode())
    return shapes | cast(Shapes, json.loads(content))


def _scan(table: OutputTable, columns: list[str]) -> Shapes:
    """A scalar column's header tells whether it has nulls, so a mapped one's values are never read from disk."""
    batches = (batch for shard in table.entry.shards for batch in column_batches(table, shard, columns))
    return common_shapes(map(regular_shapes, batches))
