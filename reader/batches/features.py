"""The features of a batch: dense, sparse or still packed."""

import operator
from abc import ABC, abstractmethod
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from functools import lru_cache
from typing import Any, Self

import torch

from ...quantization import Codec, DataError
from ...quantization.inputs import ModelInputs
from ...storage.table.sparse import SparseRows
from ..dequantizer import Dequantizer
from .container import BatchContainer, Move, as_indices, as_row_ptr, as_tensor, check_length, row_numbers


class Feature(BatchContainer, ABC):
    """The base class of features: a matrix with a row for each node or edge."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """`[rows, width]`, the shape of `to_dense()`."""

    @abstractmethod
    def to_dense(self) -> torch.Tensor:
        """The feature as a dense tensor `[rows, width]`."""

    def get(self) -> torch.Tensor:
        """The tensor for a model: sparse for a sparse feature, and otherwise dense."""
        return self.to_dense()

    def __len__(self) -> int:
        return self.shape[0]


class _FeatureWithValues(Feature):
    values: torch.Tensor

    def _moved(self, move: Move, dtype: torch.dtype | None) -> Self:
        moved = super()._moved(move, dtype)
        return moved._set(values=moved.values.to(dtype)) if dtype and moved.values.is_floating_point() else moved


class DenseFeature(_FeatureWithValues):
    """A dense matrix.

    Args:
        values: A tensor or array `[rows, width]`. A NumPy array is wrapped without a copy.

    Raises:
        DataError: `values` is not a dense matrix.
    """

    def __init__(self, values: Any) -> None:
        values = as_tensor("a dense feature", values)
        if values.ndim != 2 or values.layout != torch.strided:
            raise DataError(f"a dense feature must be [rows, width], not {values.layout} of {list(values.shape)}")
        self._set(values=values)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def to_dense(self) -> torch.Tensor:
        return self.values


class SparseFeature(_FeatureWithValues):
    """A sparse matrix in COO or CSR layout. Entries with the same coordinates are summed.

    Args:
        columns: Integers `[entries]`.
        values: Numbers `[entries]`.
        size: `(rows, width)`.
        rows: For COO, integers `[entries]`.
        row_ptr: For CSR, integers `[rows + 1]`.

    Raises:
        DataError: Both or neither of `rows` and `row_ptr` are passed, a length is wrong, or an index is out of range.
    """

    rows: torch.Tensor | None
    row_ptr: torch.Tensor | None
    columns: torch.Tensor
    size: tuple[int, int]

    def __init__(
        self, *, columns: Any, values: Any, size: tuple[int, int], rows: Any = None, row_ptr: Any = None
    ) -> None:
        if len(size) != 2 or min(size) < 0:
            raise DataError(f"size must be (rows, width), not {size}")
        if (rows is None) == (row_ptr is None):
            raise DataError("a sparse feature needs either rows (COO) or row_ptr (CSR)")
        columns, values = as_indices("columns", columns, size[1]), as_tensor("values", values)
        if values.shape != columns.shape:
            raise DataError(f"values must have the columns' shape {list(columns.shape)}, not {list(values.shape)}")
        if rows is None:
            row_ptr = as_row_ptr(row_ptr, len(columns), size[0])
        else:
            rows = as_indices("rows", rows, size[0])
            check_length("rows", len(rows), len(columns), "entries")
        self._set(rows=rows, row_ptr=row_ptr, columns=columns, values=values, size=tuple(map(operator.index, size)))

    @classmethod
    def from_coo(cls, rows: Any, columns: Any, values: Any, size: tuple[int, int]) -> "SparseFeature":
        """Build from `rows`, `columns` and `values`, each `[entries]`. The constructor's checks apply."""
        return cls(rows=rows, columns=columns, values=values, size=size)

    @classmethod
    def from_csr(cls, row_ptr: Any, columns: Any, values: Any, size: tuple[int, int]) -> "SparseFeature":
        """Build from `row_ptr` `[rows + 1]`, and `columns` and `values` `[entries]`. The constructor's checks apply."""
        return cls(row_ptr=row_ptr, columns=columns, values=values, size=size)

    @classmethod
    def from_rows(cls, rows: SparseRows) -> "SparseFeature":
        """Build a CSR feature from the result of `RowStore.sparse`."""
        return cls.from_csr(rows.offsets, rows.indices, rows.values, (len(rows.offsets) - 1, rows.size))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.size)

    def _coordinates(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.row_ptr is not None:
            return row_numbers(self.row_ptr.diff(), len(self.columns)), self.columns
        assert self.rows is not None
        return self.rows, self.columns

    def to_coo(self) -> torch.Tensor:
        """A coalesced torch COO tensor, whichever the layout."""
        indices = torch.stack(self._coordinates())
        return torch.sparse_coo_tensor(indices, self.values, self.size, check_invariants=False).coalesce()

    def get(self) -> torch.Tensor:
        """A coalesced torch sparse tensor in this feature's layout, COO or CSR."""
        # torch's CSR needs each row's columns sorted and distinct, which coalescing ensures.
        return self.to_coo() if self.row_ptr is None else self.to_coo().to_sparse_csr()

    def to_dense(self) -> torch.Tensor:
        return self.values.new_zeros(self.size).index_put_(self._coordinates(), self.values, accumulate=True)


class PackedFeature(Feature):
    """Packed rows, which `to_dense` decodes on the device that they are on.

    Args:
        packed: uint8 `[rows, bytes_per_row]`.
        dequantizer: The `Dequantizer`, `Codec` or `ModelInputs` that decodes them.

    Raises:
        PackedShapeError: `packed` is not uint8, or its rows have the wrong length.
        DataError: `packed` is not a matrix.
    """

    packed: torch.Tensor
    width: int
    dtype: torch.dtype
    _recipe: bytes

    def __init__(self, packed: Any, dequantizer: Dequantizer | Codec | ModelInputs) -> None:
        decoder = Dequantizer(dequantizer) if isinstance(dequantizer, Codec | ModelInputs) else dequantizer
        packed = as_tensor("packed rows", packed)
        decoder.codec.check_packed(tuple(packed.shape), str(packed.dtype).removeprefix("torch."))
        if packed.ndim != 2:
            raise DataError(f"packed rows must be [rows, bytes], not {list(packed.shape)}")
        # Hold bytes, not the module: a DataLoader worker would send each buffer as a file, with every batch.
        self._set(packed=packed, width=decoder.width, dtype=decoder.dtype, _recipe=decoder.recipe)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.packed), self.width))

    def to_dense(self) -> torch.Tensor:
        return _dequantizer(self._recipe, self.packed.device)(self.packed).to(self.dtype)

    def _moved(self, move: Move, dtype: torch.dtype | None) -> Self:
        return super()._moved(move, dtype)._set(dtype=dtype or self.dtype)


