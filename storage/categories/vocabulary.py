"""A categorical column's vocabulary: the values that have a code of their own, most frequent first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...quantization.base.serialization import checked_array
from ...quantization.errors import DataError
from ...quantization.kernels.frames import as_numpy
from ..base.columns import is_vector, map_items, plain_array
from .column import Categorical
from .counts import ValueCounts
from .index import ValueIndex
from .values import Categories, from_arrays, read_categories, to_arrays

MISSING, UNKNOWN, FIRST_CODE = 0, 1, 2


class Vocabulary(Sequence[Any]):
    """The value of each code of a categorical column. Get one from a store, a dataset or a fit.

    It reads like a list: `vocabulary[code]` is a value, `vocabulary.index(value)` a code, and `len(vocabulary)` the
    number of rows that an embedding table needs. The two reserved codes come first, and their value is None.

    Attributes:
        name: The column's name.
        values: An Arrow array of the values with the codes 2 and up, most frequent first.
        counts: int64 by code: how often it occurs in the fitted rows.
    """

    MISSING: ClassVar[int] = MISSING
    """The code 0, of a null value. It also pads lists."""
    UNKNOWN: ClassVar[int] = UNKNOWN
    """The code 1, of any value that is not in the vocabulary."""

    def __init__(self, column: Categorical, values: pa.Array, counts: np.ndarray) -> None:
        self.column, self.name, self.values = column, column.name, values
        self.counts = checked_array("counts", counts, np.int64, FIRST_CODE + len(values))

    @classmethod
    def fitted(cls, column: Categorical, counts: ValueCounts) -> "Vocabulary":
        """The most frequent values within the column's limits."""
        top = counts.top(column.max_categories).table
        top = top.filter(pc.greater_equal(top["count"], column.min_count))
        return cls(column, top["value"], _by_code(counts, top["count"].to_numpy()))

    def recounted(self, counts: ValueCounts) -> "Vocabulary":
        """The same codes with the `counts` of other rows, which must be in memory."""
        found, known = self._index.find(counts.table["value"]), np.zeros(len(self.values), np.int64)
        known[found[found >= 0]] = counts.counts[found >= 0]
        return Vocabulary(self.column, self.values, _by_code(counts, known))

    def identity(self) -> dict[str, Any]:
        """All that decides the codes, as plain data."""
        column = self.column
        return {"name": column.name, "kind": column.kind, "is_list": column.is_list, "values": to_arrays(self.values)}

    def to_plain(self) -> dict[str, Any]:
        """The vocabulary as plain data."""
        return asdict(self.column) | {"values": to_arrays(self.values), "counts": self.counts}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Vocabulary":
        """The inverse of `to_plain`."""
        column = Categorical(**{key: plain[key] for key in Categorical.__dataclass_fields__})
        return cls(column, from_arrays(plain["values"], column.kind), plain["counts"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.column, self.values, self.counts)

    def __repr__(self) -> str:
        return f"Vocabulary({self.name!r}, {len(self):,} codes)"

    def __len__(self) -> int:
        return FIRST_CODE + len(self.values)

    def __getitem__(self, codes: Any) -> Any:
        """The value of a code, or nested lists of values for a slice, a list, an array or a tensor of codes."""
        if isinstance(codes, int | np.integer) and FIRST_CODE <= codes < len(self):
            return self.values[int(codes) - FIRST_CODE].as_py()
        array = np.arange(*codes.indices(len(self))) if isinstance(codes, slice) else as_numpy(codes)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"a vocabulary is indexed by integer codes, not {codes!r}. For a value's code, use index.")
        if (outside := array[(array < 0) | (array >= len(self))]).size:
            raise IndexError(f"the code {outside[0]} is out of range for the {len(self):,} codes of {self.name!r}")
        values = np.empty(array.size, object)
        values[:] = self.decode(pa.array(array.reshape(-1).astype(np.int64))).to_pylist()
        return values.reshape(array.shape).tolist()

    def __iter__(self) -> Iterator[Any]:
        yield from [None] * FIRST_CODE
        for start in range(0, len(self.values), 2**16):
            yield from self.values[start : start + 2**16].to_pylist()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Vocabulary):
            return bool(self.values.equals(other.values))
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(len(self))

    def __contains__(self, value: object) -> bool:
        try:
            return bool(self.encode([value]).tolist() != [UNKNOWN])
        except DataError:
            return False

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The code of a value. Raises `ValueError` if it has none of its own."""
        if value not in self or (code := int(self.encode([value])[0])) not in range(len(self))[start:stop]:
            raise ValueError(f"{value!r} is not in the vocabulary of {self.name!r}")
        return code

    def encode(self, values: Any) -> np.ndarray:
        """Look up the codes of single values.

        Args:
            values: A list, an array or an Arrow array.

        Returns:
            int64 `[len(values)]`, with `UNKNOWN` for a value that is not in the vocabulary and `MISSING` for a null.

        Raises:
            DataError: A value is not of the vocabulary's kind.
        """
        try:
            array = values if isinstance(values, pa.Array | pa.ChunkedArray) else values_array(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"these are not categories of {self.name!r}: {error}") from None
        categories, problems = read_categories(array, self.name, self.column.kind, is_list=False)
        if problems:
            raise problems[0]
        return self.codes(categories.values)

    @cached_property
    def _index(self) -> ValueIndex:
        return ValueIndex(self.values)

    def codes(self, values: pa.Array) -> np.ndarray:
        """`encode` for an Arrow array that has the type of `values`."""
        found, codes = self._index.find(values.drop_null()), np.full(len(values), MISSING, np.int64)
        codes[np.asarray(values.is_valid())] = np.where(found < 0, UNKNOWN, found + FIRST_CODE)
        return codes

    @property
    def field(self) -> pa.Field:
        """The shards' column: the narrowest signed integers that hold every code, or lists of them."""
        item = pa.from_numpy_dtype(np.min_scalar_type(-len(self)))
        return pa.field(self.name, pa.list_(item) if self.column.is_list else item)

    def stored(self, categories: Categories, codes: np.ndarray) -> pa.Array:
        """The shards' column for some rows, given the `codes` of their values."""
        return categories.nested(pa.array(codes.astype(np.min_scalar_type(-len(self)))))

    def decode(self, codes: pa.Array | pa.ChunkedArray) -> pa.Array:
        """The values of an Arrow column of codes or of lists of codes, with null for a reserved code."""
        codes = plain_array(codes)
        if is_vector(codes.type):
            return map_items(codes, self.decode)
        places = codes.fill_null(MISSING).to_numpy().astype(np.int64) - FIRST_CODE
        if len(places) and not -FIRST_CODE <= places.min() <= places.max() < len(self.values):
            raise DataError(f"the column {self.name!r} has a code that its vocabulary lacks, so a shard is damaged.")
        return self.values.take(pa.array(places, mask=places < 0)).cast(self.value_type)

    @property
    def value_type(self) -> pa.DataType:
        """The Arrow type of the values that `decode` gives."""
        return {"string": pa.string(), "bytes": pa.binary()}.get(self.column.kind, self.values.type)


