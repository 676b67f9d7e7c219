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
_FRACTION = r" ?[-+]?\d*+\.\d++(?:[eE][-+]?\d++)?"
_SPACED_ROW = re.compile(rf"([^ \t]++)((?: {_NUMBER})++) ?")
_FLOATS = [CellKind.FRACTION, CellKind.WHOLE, CellKind.VECTOR, CellKind.INTEGER_VECTOR]
_VECTORS = [CellKind.VECTOR, CellKind.INTEGER_VECTOR, CellKind.VECTOR_TEXT]
_VALUES = [kind for kind in CellKind if kind not in (CellKind.MISSING, CellKind.WORD)]


class HeaderError(DataError):
    """The first line reads as a row of data."""


def check_spaced_rows(lines: list[str], options: InputOptions) -> None:
    """Refuse word vectors, and matrices as `numpy.savetxt` writes them, naming all the options that they need."""
    delimiter = stated_delimiter(options)
    if not lines or delimiter not in (None, " ") or options.has_header:
        return
    counted = re.fullmatch(r"[1-9]\d* (\d+) ?", lines[0]) if len(lines) > 1 else None  # word2vec's shape.
    rows = [row for line in lines[bool(counted) :] if (row := _SPACED_ROW.fullmatch(line))]
    widths = {row[2].count(" ") for row in rows}
    if len(rows) < len(lines) - bool(counted) or len(widths) > 1 or not any("." in row[2] for row in rows):
        return
    if any(all(mark in row[1] for row in rows) for mark in DELIMITERS):  # Columns, of which the last holds a vector.
        return
    if (counted and widths != {int(counted[1])}) or (delimiter and options.no_header and not counted):
        return
    if not counted and not options.no_header and re.fullmatch(r"\S+( \d+)+ ?", lines[0]):
        if delimiter:  # Integers above fractions may be names, which is for `check_header` to say.
            return
        raise DataError("its columns are separated by spaces. Read it with --delimiter ' '")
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
    chosen, *others = [mark for mark, count in agreeing.items() if count >= 0.75 * best] or [_NO_DELIMITER]
    for other in others:  # As in u0,0.1;0.2, where the chosen mark would join an id and its vector's first value.
        joined = re.compile(rf"[^{chosen}]*[{other}]{_FRACTION}[{chosen}]{_FRACTION}")
        if 2 * sum(bool(joined.match(row)) for row in rows) > len(rows):
            raise DataError(
                f"both {other!r} and {chosen!r} could separate its columns. If {chosen!r} separates the values of a "
                f"vector, read it with --no-header --delimiter {other!r}"
            )
    return chosen


def check_header(header: list[str], counts: np.ndarray, cells: Cells, roles: Roles, path: str) -> str:
    """Raise `HeaderError` if the names read as a row like those that `counts` describes. Returns a warning, or ""."""
    known = {name.casefold() for name in (*roles.as_used.names, *roles.as_dropped.names)}
    if any(name.casefold() in known for name in header):
        return ""
    kinds, is_blank = cells.classify(pa.array(header, pa.string())), np.array([not name for name in header])
    holds_values = counts[:, _VALUES].sum(axis=1) > counts[:, CellKind.WORD]
    # A name such as [0, 10] is no value of a column of single numbers.
    is_word = (kinds == CellKind.WORD) | (np.isin(kinds, _VECTORS) & holds_values & ~counts[:, _VECTORS].any(axis=1))
    is_value = ~is_word & ~is_blank
    is_named = (is_word & holds_values).any() or (is_word.any() and not counts.any())
    warning = (
        f"The first line of {path}, {shown(header)}, was read as a header. If it is data, pass --no-header. "
        "If not, --has-header ends this warning."
    )
    if not is_value.any():  # The blanks may be a row's missing numbers.
        return warning if not is_named and (is_blank & holds_values)[1:].any() else ""
    floats, below = np.isin(kinds[is_value], _FLOATS).sum(), counts[is_value]
    numbers = [name for name, chosen in zip(header, is_value, strict=True) if chosen]
    first = int(numbers[0]) if kinds[is_value][0] == CellKind.INTEGER else 0
    is_count = numbers == [str(first + at) for at in range(len(numbers))]
    # Such as years or wavelengths, above columns in which no row has an integer.
    is_unlike = (kinds[is_value] == CellKind.INTEGER).all() and not below[:, CellKind.INTEGER].any()
    is_unlike &= len(set(numbers)) == len(numbers)
    if 2 * floats >= len(header) or not (is_named or is_unlike or (is_count and first in (0, 1))):
        raise HeaderError(
            f"its first line, {shown(header)}, is data and not a header. Pass --no-header. If those really are the "
            "columns' names, pass --has-header."
        )
    # A row's first numbers can count by chance, unless the line is just what pandas writes above floats.
    is_from_pandas = first == 0 and (is_blank[0] or (is_unlike and not is_word.any()))
    is_sure_count = is_count and (len(numbers) > 2 or (is_unlike and len(numbers) > 1) or is_from_pandas)
    return warning if floats or not (is_named or (is_sure_count and (is_unlike or below[:, _FLOATS].any()))) else ""
