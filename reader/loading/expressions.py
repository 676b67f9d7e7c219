"""What an Arrow expression does with a column. Arrow has no interface for that, so this reads its serialized form."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

# These tell nothing of a value but whether it is null or equals a constant, or how long its list is.
_EQUALITY_TESTS = frozenset({"equal", "not_equal", "is_in", "is_null", "is_valid", "list_value_length"})


def compared_constants(expression: pc.Expression, column: str) -> list[pa.Array] | None:
    """The constants that the expression compares a column with for equality. None if it does more with the column."""
    reader = pa.ipc.open_file(expression.__reduce__()[1][0])
    operands, constants = reader.get_batch(0).columns, []
    calls: list[list[tuple[str, str]]] = [[]]
    is_found = False
    for key, text in _tokens(reader.schema):
        if key == "call":
            calls[-1].append((key, text))
            calls.append([])
        elif key != "end":
            calls[-1].append((key, text))
        elif ("field_ref", column) in (arguments := calls.pop()):
            arguments.remove(("field_ref", column))
            if text not in _EQUALITY_TESTS or any(kind not in ("literal", "options") for kind, _ in arguments):
                return None
            is_found = True
            for kind, index in arguments:
                if kind == "literal":
                    constants.append(operands[int(index)])
                elif text == "is_in":
                    constants.append(operands[int(index)].field("value_set").flatten())
    return constants if is_found else None


def _tokens(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """The expression in prefix order. It is the schema's metadata, whose keys repeat, which only printing shows."""
    text = schema.to_string(truncate_metadata=False).partition("-- schema metadata --")[2]
    return ((match[1], match[2]) for match in re.finditer(r"(?m)^(\w+): '(.*)'$", text))
