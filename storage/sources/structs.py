"""A struct's fields, under the dotted names by which options and messages know them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from .spark import is_spark_vector


def nested_fields(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The fields of a struct at any depth, but not those of a Spark vector within it. Other types have none."""
    for field in kind if pa.types.is_struct(kind) else ():
        yield f"{name}.{field.name}", field.type
        if not is_spark_vector(field.type):
            yield from nested_fields(f"{name}.{field.name}", field.type)


def with_nested_fields(column: pa.Field) -> list[tuple[str, pa.DataType]]:
    """The column's name and type, and then its `nested_fields`."""
    return [(column.name, column.type), *nested_fields(column.name, column.type)]


def holders(names: Iterable[str]) -> list[str]:
    """The structs that dotted names could be fields of."""
    return [name[:at] for name in names if "." in name for at, mark in enumerate(name) if mark == "."]
