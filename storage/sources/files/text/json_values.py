"""What type the JSON values of a column call for, and each value as that type."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from .....quantization.errors import DataError
from ....base.batches import shown
from ....base.columns import is_text, is_vector
from ...options import Patterns, Roles
from ..sampled import LARGER_SAMPLE, check_column_count
from .cells import MISSING, NUMBER, mixed_key_note, type_mismatch_message

_MAX_DEPTH = 32
_NUMBER = re.compile(NUMBER, re.IGNORECASE | re.ASCII)
_SEVERAL_NUMBERS = re.compile(r"\d\.?[)'\"]*[\s,;|]+[-+\w.('\"]*\d")
UNKNOWN_KEY = f"the sample did not have this key. To read it, {LARGER_SAMPLE}."


def _is_whole_float(value: Any) -> bool:
    return type(value) is float and value.is_integer() and abs(value) < 2**53


def _kind_of(value: Any) -> str:
    if _is_whole_float(value):
        return "whole"
    if isinstance(value, str):
        if _SEVERAL_NUMBERS.search(value, 0, 256):
            return "vector_text"
        return (
            "missing" if value.strip() in MISSING else "numeral" if "." in value and _NUMBER.fullmatch(value) else "str"
        )
    if type(value) is int and not -(2**63) <= value < 2**63:
        return "unsigned" if 0 < value < 2**64 else "str"
    return type(value).__name__


@dataclass
class Shape:
    """The kinds of value seen in a column, with those of its list items and nested fields."""

    kinds: set[str] = field(default_factory=set)
    items: "Shape | None" = None
    fields: dict[str, "Shape"] = field(default_factory=dict)

    def learn(self, value: Any, depth: int = 0) -> None:
        """Record one parsed JSON value. Raises `DataError` if it is too deep or has too many keys."""
        if depth > _MAX_DEPTH:
            raise DataError(f"a value is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
        self.kinds.add(_kind_of(value))
        if isinstance(value, list):
            self.items = self.items or Shape()
            for item in value[:1] if set(map(type, value)) == {float} else value:
                self.items.learn(item, depth + 1)
        elif isinstance(value, dict):
            self._admit(value)
            for key, item in value.items():
                self.fields[key].learn(item, depth + 1)

    def _admit(self, keys: Collection[str]) -> None:
        """A new key goes before the next known one, so that records which leave out their nulls keep the order."""
        new: list[str] = []
        before: dict[str, list[str]] = {}
        for key in keys:
            if key not in self.fields:
                new.append(key)
            elif new:
                before[key], new = new, []
        if before:
            order = [name for key in self.fields for name in (*before.get(key, ()), key)]
            self.fields = {name: self.fields.get(name) or Shape() for name in order}
        self.fields.update((key, Shape()) for key in new)
        check_column_count(len(self.fields))

    def merge(self, other: "Shape") -> None:
        """Add what another sample saw, in place."""
        self.kinds |= other.kinds
        if other.items:
            self.items = self.items or Shape()
            self.items.merge(other.items)
        self._admit(other.fields)
        for key, shape in other.fields.items():
            self.fields[key].merge(shape)

    def type(self, name: str, roles: Roles, texts: Patterns, notes: list[str]) -> pa.DataType:
        """The Arrow type of the column `name`. Warnings are appended to `notes`."""
        kinds = self.kinds - {"NoneType"}
        if name in texts:
            return pa.string()
        if self.fields:
            types = {key: shape.type(f"{name}.{key}", roles, texts, notes) for key, shape in self.fields.items()}
            return pa.struct(types)
        if self.items:
            if name == roles.label:  # A list of targets keeps its floats.
                roles = replace(roles, label=None, exact=(*roles.exact, name))
            return pa.list_(self.items.type(name, roles, texts, notes))
        if kinds - {"missing"} == {"bool"}:
            return pa.bool_()
        words = bool(kinds & {"str", "numeral", "vector_text"})
        if roles.names_feature(name) and "vector_text" in kinds and not kinds & {"float", "whole", "int", "numeral"}:
            return pa.string()  # Parsed later, as in any other format.
        is_key, stored = name in roles.keys and not roles.names_feature(name), roles.stored_type(name)
        if is_key and stored is not None and is_text(stored):
            return pa.string()
        if "whole" in kinds:
            kinds.add("int" if is_key and (stored is None or pa.types.is_integer(stored)) else "float")
        if is_key and words and "int" in kinds:
            notes.append(mixed_key_note(name))
        if roles.names_feature(name) or ("float" in kinds and (not words or roles.allows_feature(name))):
            return pa.float64()
        if kinds & {"int", "unsigned"} and not words:
            return pa.uint64() if "unsigned" in kinds else pa.int64()
        if roles.allows_feature(name) and ("int" in kinds or kinds - {"missing"} == {"numeral"}):
            notes.append(f"The column {name!r} has quoted values, so it is text. If it is a feature, use --features.")
        return pa.string() if kinds - {"dict"} else pa.null()


def coerce(value: Any, kind: pa.DataType) -> Any:
    """The value as `pa.array` takes it for the type. Raises a `ValueError` that says what is wrong."""
    if value is None:
        return None
    if kind == pa.string():
        return (value if isinstance(value, str) else json.dumps(value)).encode()
    if isinstance(value, str) and value.strip() in MISSING:
        return None
    if kind == pa.float64():
        if type(value) is float:
            return value
        if type(value) is int or (isinstance(value, str) and _NUMBER.fullmatch(value.strip())):
            return float(str(value))
        raise ValueError(f"{shown(value)} is not a number. Correct it, or read the column as text with --text-columns.")
    if is_vector(kind):
        if not isinstance(value, list):
            raise ValueError(f"{shown(value)} is not a list, as the column's other values are.")
        item = kind.value_type
        return value if item == pa.float64() and set(map(type, value)) == {float} else [coerce(v, item) for v in value]
    if pa.types.is_struct(kind):
        if not isinstance(value, dict):
            raise ValueError(f"{shown(value)} is not an object, as the column's other values are.")
        for key in value:
            if kind.get_field_index(key) < 0:
                raise ValueError(f"it has {shown(key)}, and {UNKNOWN_KEY}")
        return {key: coerce(item, kind.field(key).type) for key, item in value.items()}
    if kind == pa.null() and value == {}:
        return None
    if pa.types.is_integer(kind) and _is_whole_float(value):
        value = int(value)
    lowest = -(2**63) if kind == pa.int64() else 0
    whole = pa.types.is_integer(kind) and type(value) is int and lowest <= value < lowest + 2**64
    if whole or (kind == pa.bool_() and isinstance(value, bool)):
        return value
    raise ValueError(type_mismatch_message(value, kind))
