"""What the first lines of a CSV file are: names, a row of data, or word vectors."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from .....quantization.errors import DataError
from ....base.batches import shown
from ...options import InputOptions, Roles
from .cells import CellKind, Cells
from .table import DELIMITERS, stated_delimiter

# ASCII's unit separator, which splits nothing in a list of values.
_NO_DELIMITER = "\x1f"
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_SPACED_ROW = re.compile(rf"([^ \t]++)((?: {_NUMBER})++) ?")
_FLOATS = [CellKind.FRACTION, CellKind.WHOLE, CellKind.VECTOR, CellKind.INTEGER_VECTOR]
_VALUES = [kind for kind in CellKind if kind not in (CellKind.MISSING, CellKind.WORD)]


class HeaderError(DataError):
    """The first line reads as a row of data."""


def check_spaced_rows(lines: list[str], options: InputOptions) -> None:
    """Refuse word vectors, and matrices as `numpy.savetxt` writes them, naming all the options that they need."""
    delimiter = stated_delimiter(options)
    if not lines or delimiter not in (None, " ") or options.has_header:
        return
    counted = re.fullmatch(r"\d+ (\d+) ?", lines[0]) if len(lines) > 1 else None  # word2vec's rows and dimensions.
    rows = [row for line in lines[bool(counted) :] if (row := _SPACED_ROW.fullmatch(line))]
    widths = {row[2].count(" ") for row in rows}
    if len(rows) < len(lines) - bool(counted) or len(widths) > 1 or not any("." in row[2] for row in rows):
        return
    if any(all(mark in row[1] for row in rows) for mark in DELIMITERS):  # Columns, of which the last holds a vector.
        return
    if (counted and widths != {int(counted[1])}) or (delimiter and options.no_header and not counted):
        return
    flags = "--delimiter ' ' --no-header" + f" --skip-rows {options.skip_rows + 1}" * bool(counted)
    if not counted and all(re.fullmatch(_NUMBER, row[1]) for row in rows):
        raise DataError(f"it holds rows of numbers separated by spaces. Read it with {flags}")
    raise DataError(
        f"it holds word vectors, as word2vec, GloVe and fastText write them. Read it with {flags} --quote none --id f0"
    )


def delimiter_without_header(lines: list[str], options: InputOptions) -> str:
    """A first row's values may hold any character, so the delimiter is the one that splits most `lines` alike."""
    quote = re.escape(options.quote or '"')
    text = "\n".join(lines) if options.quote == "none" else re.sub(f"{quote}[^{quote}]*{quote}", "_", "\n".join(lines))
    rows = [row for row in text.split("\n") if row.strip()]
    agreeing = {}
    for mark in DELIMITERS.replace(options.decimal, ""):
        counts = Counter(row.count(mark) for row in rows if mark in row)
        if 2 * counts.total() > len(rows):
            agreeing[mark] = max(counts.values())
    # Vectors that are not quoted can be as regular as the columns, so a near tie goes by the order of `DELIMITERS`.
    best = max(agreeing.values(), default=0)
    return next((mark for mark, count in agreeing.items() if count >= 0.75 * best), _NO_DELIMITER)


def check_header(header: list[str], counts: np.ndarray, cells: Cells, roles: Roles, path: str) -> str:
    """Raise `HeaderError` if the names read as a row like those that `counts` describes. Returns a warning, or ""."""
    known = {name.casefold() for name in (*roles.as_used.names, *roles.as_dropped.names)}
    kinds = cells.classify(pa.array(header, pa.string()))
    is_word = kinds == CellKind.WORD
    is_value = ~is_word & np.array([bool(name) for name in header])
    if not is_value.any() or any(name.casefold() in known for name in header):
        return ""
    holds_values = counts[:, _VALUES].sum(axis=1) > counts[:, CellKind.WORD]
    is_named = (is_word & holds_values).any() or (is_word.any() and not counts.any())
    floats, below = np.isin(kinds, _FLOATS).sum(), counts[is_value]
    numbers = [name for name, chosen in zip(header, is_value, strict=True) if chosen]
    first = int(numbers[0]) if kinds[is_value][0] == CellKind.INTEGER else 0
    is_count = numbers == [str(first + at) for at in range(len(numbers))]
    # Such as years or wavelengths, above columns in which no row has an integer.
    is_unlike = (kinds[is_value] == CellKind.INTEGER).all() and not below[:, CellKind.INTEGER].any()
    if 2 * floats >= len(header) or not (is_named or is_unlike or (is_count and first in (0, 1))):
        raise HeaderError(
            f"its first line, {shown(header)}, is data and not a header. Pass --no-header. If those really are the "
            "columns' names, pass --has-header."
        )
    if floats or not (is_named or (is_count and (is_unlike or below[:, _FLOATS].any()))):
        return (
            f"The first line of {path}, {shown(header)}, was read as a header. If it is data, pass --no-header. "
            "If not, --has-header ends this warning."
        )
    return ""
