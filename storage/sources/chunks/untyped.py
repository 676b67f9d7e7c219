"""Batches whose types were inferred from rows, made to agree however the rows were divided."""

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...base.columns import is_fractional, is_numeric, is_vector
from ..options import Patterns, Roles
from ..source import AnyFragment
from ..unify import unify
from .rows import key_order

_WIDER = {pa.int64(): [pa.uint64(), pa.float64()], pa.list_(pa.int64()): [pa.list_(pa.float64())]}


def joint_schema(
    groups: list[tuple[pa.Schema, list[AnyFragment]]],
    widest_rows: Iterable[Sequence[str]],
    roles: Roles,
    has_value: Callable[[AnyFragment, str], bool],
) -> pa.Schema:
    """As `unify`, but with the types and the order that the columns would have if all rows were in one batch."""
    seen = {(field.name, field.type) for schema, _ in groups for field in schema}

    def widen(field: pa.Field) -> pa.Field:
        kinds = [kind for kind in _WIDER.get(field.type, ()) if (field.name, kind) in seen]
        is_id = field.name in (roles.id, *roles.endpoints)  # A float would round a long id.
        return field.with_type(kinds[0]) if kinds and not (is_id and is_fractional(kinds[0])) else field

    schema = unify([(pa.schema(map(widen, schema)), members) for schema, members in groups], roles, has_value)
    return pa.schema(map(schema.field, key_order(widest_rows, schema.names)[0]))


def with_absent_keys(schema: pa.Schema, roles: Roles) -> pa.Schema:
    """The schema with null columns for the keys that a fit and the roles name, and none of its rows happens to have."""
    named = Patterns(*roles.keys, *roles.exact, *roles.dropped)
    names = dict.fromkeys([*roles.features, *(name for name in named.names if name not in named.globs)])
    present = set(schema.names)
    return pa.schema([*schema, *(pa.field(name, pa.null()) for name in names if name not in present)])


def vector_features(schema: pa.Schema, roles: Roles) -> list[str]:
    """The vector columns that are dense features."""
    return [
        field.name
        for field in schema
        if is_vector(field.type) and is_numeric(field.type)
        if roles.names_feature(field.name) or (roles.allows_feature(field.name) and is_fractional(field.type))
    ]


def with_missing_vectors(batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
    """The batch with nulls for the empty vectors of these columns, since BigQuery gives a null array as empty."""
    for name in names:
        vectors = batch.column(name)
        if (is_empty := pc.equal(pc.list_value_length(vectors), 0)).true_count:
            nulled = pc.if_else(is_empty, pa.scalar(None, vectors.type), vectors)
            batch = batch.set_column(batch.schema.get_field_index(name), name, nulled)
    return batch
