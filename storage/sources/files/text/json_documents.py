"""JSON files that hold a whole table as one document. As JSON Lines, such a file would be one very wide row."""

import json
from typing import Any

from .....quantization.errors import DataError

AS_LINES = (
    'Write one row on each line: to_json(orient="records", lines=True) in pandas, or write_ndjson in Polars. '
    "An array of objects converts with `jq -c '.[]'`."
)


def check_document(line: bytes, may_be_row: bool, is_alone: bool, names_features: bool) -> None:
    """Raise `DataError` if a file's only line is a table.

    `may_be_row` says that the file's name states JSON Lines, `is_alone` that no file is beside it, and
    `names_features` that the user or a fit names the features.
    """
    try:
        document = json.loads(line)
    except (ValueError, RecursionError):
        return
    if not isinstance(document, dict) or not document:
        return
    if _is_pandas_table(document):
        raise DataError(f"it is one JSON object that holds a table by columns, as pandas writes by default. {AS_LINES}")
    values = list(document.values())
    has_rows = any(isinstance(value, list) and value and isinstance(value[0], list | dict) for value in values)
    has_columns = all(isinstance(value, list | dict) for value in values) and (is_alone or len(values) > 1)
    if not may_be_row and (has_rows or has_columns):
        raise DataError(
            f"it is one JSON object that seems to hold a whole table. {AS_LINES} "
            "If it really is a single row, give the file the suffix .jsonl."
        )
    if is_alone and not names_features and len(values) > 1 and _shared_keys(document):
        raise DataError(
            f"it is one JSON object that seems to hold a table by columns. {AS_LINES} "
            "If it really is a single row, name its features with --features."
        )


def _shared_keys(document: dict[str, Any]) -> list[str]:
    """The keys of the values, if all are objects with the same ones."""
    first, *others = document.values()
    is_alike = isinstance(first, dict) and all(isinstance(v, dict) and v.keys() == first.keys() for v in others)
    return list(first) if is_alike else []


def _is_pandas_table(document: dict[str, Any]) -> bool:
    """In the orientations "split" and "table", or in "columns" or "index" with numbers as the index."""
    if "data" in document and isinstance(document["data"], list) and document.keys() & {"columns", "schema"}:
        return True
    keys = _shared_keys(document)
    return bool(keys) and (all(map(str.isdigit, keys)) or all(map(str.isdigit, document)))
