"""From the columns of a data file to those of its table, which may have renamed, added and dropped some since."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from json import dumps, loads

import pyarrow as pa

from ...base.batches import record_batch
from ...base.columns import is_bytes, is_vector, map_items, plain_array, plain_type

_IDENTITY = b"featpack:identity"
_ID_KEYS = (b"PARQUET:field_id", b"iceberg.id")
_SMALL = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


@dataclass(frozen=True)
class Identity:
    """How to find a column, or a struct's field, in a data file."""

    key: str
    """Stays the same when it is renamed."""
    id: int | None
    """Its field id, which counts in a file that has such ids."""
    names: Sequence[str]
    """Its names in other files."""
    default: str | None = None
    """Its value where a file lacks it, from `to_text`."""

    @property
    def can_be_partition(self) -> bool:
        """False for a field that goes by its name in the files. Delta's partition columns are not in them."""
        return self.id is not None or not self.names

    @classmethod
    def of(cls, field: pa.Field) -> "Identity":
        """What `with_identities` gave the field."""
        return cls(**loads(field.metadata[_IDENTITY]))


def field_id(field: pa.Field) -> int | None:
    """The id that a Parquet or ORC file states for a field."""
    metadata = field.metadata or {}
    return next((int(metadata[key]) for key in _ID_KEYS if key in metadata), None)


def with_identities(fields: Iterable[pa.Field], identify: Callable[[pa.Field], Identity]) -> list[pa.Field]:
    """A table's fields with an identity at every depth, and in the types that Parquet files usually give."""

    def convert(kind: pa.DataType) -> pa.DataType:
        kind = plain_type(kind)
        if pa.types.is_struct(kind):
            return pa.struct(with_identities(kind, identify))
        if pa.types.is_map(kind):
            return pa.map_(convert(kind.key_type), convert(kind.item_type))
        return pa.list_(convert(kind.value_type)) if is_vector(kind) else _SMALL.get(kind, kind)

    return [pa.field(f.name, convert(f.type), metadata={_IDENTITY: dumps(vars(identify(f)))}) for f in fields]


def keys_by_name(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name and `Identity.key` of each column, and of each field of a struct."""
    for field in fields:
        yield prefix + field.name, Identity.of(field).key
        if pa.types.is_struct(field.type):
            yield from keys_by_name(field.type, f"{prefix}{field.name}.")


def _integer_type(kind: pa.DataType) -> pa.DataType:
    return pa.int32() if kind.bit_width == 32 else pa.int64()


def to_text(value: pa.Scalar) -> str:
    """A partition value or a default, for the plan. Times count their units, and bytes are in hex."""
    if is_bytes(value.type):
        return str(value.as_py().hex())
    return str(value.value if pa.types.is_temporal(value.type) else value.cast(pa.string()).as_py())


def repeated(text: str | None, kind: pa.DataType, rows: int) -> pa.Array:
    """The value that `to_text` gave, or null, so many times."""
    if text is None:
        return pa.nulls(rows, kind)
    if is_bytes(kind):
        return pa.repeat(pa.scalar(bytes.fromhex(text), kind), rows)
    value = pa.scalar(int(text), _integer_type(kind)) if pa.types.is_temporal(kind) else pa.scalar(text)
    return pa.repeat(value.cast(kind), rows)


def _has_struct(kind: pa.DataType) -> bool:
    if pa.types.is_map(kind):
        return _has_struct(kind.key_type) or _has_struct(kind.item_type)
    return _has_struct(kind.value_type) if is_vector(kind) else bool(pa.types.is_struct(kind))


class Projection:
    """Turns a file's `stored` fields into the table's `wanted` ones. It leaves casting to `reshape.Conformer`."""

    def __init__(self, wanted: Iterable[pa.Field], stored: Iterable[pa.Field], constants: Mapping[str, str]) -> None:
        by_name, self._constants = {field.name: field for field in stored}, constants
        by_id = {number: field for field in by_name.values() if (number := field_id(field)) is not None}
        self._fields: list[tuple[pa.Field, pa.Field | None, str | None]] = []
        for field in wanted:
            identity = Identity.of(field)
            if by_id and identity.id is not None:
                found = by_id.get(identity.id)
            else:
                found = next((by_name[name] for name in identity.names if name in by_name), None)
            # Without column mapping a Delta key is a bare name, which a struct's field may share with a partition.
            value = constants.get(identity.key, identity.default) if identity.can_be_partition else identity.default
            self._fields.append((field, found, value))
        self.columns = [found.name for _, found, _ in self._fields if found is not None]
        """The file's own names for what must be read."""

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = self._arrays(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch))
        schema = pa.schema((field.name, array.type) for (field, _, _), array in zip(self._fields, arrays, strict=True))
        return record_batch(arrays, schema, len(batch))

    def _arrays(self, held: Mapping[str, pa.Array], rows: int) -> list[pa.Array]:
        return [
            repeated(constant, field.type, rows)
            if found is None
            else self._nested(held[found.name], field.type, plain_type(found.type))
            for field, found, constant in self._fields
        ]

    def _nested(self, array: pa.Array, wanted: pa.DataType, stored: pa.DataType) -> pa.Array:
        if not _has_struct(wanted) or not _has_struct(stored):
            return array
        array = plain_array(array)
        if pa.types.is_struct(wanted):
            held = dict(zip(stored.names, array.flatten(), strict=True))
            arrays = Projection(wanted, stored, self._constants)._arrays(held, len(array))
            return pa.StructArray.from_arrays(arrays, wanted.names, mask=array.is_null())
        if pa.types.is_map(wanted):
            array = pa.concat_arrays([array])  # `keys` and `items` ignore a slice.
            keys = self._nested(array.keys, wanted.key_type, stored.key_type)
            items = self._nested(array.items, wanted.item_type, stored.item_type)
            return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
        return map_items(array, lambda items: self._nested(items, wanted.value_type, plain_type(stored.value_type)))
