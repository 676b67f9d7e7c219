"""`ModelInputs`: the plain data that turns packed rows into a model's `x`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..base.layout import Column
from ..base.serialization import Plain, checked_array
from ..codec import Codec, DecodeAt
from ..errors import ConfigError
from ..forms import Segment, Table
from ..kernels.arrays import check_out
from ..kernels.jit import kernel
from .folding import fold
from .normalization import Normalization

_CHUNK_VALUES, _MIN_CHUNK_ROWS = 2**17, 256
_FINITE_FORMS = ("affine", "rotated")


def column_shape(column: Column) -> tuple[int, ...]:
    """The shape of one row's value in a column."""
    return column.shape or ((column.width,) if column.vector else ())


@dataclass(eq=False)
class ModelInputs(Plain):
    """Decodes packed rows to `x`: the selected features, filled and then normalized, followed by missing marks.

    Get one from `Fit.inputs`, or as the `inputs` of a `FeatureStore` or `Dequantizer`. It needs only NumPy.

    A decoder of its own takes these steps: decode with `folded` and keep the first `len(features)` columns, apply
    `remaining`, zero the padding, read the marks, and replace NaN with `filler`. If `is_folded`, only the first and the
    last do anything.

    Args:
        codec: The codec that packed the rows.
        features: int64, the selected features of the codec, in their order in `x`.
        normalization: The normalization of the selected features.
        fill: What replaces a missing value before it is normalized: one number, one per selected feature, or None.
        marked: int64, for each mark the position in `x` of the feature that it tells of.
        columns: The columns that make up `x`, marks included. Empty if their names are unknown.

    Attributes:
        width: The number of values in a row of `x`.
        folded: A `Codec` of the same packed rows that decodes the selected features, normalized as far as their forms
            allow. Its segments lie where its `spans` say, which need not be the whole row.
        remaining: The part of `normalization` that could not be folded.
        padded: int64 `[2, n]`. Value `padded[0, k]` is padding, and so 0, where `folded` gives 1 for `padded[1, k]`.
        filler: The normalized `fill`, float32 `[len(features)]`, or None.
        is_folded: Whether `x` is just what `folded` decodes, with `filler` in place of NaN.

    Raises:
        ConfigError: `fill` has the wrong length.
        ValueError: The arrays do not fit the codec or each other.
    """

    codec: Codec
    features: np.ndarray
    normalization: Normalization
    fill: Any
    marked: np.ndarray
    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        self.features = checked_array("features", self.features, np.int64, len(self.normalization.shift))
        self.marked = checked_array("marked", self.marked, np.int64, None)
        count = len(self.features)
        self.width, self.bytes_per_row = count + len(self.marked), self.codec.bytes_per_row
        if len(np.intersect1d(self.features, np.arange(self.codec.width))) < count:
            raise ValueError("the selected features must be distinct features of the codec")
        if ((self.marked < 0) | (self.marked >= count)).any():
            raise ValueError("a mark must tell of a selected feature")
        if self.columns and sum(column.width for column in self.columns) != self.width:
            raise ValueError(f"the columns must hold {self.width} values")
        if self.fill is not None:
            try:
                self.fill = np.broadcast_to(np.asarray(self.fill, np.float32), count).copy()
            except (TypeError, ValueError):
                raise ConfigError(f"fill must be a number or {count} numbers, not {self.fill!r}") from None
        self.filler = None if self.fill is None else self.normalization(self.fill[None])[0]
        self.folded, self.remaining, self.padded = fold(self.codec, self.features, self.normalization)
        self.is_folded = self.remaining.is_identity and self.folded.width == count == self.width
        self._fills = self.fill is not None and any(map(_may_give_nan, self.folded.segments))

    @classmethod
    def of_codec(cls, codec: Codec, fill: Any = None) -> "ModelInputs":
        """All of a codec's features as they are, without names."""
        return cls(codec, np.arange(codec.width), Normalization.identity(codec.width), fill, np.zeros(0, int), ())

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"columns": [column.to_plain() for column in self.columns]}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "ModelInputs":
        codec, normalization = Codec.from_plain(plain["codec"]), Normalization.from_plain(plain["normalization"])
        columns = tuple(Column(**column) for column in plain["columns"])
        return cls(codec, plain["features"], normalization, plain["fill"], plain["marked"], columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelInputs, (self.codec, self.features, self.normalization, self.fill, self.marked, self.columns)

    def __repr__(self) -> str:
        return f"ModelInputs({self.bytes_per_row} bytes of {self.codec.scheme} -> {self.width} values)"

    @cached_property
    def feature_names(self) -> list[str]:
        """The name of each value in a row of `x`."""
        return [name for column in self.columns for name in column.feature_names]

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each column's slice of the last axis of `x`, by name."""
        ends = accumulate(column.width for column in self.columns)
        return {column.name: slice(end - column.width, end) for column, end in zip(self.columns, ends, strict=True)}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row's value in each column, by name: `()` for a scalar."""
        return {column.name: column_shape(column) for column in self.columns}

    @property
    def padding_flags(self) -> tuple[np.ndarray, np.ndarray]:
        """`padded` for every selected feature: the value of `folded` that flags it, and whether it has one."""
        flags = np.zeros(len(self.features), np.int64)
        flags[self.padded[0]] = self.padded[1]
        return flags, flags > 0

    def unflatten(self, x: Any) -> dict[str, Any]:
        """Divide `x` into its columns.

        Args:
            x: An array or tensor `[..., width]`.

        Returns:
            A view `[..., *shape]` of each column, by name.

        Raises:
            ConfigError: `x` has another width, or the columns' names are unknown.
        """
        if tuple(x.shape[-1:]) != (self.width,):
            raise ConfigError(f"x must be [..., {self.width}], not {list(x.shape)}")
        if self.width and not self.columns:
            raise ConfigError("a bare codec has no column names. Use the dequantizer of a store, or Fit.inputs().")
        return {name: x[..., span].reshape((*x.shape[:-1], *self.shapes[name])) for name, span in self.spans.items()}

    def decode(self, packed: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Turn packed rows into `x`.

        Args:
            packed: uint8 `[..., bytes_per_row]`.
            out: An array to write the result to.

        Returns:
            float32 `[..., width]`.

        Raises:
            PackedShapeError: `packed` has the wrong shape or type.
            ConfigError: `out` has the wrong shape or type.
        """
        return self.codec.decode_with(partial(self._decode, self.folded.decode_at), self.width, packed, out)

    def decode_scattered(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """Write `x` for the packed rows at these addresses. The arguments are as in `Codec.decode_scattered`."""
        self._decode(self.folded.decode_scattered, addresses, out)

    def _decode(self, decode: DecodeAt, addresses: np.ndarray, out: np.ndarray) -> None:
        if self.is_folded and not self._fills:
            decode(addresses, out)
            return
        check_out(out, (len(addresses), self.width), np.float32)
        count, step = len(self.features), max(_CHUNK_VALUES // max(self.folded.width, 1), _MIN_CHUNK_ROWS)
        is_in_place = self.folded.width == count == self.width
        scratch = None if is_in_place else np.empty((min(step, len(out)), self.folded.width), np.float32)
        for start in range(0, len(out), step):
            rows = out[start : start + step]
            values = rows if scratch is None else scratch[: len(rows)]
            decode(addresses[start : start + step], values)
            self.remaining.apply(values)
            if self.padded.size:
                _zero_padding(values, self.padded)
            if scratch is not None:
                _copy_and_mark(values, self.marked, rows)
            if self._fills:
                _fill(rows, self.filler)


def _may_give_nan(segment: Segment) -> bool:
    return bool(np.isnan(segment.values).any()) if isinstance(segment, Table) else segment.form not in _FINITE_FORMS


@kernel
def _copy_and_mark(values: np.ndarray, marked: np.ndarray, out: np.ndarray) -> None:
    count = np.uint64(out.shape[1] - len(marked))
    for i in range(len(out)):
        for j in range(count):
            out[i, j] = values[i, j]
        for k in range(np.uint64(len(marked))):
            out[i, count + k] = np.isnan(values[i, np.uint64(marked[k])])


@kernel
def _zero_padding(values: np.ndarray, padded: np.ndarray) -> None:
    for i in range(len(values)):
        for k in range(padded.shape[1]):
            if values[i, np.uint64(padded[1, k])]:
                values[i, np.uint64(padded[0, k])] = 0


@kernel
def _fill(values: np.ndarray, filler: np.ndarray) -> None:
    for i in range(len(values)):
        for j in range(len(filler)):
            value = values[i, j]
            values[i, j] = filler[j] if value != value else value
