"""Which filters deltalake can be trusted to prune files by.

To prune, it casts each literal to its column's type, which its scans do not. So `id < 2.5` becomes `id < 2`, and would
rule out a file whose rows pass.
"""

import re

import pyarrow as pa

from ..structs import with_nested_fields

_STRING = r"'(?:[^']|'')*'"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_LITERAL = rf"(?:(?:(?:date|timestamp)\s*)?{_STRING}|(?:{_NUMBER}|true|false)\b)"
_NAME = r'(?:[^\W\d]\w*|"[^"]+"|`[^`]+`)'
_TEST = (
    rf"\s*(?:[<>!]?=|<>|<|>)\s*{_LITERAL}"
    rf"|\s+(?:not\s+)?in\s*\(\s*{_LITERAL}(?:\s*,\s*{_LITERAL})*\s*\)"
    rf"|\s+(?:not\s+)?between\s+{_LITERAL}\s+and\s+{_LITERAL}"
    r"|\s+is\s+(?:not\s+)?null\b"
)
_TOKEN = re.compile(rf"[\s()]+|(?:and|or|not)\b|(?P<column>{_NAME}(?:\.{_NAME})*)(?P<test>{_TEST})", re.IGNORECASE)
# The literals that a cast to each type leaves as they are.
_EXACT = [
    (pa.types.is_integer, r"-?\d+"),
    (pa.types.is_float64, _NUMBER),
    (pa.types.is_boolean, r"true|false"),
    (pa.types.is_string, _STRING),
    (pa.types.is_date, r"(date\s*)?'\d{4}-\d\d-\d\d'"),
    (pa.types.is_timestamp, rf"((date|timestamp)\s*)?(?!.*\.\d{{7}}){_STRING}"),
]


def prunes_exactly(where: str, columns: pa.Schema) -> bool:
    """Whether the filter only compares columns with literals of their own types."""
    types = [(name.casefold(), kind) for column in columns for name, kind in with_nested_fields(column)]
    at = 0
    while token := _TOKEN.match(where, at):
        at = token.end()
        if token["column"]:
            wanted = re.sub('["`]', "", token["column"]).casefold()
            kinds = [kind for name, kind in types if name == wanted]
            literals = re.findall(_LITERAL, token["test"], re.IGNORECASE)
            if len(kinds) != 1 or not all(_is_exact(literal, kinds[0]) for literal in literals):
                return False
    return at == len(where)


def _is_exact(literal: str, kind: pa.DataType) -> bool:
    return any(is_kind(kind) and re.fullmatch(pattern, literal, re.IGNORECASE) for is_kind, pattern in _EXACT)
