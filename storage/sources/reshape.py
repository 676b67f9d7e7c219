"""From the columns as files store them to those that the job sees: struct fields, dense vectors and bfloat16."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.base.layout import match_names
from ...quantization.errors import BadValueError, ConfigError, DataError
from ..base.batches import record_batch
from ..base.columns import is_fractional, is_numeric, is_text, is_vector, item_type, map_items, plain_array, plain_type
from .matrices import flatten_matrices, matrix_item, shapes_of, with_shapes
from .options import MATRIX, InputOptions, Patterns, Roles
from .source import Batch
from .spark import densify, is_spark_vector
from .structs import holders, nested_fields, with_nested_fields
from .text_vectors import as_cells, parse_vectors
from .unify import check_distinct

_HALVES = (pa.uint16(), pa.int16(), pa.binary(2))


def _expanded(name: str, kind: pa.DataType, roles: Roles) -> Iterator[tuple[str, pa.DataType]]:
    """A struct becomes its fields if one is a feature or is named. Any other passes through whole."""
    if is_spark_vector(kind):
        yield name, pa.list_(pa.float64()) if roles.allows_feature(name) and name not in roles.sparse else kind
    elif not pa.types.is_struct(kind) or name in roles.sparse or name in roles.as_exact.names:
        yield name, kind
    elif name not in roles.as_dropped and any(
        leaf in roles.as_used
        or leaf in roles.as_dropped
        or (roles.allows_feature(leaf) and (is_fractional(matrix_item(held) or held) or is_spark_vector(held)))
        for leaf, held in nested_fields(name, kind)
    ):
        for field in kind:
            yield from _expanded(f"{name}.{field.name}", field.type, roles)
    else:
        yield name, kind


def bfloat16_patterns(options: InputOptions) -> list[str]:
    """The names and globs of the columns whose 16 bits are bfloat16 numbers."""
    return options.bfloat16 or [MATRIX] * (options.dtype == "bfloat16")


def _with_item(kind: pa.DataType, item: pa.DataType) -> pa.DataType:
    return pa.list_(item, getattr(kind, "list_size", -1)) if is_vector(kind) else item


def logical_schema(
    stored: pa.Schema, options: InputOptions, roles: Roles, spark_width: Callable[[pa.Field], int | None]
) -> pa.Schema:
    """The columns that the job sees. `spark_width` looks up the size of a Spark vector."""
    pairs = [pair for field in stored for pair in _expanded(field.name, field.type, roles)]
    check_distinct([name for name, _ in pairs], "the input, with struct fields under their dotted names,")
    types = dict(pairs)
    for field in stored:
        for name, kind in with_nested_fields(field):
            if is_spark_vector(kind) and is_vector(types.get(name, kind)):
                types[name] = pa.list_(pa.float64(), spark_width(pa.field(name, kind)) or -1)
    patterns = [name for name in bfloat16_patterns(options) if name in types or name not in roles.fitted_bfloat16]
    for name in match_names("--bfloat16", patterns, list(types)):
        if name in roles.fitted_bfloat16 and (is_fractional(types[name]) or pa.types.is_null(item_type(types[name]))):
            continue
        if item_type(types[name]) not in _HALVES:
            raise ConfigError(f"--bfloat16: the column {name!r} holds {types[name]}, not 16-bit integers or 2 bytes.")
        types[name] = _with_item(types[name], pa.float32())
    return with_shapes(pa.schema(types), shapes_of(stored))


def _find(name: str, columns: dict[str, pa.Array]) -> pa.Array | None:
    if name in columns:
        return columns[name]
    for prefix in holders([name]):
        holder = columns.get(prefix)
        if holder is not None and pa.types.is_struct(plain_type(holder.type)):
            holder = plain_array(holder)
            found = _find(name.removeprefix(f"{prefix}."), dict(zip(holder.type.names, holder.flatten(), strict=True)))
            if found is not None:
                return found
    return None


def _from_bfloat16(array: pa.Array) -> pa.Array:
    if is_vector(array.type):
        return map_items(array, _from_bfloat16)
    array = plain_array(array)
    bits = array.view(pa.uint16()) if array.type in _HALVES else array.cast(pa.uint16())
    return pc.shift_left(bits.cast(pa.uint32()), pa.scalar(16, pa.uint32())).view(pa.float32())


def _cast(array: pa.Array, kind: pa.DataType, exact_integers: bool) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    array = plain_array(array)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        held = dict(zip(array.type.names, array.flatten(), strict=True))
        parts = [_cast(held.get(field.name, pa.nulls(len(array))), field.type, exact_integers) for field in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if is_vector(kind) and is_vector(array.type) and array.type.value_type != kind.value_type:
        array = map_items(array, lambda values: _cast(values, kind.value_type, exact_integers))
    if pa.types.is_floating(kind) and pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # Arrow's direct cast can be a float64 step off.
    # In files only features go from integers to floats, and they end as float32 anyway.
    is_checked = exact_integers and pa.types.is_integer(array.type) and kind == pa.float64()
    return array.cast(kind, safe=is_checked or not pa.types.is_floating(kind))


def with_missing_vectors(batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
    """The batch with nulls for the empty vectors of these columns, since BigQuery gives a null array as empty."""
    for name in names:
        vectors = batch.column(name)
        if (is_empty := pc.equal(pc.list_value_length(vectors), 0)).true_count:
            nulled = pc.if_else(is_empty, pa.scalar(None, vectors.type), vectors)
            batch = batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), nulled)
    return batch


class Conformer:
    """Gives batches of one file exactly the columns of `schema`. `constants` are the file's partition values.

    With `exact_integers`, an integer that float64 would round is an error.
    """

    def __init__(
        self,
        schema: pa.Schema,
        options: InputOptions,
        constants: dict[str, str | None],
        *,
        exact_integers: bool = False,
    ) -> None:
        self._schema, self._constants, self._exact_integers = schema, constants, exact_integers
        self._columns = list(zip(schema.names, schema.types, strict=True))
        self._bfloat16 = Patterns(*bfloat16_patterns(options))
        self._shapes = shapes_of(schema)
        self._decimal_comma = options.decimal == ","

    def __call__(self, batch: Batch) -> Batch:
        data = batch.data
        if data.schema.equals(self._schema):
            return batch
        held, arrays = dict(zip(data.schema.names, data.columns, strict=True)), []
        for name, kind in self._columns:
            array = _find(name, held)
            if array is None:
                value = self._constants.get(name)
                array = pa.nulls(len(data), kind) if value is None else pa.repeat(value, len(data))
            arrays.append(array if array.type == kind else self._converted(name, array, kind, batch.problems))
        return Batch(record_batch(arrays, self._schema, len(data)), batch.problems, batch.empty_rows)

    def _converted(self, name: str, array: pa.Array, kind: pa.DataType, problems: list[BadValueError]) -> pa.Array:
        if is_spark_vector(array.type) and is_vector(kind):
            array = densify(array, name, getattr(kind, "list_size", None), problems)
        elif is_vector(kind) and is_numeric(kind) and matrix_item(array.type) is not None:
            array = flatten_matrices(array, name, problems, self._shapes.get(name, ()))
        elif is_vector(kind) and is_fractional(kind) and is_text(item_type(array.type)):
            array, faults = parse_vectors(as_cells(array), self._decimal_comma)
            problems.extend(BadValueError(row, name, fault) for row, fault in faults)
        elif name in self._bfloat16 and item_type(array.type) in _HALVES:
            array = _from_bfloat16(plain_array(array))
        try:
            return _cast(array, kind, self._exact_integers)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"the column {name!r} holds {array.type}, and a value does not fit the {kind} of the other rows "
                f"({error}). Give it one type, or leave the column out with --drop."
            ) from None
