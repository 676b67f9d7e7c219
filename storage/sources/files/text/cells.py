"""From the text of CSV cells to typed columns, and what type a column's cells call for."""

import re
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....base.batches import shown
from ....base.columns import is_text, is_vector
from ...options import InputOptions, Roles
from ...text_vectors import Faults, is_vector_text, matches, split_vectors
from ..sampled import LARGER_SAMPLE

_MISSING_WORDS = "na n/a nan -nan null none nil #n/a #na <na> nat \\n 1.#ind -1.#ind 1.#qnan -1.#qnan ? - -- ."
MISSING = frozenset(
    {"", "NaN", "-NaN", "NaT"}
    | {spelling for word in _MISSING_WORDS.split() for spelling in (word, word.upper(), word.title())}
)
NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)"
_DECIMAL_COMMA = r"[-+]?(\d+|\d{1,3}([. ]\d{3})+)?,\d+(e[-+]?\d+)?"
_GROUPED = r"\d{1,3}([,' \x{a0}\x{202f}\x{2019}]\d{3})+"
_FORMATTED_NUMBER = rf"[-+−(]?[$€£]? ?-?({_GROUPED}|\d*)\.\d+ ?[%$€£]?\)?"
_WHOLE = r"-?((0|[1-9]\d*)\.0+|\d(\.\d+)?e\+\d\d)"
# In a column of ids or labels, this many words, or this share of them, are strays among whole numbers.
_STRAY_WORDS, _STRAY_SHARE = 2, 0.01


class CellKind(IntEnum):
    """What the text of a cell can be read as."""

    MISSING = 0
    FRACTION = 1
    INTEGER = 2
    UNSIGNED = 3
    CODE = 4
    """Digits that no integer would give back, such as 007."""
    BOOLEAN = 5
    INTEGER_VECTOR = 6
    VECTOR = 7
    DECIMAL_COMMA = 8
    FORMATTED_NUMBER = 9
    """A fraction with a unit or with its thousands marked."""
    WORD = 10
    WHOLE = 11
    """A whole number written as a float that has lost no digit, such as 100.0."""
    VECTOR_TEXT = 12
    """Several numbers in any form but one pair of square brackets."""


_PATTERNS = {
    CellKind.FRACTION: r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+|inf|infinity)",
    CellKind.INTEGER: r"0|-?[1-9]\d{0,17}",
    CellKind.CODE: r"[-+]?\d+",
    CellKind.BOOLEAN: r"true|false",
    CellKind.INTEGER_VECTOR: r"\[[-\d\s,;]*\]",
    CellKind.VECTOR: r"\[([-+.\d\s,;e]|nan|null|none|inf|infinity)*\]",
}


