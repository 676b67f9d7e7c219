"""Batches whose types were inferred from rows, made to agree however the rows were divided."""

from collections.abc import Callable

import pyarrow as pa

from ...base.columns import is_fractional, is_numeric, is_vector
from ..matrices import shapes_of, with_shapes
from ..options import Patterns, Roles
from ..source import AnyFragment
from ..structs import holders
from ..unify import unify
from .rows import KeyPath, key_order, widest_keys

_SPARSE = pa.struct({"indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())})


def _wider(kind: pa.DataType) -> list[pa.DataType]:
    """The types that whole numbers, or lists of them at any depth, take if other rows need them."""
    if kind == pa.int64():
        return [pa.uint64(), pa.float64()]
    return [pa.list_(item) for item in _wider(kind.value_type)[-1:]] if pa.types.is_list(kind) else []


def joint_schema(
    groups: list[tuple[pa.Schema, list[AnyFragment]]], roles: Roles, has_value: Callable[[AnyFragment, str], bool]
) -> pa.Schema:
    """As `unify`, but with the types and the order that the columns would have if all rows were in one batch."""
    seen = {(field.name, field.type) for schema, _ in groups for field in schema}
    seen |= {(field.name, field.type) for field in roles.stored or () if field.type == pa.float64()}
    widest = [widest_keys(schema) for schema, _ in groups]

    def widen(field: pa.Field) -> pa.Field:
        kinds = [kind for kind in _wider(field.type) if (field.name, kind) in seen]
        is_id = field.name in (roles.id, *roles.endpoints)  # A float would round a long id.
        return field.with_type(kinds[0]) if kinds and not (is_id and is_fractional(kinds[0])) else field

    def ordered(path: KeyPath, kind: pa.DataType) -> pa.DataType:
        if pa.types.is_list(kind):
            return pa.list_(ordered(path, kind.value_type))
        known = [keys[path] for keys in widest if path in keys]
        if not pa.types.is_struct(kind) or (path and not known):
            return kind
        names = key_order(known, kind.names)
        return pa.struct([(name, ordered((*path, name), kind.field(name).type)) for name in names])

    schema = unify([(pa.schema(map(widen, schema)), members) for schema, members in groups], roles, has_value)
    joint = with_shapes(pa.schema(ordered((), pa.struct(schema))), shapes_of(schema))
    return with_sparse_types(without_null_holders(joint), roles)


def without_null_holders(schema: pa.Schema) -> pa.Schema:
    """The schema without the all-null columns that are structs in other rows, whose fields it has by dotted names."""
    structs = set(holders(schema.names))
    return pa.schema(field for field in schema if not (field.name in structs and pa.types.is_null(field.type)))


def with_sparse_types(schema: pa.Schema, roles: Roles) -> pa.Schema:
    """The schema with types for the sparse features that have no entry in its rows."""
    types = dict(zip(schema.names, schema.types, strict=True))
    for name in roles.sparse:
        forms = _sparse_forms(name)
        types |= {column: forms[column] for column in forms.keys() & types.keys() if _has_no_values(types[column])}
    return with_shapes(pa.schema(types), shapes_of(schema))


def _sparse_forms(name: str) -> dict[str, pa.DataType]:
    """The columns that may hold a sparse feature."""
    return {name: _SPARSE} | {f"{name}{joint}{part.name}": part.type for joint in "._" for part in _SPARSE}


def _has_no_values(kind: pa.DataType) -> bool:
    if kind.num_fields or pa.types.is_struct(kind):
        return all(_has_no_values(kind.field(index).type) for index in range(kind.num_fields))
    return bool(pa.types.is_null(kind))


def with_absent_keys(schema: pa.Schema, roles: Roles) -> pa.Schema:
    """The schema with null columns for the keys that a fit and the roles name, and none of its rows happens to have."""
    named = Patterns(*roles.keys, *roles.exact, *roles.dropped, *roles.categorical)
    names = dict.fromkeys([*roles.features, *(name for name in named.names if name not in named.globs)])
    present = set(schema.names)
    names |= dict.fromkeys(name for name in roles.sparse if present.isdisjoint(_sparse_forms(name)))
    absent = [pa.field(name, pa.null()) for name in names if name not in present]
    return with_sparse_types(without_null_holders(pa.schema([*schema, *absent])), roles)


def vector_features(schema: pa.Schema, roles: Roles) -> list[str]:
    """The vector columns that are dense features."""
    return [
        field.name
        for field in schema
        if is_vector(field.type) and is_numeric(field.type)
        if roles.names_feature(field.name) or (roles.allows_feature(field.name) and is_fractional(field.type))
    ]
