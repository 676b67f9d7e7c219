"""Vectors written as text, as Python, NumPy, torch, R, Spark and databases print them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.batches import shown
from ..base.columns import is_vector, map_items, plain_array

_FLOAT = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)"
_NUMBER = rf"({_FLOAT}|null|none|na)"
_CALL = r"[a-z_][\w.]*[(\[]"  # Such as array( and np.float32(, or R's c(.
_KEYWORD = r",\s*[a-z_]+=(\([^)]*\)|[^,)]*)"  # Such as dtype=float32.
_MARK = r"""[][(){}'"\s,;|]"""
_ITEMS = rf"({_MARK}|{_CALL})*{_NUMBER}({_MARK}({_MARK}|{_CALL}|\.\.\.)*{_NUMBER})"
_END = rf"({_MARK}|{_KEYWORD})*"
_OPENING = rf"([\[({{]|{_CALL})"
_SPARSE = rf"\(\d+,\s*\[.*\],\s*\[.*\]\)|[^:]*\d: ?{_NUMBER}([, ]+\d+: ?{_NUMBER})+[}})]*(/\d+)?"
# Without brackets, two numbers could be one with a decimal comma or with its thousands marked.
_TWO_FRACTIONS = r"[-+]?\d*\.\d+(e[-+]?\d+)?[\s,;|]+[-+]?\d*\.\d+(e[-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}([, ]\d{3})+([.,]\d*)?"
_INTERVAL = r"\([^][()]*\]|\[[^][()]*\)"  # As pandas.cut labels its bins.
_EMPTY_ITEM = r"[[,;]\s*[,;]|\|\s*\|"
_FRACTION = r"[-+]?\d*\.\d+(e[-+]?\d+)?f?"
_VECTOR = rf"(?s:{_OPENING}{_ITEMS}+{_END}|{_ITEMS}{{2,}}{_END}|{_TWO_FRACTIONS}|{_SPARSE})"
"""Text that holds several numbers. It also matches some single ones, with their thousands marked."""

Faults = list[tuple[int, str]]


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """bool `[cells]`: whether the whole of each cell matches, in any case."""
    return _holds(cells, f"^({pattern})$")


def _holds(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False).to_numpy(zero_copy_only=False)


def is_vector_text(cells: pa.Array) -> np.ndarray:
    """bool `[cells]`: whether each trimmed cell holds several numbers."""
    return matches(cells, _VECTOR) & ~matches(cells, f"{_GROUPED}|{_INTERVAL}")


def holds_fractions(cells: pa.Array) -> np.ndarray:
    """bool `[cells]`: whether each cell has three fractions in a row, whatever surrounds them."""
    return _holds(cells, rf"{_FRACTION}([\s,;|:/]+{_FRACTION}){{2}}")


def split_vectors(cells: pa.Array, decimal_comma: bool) -> tuple[pa.ListArray, Faults]:
    """The text of the numbers in each trimmed cell, with a matrix's rows joined. A cell at fault is null."""
    faults = dict[int, str]()
    # Nearly all cells are numbers in one pair of square brackets, and need none of the other patterns.
    is_plain = not _holds(cells, r"""^[^[]|[^]]$|.\[|[({'"|:]|\.\.\.|""" + _EMPTY_ITEM).any()
    tests = {} if is_plain else _fault_tests(cells)
    if not decimal_comma and (pointless := ~_holds(cells, r"\.") & cells.is_valid().to_numpy(False)).any():
        problem = "seems to have decimal commas. Write points, or for CSV pass --decimal ','."
        tests[problem] = pointless & _holds(cells, r"\d,\d") & _holds(cells, r"\d(,?\s+|\s*[;|]\s*)[-+]?\d")
    for problem, found in tests.items():
        faults |= {row: f"{shown(cells[row].as_py())} {problem}" for row in np.flatnonzero(found).tolist()}
    if faults:
        cells = pc.if_else(np.isin(np.arange(len(cells)), list(faults)), None, cells)
    if is_plain:
        cells = pc.binary_slice(cells.view(pa.binary()), 1, -1).view(pa.string())
    else:
        cells = pc.replace_substring_regex(cells, rf"""(?i){_KEYWORD}|{_CALL}|[][(){{}}'"|]""", " ")
    for separator in (", ", ";") if decimal_comma else (",", ";"):
        cells = pc.replace_substring(cells, separator, " ")
    cells = pc.ascii_trim_whitespace(cells)
    lists = pc.ascii_split_whitespace(cells)
    filled = pc.not_equal(cells, "").fill_null(False).to_numpy(zero_copy_only=False)
    offsets = np.r_[0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy() * filled)]
    items, mask = (lists if filled.all() else lists.filter(filled)).flatten(), cells.is_null()
    return pa.ListArray.from_arrays(offsets, items, mask=mask if cells.null_count else None), list(faults.items())


def as_cells(array: pa.Array) -> pa.Array:
    """A column of text, or of lists of text, as trimmed cells. An empty one is null."""
    array = plain_array(array)
    if is_vector(array.type):
        joined = pc.binary_join(map_items(array, lambda items: as_cells(items).fill_null("nan")), ", ")
        return pc.binary_join_element_wise("[", joined, "]", "")
    cells = pc.ascii_trim_whitespace(array.cast(pa.string()))
    return pc.if_else(matches(cells, "|nan|null|none|na"), None, cells)


def parse_vectors(cells: pa.Array, decimal_comma: bool = False) -> tuple[pa.ListArray, Faults]:
    """Lists of float64 from trimmed cells, with null for a number or a cell at fault."""
    lists, faults = split_vectors(cells, decimal_comma)
    offsets, words = lists.offsets.to_numpy(), lists.flatten()
    items = pc.replace_substring(words, ",", ".") if decimal_comma else words
    try:
        values = items.cast(pa.float64())
    except pa.ArrowInvalid:
        wrong = np.flatnonzero(~matches(items, _NUMBER))
        rows, first = np.unique(np.searchsorted(offsets, wrong, "right") - 1, return_index=True)
        for row, word in zip(rows.tolist(), words.take(wrong[first]).to_pylist(), strict=True):
            faults.append((row, f"{shown(word)} is not a number. Correct it."))
        values = pc.if_else(matches(items, _FLOAT), items, None).cast(pa.float64())
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null() if lists.null_count else None), faults


def _fault_tests(cells: pa.Array) -> dict[str, np.ndarray]:
    bracketed, is_open = matches(cells, rf"(?s){_OPENING}.*[])}}]"), _holds(cells, rf"^{_OPENING}")
    bare = ~is_open & _holds(cells, r"[\s,;|]")
    is_valid, is_cut = cells.is_valid().to_numpy(zero_copy_only=False), _holds(cells, r"\.\.\.")
    is_sparse = matches(cells, _SPARSE)
    return {
        "is not a vector such as [1, 2].": is_valid & ~(bracketed | bare),
        "has an empty item. Write nan for a missing value.": _holds(cells, _EMPTY_ITEM),
        "lost values when it was printed. Write the column again from lists, as tolist() gives them.": is_cut,
        "is a sparse vector. Write it in full, or as lists of indices and values for --sparse.": is_sparse,
    }