class Cells:
    """Reads trimmed cells under the user's decimal mark and spellings of missing."""

    def __init__(self, options: InputOptions) -> None:
        self._comma = options.decimal == ","
        self._missing = pa.array(sorted(MISSING | set(options.missing)))

    def _with_point(self, cells: pa.Array) -> pa.Array:
        """Under a decimal comma, 1.234 may be a thousand and more, so it must not read as a number."""
        return pc.replace_substring(pc.replace_substring(cells, ".", "'"), ",", ".") if self._comma else cells

    def classify(self, cells: pa.Array) -> np.ndarray:
        """uint8 `[cells]`: the `CellKind` of each trimmed cell."""
        cell_kinds = np.full(len(cells), CellKind.WORD, np.uint8)
        found = pc.is_in(cells, self._missing).to_numpy(zero_copy_only=False)
        cell_kinds[found] = CellKind.MISSING
        rest = np.flatnonzero(~found)
        tests = {**_PATTERNS, CellKind.DECIMAL_COMMA: _DECIMAL_COMMA, CellKind.FORMATTED_NUMBER: _FORMATTED_NUMBER}
        for cell_kind, pattern in tests.items():
            if len(rest):
                unmatched = cells.take(rest) if len(rest) < len(cells) else cells
                if self._comma and cell_kind == CellKind.INTEGER_VECTOR:
                    pattern = r"\[([-\d\s;]|,\s)*\]"
                found = matches(self._with_point(unmatched) if cell_kind == CellKind.FRACTION else unmatched, pattern)
                cell_kinds[rest[found]], rest = cell_kind, rest[~found]
        if len(rest):
            cell_kinds[rest[is_vector_text(cells.take(rest))]] = CellKind.VECTOR_TEXT
        if len(fractions := np.flatnonzero(cell_kinds == CellKind.FRACTION)):
            cell_kinds[fractions[_whole_floats(self._with_point(cells.take(fractions)))]] = CellKind.WHOLE
        codes = np.flatnonzero(cell_kinds == CellKind.CODE)
        for index in codes[matches(cells.take(codes), r"-?[1-9]\d{18,19}")] if len(codes) else ():
            value = int(cells[index].as_py())
            if -(2**63) <= value < 2**64:
                cell_kinds[index] = CellKind.INTEGER if value < 2**63 else CellKind.UNSIGNED
        return cell_kinds

    def convert(self, cells: pa.Array, kind: pa.DataType) -> tuple[pa.Array, Faults]:
        """The column, with null for each cell that is missing or at fault."""
        if kind == pa.string():
            return pc.if_else(pc.equal(cells, ""), None, cells), []
        missing = pc.is_in(cells, self._missing)
        cells = pc.if_else(missing, None, cells) if missing.true_count else cells
        if is_vector(kind):
            return self._vectors(cells, kind)
        if kind == pa.float64():
            try:
                return self._with_point(cells).cast(kind), []
            except pa.ArrowInvalid:
                good = matches(self._with_point(cells), f"{NUMBER}|[-+]?nan")
                kept, faults = _null_invalid(cells, good, self._not_a_number)
                return self._with_point(kept).cast(kind), faults
        cell_kinds = self.classify(cells.fill_null(""))
        if pa.types.is_integer(kind) and (whole := cell_kinds == CellKind.WHOLE).any():
            floats = self._with_point(pc.if_else(whole, cells, None)).cast(pa.float64())
            cells, cell_kinds[whole] = pc.coalesce(floats.cast(pa.int64()).cast(pa.string()), cells), CellKind.INTEGER
        good = cell_kinds == {pa.bool_(): CellKind.BOOLEAN, pa.null(): CellKind.MISSING}.get(kind, CellKind.INTEGER)
        if kind == pa.uint64():
            good = (good | (cell_kinds == CellKind.UNSIGNED)) & ~matches(cells, "-.*")
        kept, faults = _null_invalid(cells, good, lambda cell: type_mismatch_message(cell, kind))
        return pa.nulls(len(cells)) if kind == pa.null() else kept.cast(kind), faults

    def _not_a_number(self, cell: str) -> str:
        if not self._comma and matches(pa.array([cell]), _DECIMAL_COMMA)[0]:
            advice = "If it has a decimal comma, pass --decimal ','. Thousands must not be marked."
        elif self._comma and "." in cell:
            advice = "Under --decimal ',' a number has no point."
        else:
            advice = "Correct it, declare it with --missing, or read the column as text with --text-columns."
        return f"{shown(cell)} is not a number. {advice}"

    def _vectors(self, cells: pa.Array, kind: pa.DataType) -> tuple[pa.Array, Faults]:
        lists, faults = split_vectors(cells, self._comma)
        offsets = lists.offsets.to_numpy()
        values, inner = self.convert(lists.flatten(), kind.value_type)
        faults += {int(np.searchsorted(offsets, item, "right")) - 1: fault for item, fault in inner[::-1]}.items()
        return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null() if lists.null_count else None), faults


def _whole_floats(cells: pa.Array) -> np.ndarray:
    """The indices of the floats that state an integer exactly. A spreadsheet's 1.23457E+11 has lost digits."""
    found = np.flatnonzero(matches(cells, _WHOLE))
    cells = pc.utf8_ltrim(cells.take(found), "-")
    values, lengths = cells.cast(pa.float64()).to_numpy(), pc.binary_length(cells).to_numpy()
    is_rounded = matches(cells, r".\..*e.*") & (np.log10(np.maximum(values, 1)) >= lengths - len(".e+00"))
    return found[(values < 2**53) & (values == np.rint(values)) & ~is_rounded]


def _null_invalid(cells: pa.Array, good: np.ndarray, explain: Callable[[str], str]) -> tuple[pa.Array, Faults]:
    wrong = np.flatnonzero(~good & cells.is_valid().to_numpy(zero_copy_only=False))
    if not len(wrong):
        return cells, []
    texts = cells.take(wrong).to_pylist()
    reasons = {text: explain(text) for text in set(texts)}
    return pc.if_else(good, cells, None), [
        (row, reasons[text]) for row, text in zip(wrong.tolist(), texts, strict=True)
    ]


def type_mismatch_message(value: object, kind: pa.DataType) -> str:
    """The message for a value that does not fit the type inferred from the sample."""
    held = {pa.null(): "no value", pa.bool_(): "only true and false"}.get(kind, "only whole numbers")
    if pa.types.is_integer(kind) and isinstance(value, str) and not re.search(r"\d", value):
        return (
            f"{shown(value)} is a word in a column of whole numbers. If the row is not data, as a row of totals is "
            "not, remove it or pass --on-bad-row skip. Otherwise declare the word with --missing, or read the column "
            "as text with --text-columns."
        )
    return (
        f"{shown(value)} does not fit the column, which had {held} in the sample. If it is a feature, name it in "
        f"--features. If not, read it as text with --text-columns, or {LARGER_SAMPLE}."
    )


