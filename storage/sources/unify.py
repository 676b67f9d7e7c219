"""One schema for files whose columns differ in order, nullability or width."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import pyarrow as pa

from ...quantization.errors import DataError, listing
from ..base.columns import is_bytes, is_fractional, is_numeric, is_text, is_vector
from .matrices import Shape, shapes_of, with_shapes
from .options import Roles
from .source import AnyFragment
from .spark import is_spark_vector

_TYPES = pa.types


def simple_type(kind: pa.DataType) -> pa.DataType:
    """A type that any writer takes: no dictionary, view or extension, and null allowed everywhere."""
    if not kind.num_fields and _TYPES.is_primitive(kind):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return simple_type(kind.storage_type)
    if _TYPES.is_dictionary(kind) or _TYPES.is_run_end_encoded(kind):
        return simple_type(kind.value_type)
    if _TYPES.is_map(kind):
        return pa.map_(simple_type(kind.key_type), simple_type(kind.item_type))
    if _TYPES.is_struct(kind):
        return pa.struct([(field.name, simple_type(field.type)) for field in kind])
    if is_vector(kind):
        item = simple_type(kind.value_type)
        return pa.large_list(item) if _TYPES.is_large_list(kind) else pa.list_(item, getattr(kind, "list_size", -1))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def common_type(a: pa.DataType, b: pa.DataType, feature: bool) -> pa.DataType | None:
    """The type that holds both, or None. Only a feature, which becomes float32 anyway, may mix floats with others."""
    if a == b or _TYPES.is_null(b):
        return a
    if _TYPES.is_null(a):
        return b
    if _TYPES.is_struct(a) and _TYPES.is_struct(b):
        fields = {field.name: field.type for field in a}
        fields |= {field.name: common_type(fields.get(field.name, field.type), field.type, feature) for field in b}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    a, b = (pa.list_(pa.float64()) if is_spark_vector(kind) else kind for kind in (a, b))
    if is_vector(a) and is_vector(b):
        item, sizes = common_type(a.value_type, b.value_type, feature), [getattr(k, "list_size", -1) for k in (a, b)]
        return None if item is None or 0 <= min(sizes) < max(sizes) else pa.list_(item, min(sizes))
    if a.num_fields or b.num_fields:
        both_maps = _TYPES.is_map(a) and _TYPES.is_map(b)
        pairs = [(a.key_type, b.key_type), (a.item_type, b.item_type)] if both_maps else []
        parts = [kind for pair in pairs if (kind := common_type(*pair, feature)) is not None]
        return pa.map_(*parts) if len(parts) == 2 else None
    if _TYPES.is_floating(a) != _TYPES.is_floating(b):
        return pa.float64() if feature and is_numeric(a) and is_numeric(b) else None
    if is_text(a) != is_text(b) and not (is_bytes(a) or is_bytes(b)):
        return None
    try:
        schemas = [pa.schema({"": kind}) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def check_distinct(names: Sequence[str], place: str) -> None:
    """Raise `DataError`, naming `place`, if a column name repeats."""
    if len(set(names)) < len(names):
        repeated = listing(repr(name) for name, count in Counter(names).items() if count > 1)
        raise DataError(f"{place} has duplicate column names: {repeated}. Rename or remove one of each.")


def absence_notes(
    groups: Iterable[tuple[Collection[str], list[AnyFragment]]], one: str = "file", many: str = "files"
) -> list[str]:
    """Warnings of the columns that some files lack. Each group is some names and the files that have just those."""
    groups = [(dict.fromkeys(names), members) for names, members in groups]
    total = sum(len(members) for _, members in groups)
    counts = Counter[str]()
    for names, members in groups:
        counts.update(dict.fromkeys(names, len(members)))
    partial = [name for name, count in counts.items() if count < total]
    if not partial:
        return []
    first = next(members[0] for names, members in groups if partial[0] not in names)
    return [
        f"Not every {one} has the column{'s' * (len(partial) > 1)} {listing(map(repr, partial))}: "
        f"{partial[0]!r} was not found in {total - counts[partial[0]]:,} of {total:,} {many}, such as {first.path}. "
        "Where absent, it is null."
    ]


def unify(
    groups: list[tuple[pa.Schema, list[AnyFragment]]], roles: Roles, has_value: Callable[[AnyFragment, str], bool]
) -> pa.Schema:
    """Columns in the order of their first appearance. A file whose column is all null has no say in its type."""
    seen: dict[str, dict[pa.DataType, list[list[AnyFragment]]]] = {}
    for schema, members in groups:
        check_distinct(schema.names, members[0].path)
        for field in schema:
            seen.setdefault(field.name, {}).setdefault(simple_type(field.type), []).append(members)
    fields = []
    for name, variants in seen.items():
        owners = {kind: lists[0][0] for kind, lists in variants.items() if not _TYPES.is_null(kind)}
        if len(owners) > 1 and not all(map(_TYPES.is_floating, owners)) and not roles.ignores(name):
            filled = {
                kind: next((file for members in variants[kind] for file in members if has_value(file, name)), None)
                for kind in owners
            }
            owners = {kind: file for kind, file in filled.items() if file} or dict([next(iter(owners.items()))])
        fields.append((name, _joint_type(name, owners, roles)))
    return with_shapes(pa.schema(fields), _joint_shapes(groups, roles))


def _joint_shapes(groups: list[tuple[pa.Schema, list[AnyFragment]]], roles: Roles) -> dict[str, Shape]:
    """The first shape that is stated for each column. Rows of another size are found later, as bad ones."""
    first: dict[str, tuple[Shape, AnyFragment]] = {}
    for schema, members in groups:
        for name, shape in shapes_of(schema).items():
            known, owner = first.setdefault(name, (shape, members[0]))
            is_feature = roles.names_feature(name) or (
                roles.allows_feature(name) and is_fractional(schema.field(name).type)
            )
            if is_feature and shape != known and math.prod(shape) == math.prod(known):
                raise DataError(
                    f"the column {name!r} has the shape {list(known)} in {owner.path}, but {list(shape)} in "
                    f"{members[0].path}. Give it one shape, or leave the column out with --drop."
                )
    return {name: shape for name, (shape, _) in first.items()}


def _joint_type(name: str, owners: dict[pa.DataType, AnyFragment], roles: Roles) -> pa.DataType:
    joint, feature = pa.null(), len(owners) > 1 and roles.allows_feature(name)
    for kind, file in owners.items():
        wider = common_type(joint, kind, feature)
        if wider is None and not roles.ignores(name):
            other = next((k for k in owners if common_type(k, kind, feature) is None), next(iter(owners)))
            raise DataError(
                f"the column {name!r} holds {other} in {owners[other].path}, but {kind} in {file.path}. "
                "Give it one type, or leave the column out with --drop."
            )
        joint = joint if wider is None else wider
    return joint
