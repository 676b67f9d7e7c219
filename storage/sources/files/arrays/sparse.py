"""A sparse matrix whose parts are the arrays of an `.npz` file. Its rows are given as Spark's sparse vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .....quantization.errors import DataError
from ...sizes import MAX_BATCH_BYTES
from .dense import Array

_PARTS = ("data", "indices", "indptr", "row", "col", "coords", "offsets", "shape", "format", "_is_array")
# A matrix that is not stored by rows is sorted in memory, at about 40 bytes for each entry.
_MAX_SORTED_ENTRIES = 2**23
_SAVE_BY_ROWS = "Save it by rows: scipy.sparse.save_npz(path, matrix.tocsr())."
_DAMAGED = "the parts of its sparse matrix do not agree. Write it again."

_Entries = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass
class SparseMatrix:
    """`parts` are named as SciPy names them."""

    parts: dict[str, Array]
    shape: tuple[int, ...]
    format: str

    @property
    def row_bytes(self) -> int:
        """Roughly, on average."""
        return 8 + 8 * self.parts["data"].shape[0] // max(self.shape[0], 1)

    @property
    def type(self) -> pa.DataType:
        """That of the rows. Raises `DataError` if they cannot be read."""
        data = self.parts["data"]
        if self.format not in ("csr", "csc", "coo") or (self.format != "csr" and data.shape[0] > _MAX_SORTED_ENTRIES):
            raise DataError(f"it holds a sparse matrix in the {self.format} format. {_SAVE_BY_ROWS}")
        if len(self.shape) != 2 or not 0 < self.shape[1] < 2**31 or data.dtype.kind not in "fiub":
            raise DataError(f"its sparse array has the shape {self.shape} and holds {data.dtype}. Save a real matrix.")
        if self.format == "csr" and "format" not in self.parts and self.shape[0] == self.shape[1] > 1:
            raise DataError(f"its sparse matrix is square, and nothing says whether it is CSR or CSC. {_SAVE_BY_ROWS}")
        indices = ("row", "col") if self.format == "coo" else ("indices", "indptr")
        for name in indices:
            length = self.shape[self.format == "csc"] + 1 if name == "indptr" else data.shape[0]
            if (part := self.parts.get(name)) is None or part.dtype.kind not in "iu" or part.shape != (length,):
                raise DataError(_DAMAGED)
        values = pa.list_(pa.float32() if data.dtype == np.float32 else pa.float64())
        return pa.struct({"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": values})

    def rows(self, start: int, stop: int, batch_rows: int) -> Iterator[pa.Array]:
        """Arrays of exactly `batch_rows` rows, but for the last."""
        entries = self._by_rows if self.format == "csr" else self._sorted
        for first, found in zip(range(start, stop, batch_rows), entries(start, stop, batch_rows), strict=True):
            yield self._vectors(min(batch_rows, stop - first), *found)

    def batch_rows(self, start: int, stop: int) -> int:
        """The most rows that a batch can have if all are as long as the longest in a range."""
        longest = self.row_bytes
        for ends in self.parts["indptr"].rows(start, stop + 1, 2**20) if self.format == "csr" else ():
            longest = max(longest, 5 * int(np.diff(ends).max(initial=0)))
        return max(MAX_BATCH_BYTES // longest, 1)

    def _by_rows(self, start: int, stop: int, batch_rows: int) -> Iterator[_Entries]:
        low = int(self.parts["indptr"].slice(start, start + 1)[0])
        for ends in self.parts["indptr"].rows(start + 1, stop + 1, batch_rows):
            rows, high = self._owners(np.r_[low, ends.astype(np.int64)]), int(ends[-1])
            yield rows, self.parts["indices"].slice(low, high), self.parts["data"].slice(low, high)
            low = high

    def _sorted(self, start: int, stop: int, batch_rows: int) -> Iterator[_Entries]:
        whole = {name: part.slice(0, part.shape[0]) for name, part in self.parts.items() if len(part.shape) == 1}
        rows = whole["row" if self.format == "coo" else "indices"]
        columns = whole["col"] if self.format == "coo" else self._owners(whole["indptr"].astype(np.int64))
        if len(columns) != len(rows) or ((rows < 0) | (rows >= self.shape[0])).any():
            raise DataError(_DAMAGED)
        order = np.argsort(rows, kind="stable")
        rows = rows[order].astype(np.int64)
        for first in range(start, stop, batch_rows):
            low, high = np.searchsorted(rows, [first, min(first + batch_rows, stop)])
            yield rows[low:high] - first, columns[order[low:high]], whole["data"][order[low:high]]

    def _owners(self, bounds: np.ndarray) -> np.ndarray:
        """For each entry, the index of the pair of `bounds` that it lies between."""
        if bounds[0] < 0 or bounds[-1] > self.parts["data"].shape[0] or (np.diff(bounds) < 0).any():
            raise DataError(_DAMAGED)
        return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))

    def _vectors(self, count: int, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> pa.Array:
        kind, width = self.type, self.shape[1]
        if ((columns < 0) | (columns >= width)).any():
            raise DataError(_DAMAGED)
        places = rows * width + columns.astype(np.int64)
        if (np.diff(places) <= 0).any():  # SciPy allows any order, and adds up the entries of one place.
            places, owners = np.unique(places, return_inverse=True)
            values = np.bincount(owners, values)
        offsets = np.searchsorted(places, np.arange(count + 1) * width)
        values = values.astype(kind.field("values").type.value_type.to_pandas_dtype())
        lists = [pa.ListArray.from_arrays(offsets, part) for part in ((places % width).astype(np.int32), values)]
        fields = [pa.array(np.zeros(count, np.int8)), pa.array(np.full(count, width, np.int32)), *lists]
        return pa.StructArray.from_arrays(fields, fields=list(kind))


def join_sparse_parts(arrays: dict[str, Array]) -> dict[str, Array | SparseMatrix]:
    """The arrays, with each sparse matrix in place of its parts. Those of `attr` are `attr_data` and so on."""
    joined: dict[str, Array | SparseMatrix] = dict(arrays)
    for prefix in [name.removesuffix("data") for name in arrays if name.endswith("data")]:
        parts = {part: arrays[prefix + part] for part in _PARTS if prefix + part in arrays}
        stated = parts.get("format")
        stated = stated if stated and stated.dtype.kind in "SU" and not stated.shape else None
        if not (parts.keys() >= {"indices", "indptr"} or parts.keys() >= {"row", "col"} or stated):
            continue
        if "shape" not in parts:
            if "indptr" not in parts:
                continue
            raise DataError(f"it holds the parts of a sparse matrix, but not its shape. {_SAVE_BY_ROWS}")
        shape = parts["shape"]
        if shape.dtype.kind not in "iu" or shape.shape not in ((1,), (2,), (3,)) or not parts["data"].shape:
            raise DataError(_DAMAGED)
        name = "csr" if "indptr" in parts else "coo"
        if stated:
            name = str(stated.as_one_row().slice(0, 1).astype(str).item())
        members = [prefix + part for part in parts]
        joined = {member: array for member, array in joined.items() if member not in members}
        sizes = tuple(shape.slice(0, shape.shape[0]).tolist())
        joined[prefix.rstrip("_.") or "data"] = SparseMatrix(parts, sizes, name)
    return joined