def mixed_key_note(name: str) -> str:
    """The warning for an id or label column that words have made text."""
    return (
        f"The column {name!r} mixes whole numbers with other values, so all are text. If those others are strays, as "
        "in a row of totals, remove them. If the column is text, say so with --text-columns."
    )


def is_undecided(counts: np.ndarray, is_key: np.ndarray) -> np.ndarray:
    """For `[columns, cell_kinds]`: whether a later row could well change the column's type."""
    numbers = [CellKind.FRACTION, CellKind.DECIMAL_COMMA, CellKind.FORMATTED_NUMBER]
    decided = counts[:, [*numbers, CellKind.VECTOR, CellKind.VECTOR_TEXT, CellKind.WORD]].any(axis=1)
    return ~decided & (is_key | (counts[:, CellKind.WHOLE] == 0))


def _key_type(name: str, counts: np.ndarray, roles: Roles, notes: list[str]) -> pa.DataType | None:
    """The type of an id, label or endpoint column that has mostly whole numbers. None for any other."""
    whole = counts[[CellKind.INTEGER, CellKind.UNSIGNED, CellKind.WHOLE]].sum()
    total, words, stored = counts.sum() - counts[CellKind.MISSING], counts[CellKind.WORD], roles.stored_type(name)
    if stored is not None and is_text(stored):
        return pa.string()
    if 2 * whole <= total:
        if 2 * (whole + counts[CellKind.FRACTION]) > total and (words or name == roles.id):
            notes.append(
                f"The column {name!r} is mostly numbers, but not all are exact integers, so it is text. Remove any "
                "row of totals, and write integers in full. If the column is text, say so with --text-columns."
            )
        return None
    if counts[CellKind.WHOLE] and stored is not None and pa.types.is_floating(stored):
        return None
    if whole + words == total and words <= max(_STRAY_WORDS, _STRAY_SHARE * total):
        return pa.uint64() if counts[CellKind.UNSIGNED] else pa.int64()
    if words or (name == roles.id and counts[CellKind.FRACTION]):
        notes.append(mixed_key_note(name))
    return None


def column_type(name: str, counts: np.ndarray, roles: Roles, notes: list[str]) -> pa.DataType:
    """The type for a column that had `counts[cell_kind]` cells of each kind."""

    def count(*kinds: CellKind) -> int:
        return int(counts[list(kinds)].sum())

    total = int(counts.sum()) - count(CellKind.MISSING)
    integers, vectors = count(CellKind.INTEGER, CellKind.UNSIGNED), count(CellKind.VECTOR, CellKind.INTEGER_VECTOR)
    floats = count(CellKind.FRACTION, CellKind.WHOLE)
    fractions = floats + count(CellKind.DECIMAL_COMMA, CellKind.FORMATTED_NUMBER)
    numbers, may_be_feature = integers + fractions + count(CellKind.CODE), roles.allows_feature(name)
    if name in roles.as_sparse:
        return pa.list_(pa.int64() if name.endswith("indices") else pa.float64())
    if roles.names_categorical(name):  # As written, so that no later row or file, such as one with 007, changes it.
        return pa.list_(pa.int64()) if total and count(CellKind.INTEGER_VECTOR) == total else pa.string()
    if total and count(CellKind.BOOLEAN) == total:
        return pa.bool_()
    if roles.names_feature(name):
        return pa.list_(pa.float64()) if vectors + count(CellKind.VECTOR_TEXT) > numbers else pa.float64()
    if name in roles.keys and (kind := _key_type(name, counts, roles, notes)) is not None:
        return kind
    if not total:
        return pa.null() if may_be_feature else pa.string()
    if integers == total:
        return pa.uint64() if count(CellKind.UNSIGNED) else pa.int64()
    if name == roles.id:
        return pa.string()
    # Where a column could be a feature, a few words must not make text of it. They are bad rows instead.
    needed = total / 2 if may_be_feature else total
    if count(CellKind.VECTOR) and vectors >= needed:
        return pa.list_(pa.float64())
    if count(CellKind.INTEGER_VECTOR) == total:
        return pa.list_(pa.int64())
    if fractions and (numbers if may_be_feature else integers + floats) >= needed:
        return pa.float64()
    is_mostly_vectors = 2 * (vectors + count(CellKind.VECTOR_TEXT)) > total  # Those get a warning of their own.
    has_words = count(CellKind.WORD, CellKind.VECTOR_TEXT) and not is_mostly_vectors
    if may_be_feature and has_words and (fractions or count(CellKind.VECTOR) or numbers >= needed):
        notes.append(f"The column {name!r} mixes numbers and words, so it is text. If it is a feature, use --features.")
    return pa.string()