@lru_cache(maxsize=64)
def _dequantizer(recipe: bytes, device: torch.device) -> Dequantizer:
    return Dequantizer.from_recipe(recipe).to(device)


class FeatureSet(BatchContainer):
    """Named features with the same number of rows.

    It is read like a dict, but is not a `Mapping`, which a DataLoader would take apart.

    Args:
        features: Features by name. A plain matrix becomes a `DenseFeature`.

    Raises:
        DataError: The numbers of rows differ.
    """

    features: dict[str, Feature]

    def __init__(self, features: "Mapping[str, Any] | FeatureSet") -> None:
        named = {name: part if isinstance(part, Feature) else DenseFeature(part) for name, part in features.items()}
        if len({len(feature) for feature in named.values()}) > 1:
            rows = ", ".join(f"{name!r} has {len(feature)}" for name, feature in named.items())
            raise DataError(f"the features of a set must have the same number of rows, but {rows}")
        self._set(features=named)

    @property
    def num_rows(self) -> int | None:
        """The features' number of rows, or None for an empty set."""
        return next(map(len, self.values()), None)

    def to_dense(self) -> dict[str, torch.Tensor]:
        """Each feature as a dense tensor `[rows, width]`, by name."""
        return {name: feature.to_dense() for name, feature in self.items()}

    def __getitem__(self, name: str) -> Feature:
        return self.features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.features)

    def __len__(self) -> int:
        return len(self.features)

    def keys(self) -> KeysView[str]:
        """The features' names."""
        return self.features.keys()

    def values(self) -> ValuesView[Feature]:
        """The features."""
        return self.features.values()

    def items(self) -> ItemsView[str, Feature]:
        """The `(name, feature)` pairs."""
        return self.features.items()