def _by_code(counts: ValueCounts, known: np.ndarray) -> np.ndarray:
    return np.r_[counts.missing, counts.total - known.sum(), known]


def values_array(values: Any) -> pa.Array:
    """Python values, or lists of them, as an Arrow array. NaN is null, as in pandas."""
    values = as_numpy(values) if hasattr(values, "detach") else values
    if isinstance(values, str | bytes):
        raise TypeError("expected a list of values")
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:
        is_nested = any(isinstance(value, list) for value in values)
        return pa.array(values, pa.list_(pa.uint64()) if is_nested else pa.uint64(), from_pandas=True)


def rows_with_unknown(codes: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """bool `[rows]`: where a column of codes, or of lists of codes, has the code `UNKNOWN`."""
    codes = plain_array(codes)
    if not is_vector(codes.type):
        return np.asarray(codes.to_numpy() == UNKNOWN)
    owners = np.repeat(np.arange(len(codes)), pc.list_value_length(codes).fill_null(0).to_numpy())
    return np.bincount(owners[codes.flatten().to_numpy() == UNKNOWN], minlength=len(codes)) > 0


def code_array(codes: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A column of codes as a new int64 `[rows]`. Lists give `[rows, longest]`, padded with `MISSING` to at least 1."""
    codes = plain_array(codes)
    if not is_vector(codes.type):
        return np.array(codes.to_numpy(), np.int64)
    lengths = pc.list_value_length(codes).fill_null(0).to_numpy()
    padded = np.full((len(codes), lengths.max(initial=1)), MISSING, np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = codes.flatten().to_numpy()
    return padded
