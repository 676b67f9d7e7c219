"""A codec: the plain data that turns a row of floats into bytes and back."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .base.matrices import Matrix
from .base.serialization import Plain, checked_array, split_arrays
from .errors import BadValueError, DataError
from .forms import Affine, Mask, Segment
from .forms.padding import Padding
from .kernels.arrays import float_matrix, output_array, select_columns
from .kernels.jit import frozen
from .kernels.memory import gather_bytes, has_nan, row_addresses, row_major, scatter_columns

_COLUMN_ORDER = "featpack.column_order"
_CHUNK_VALUES = 2**19
_MIN_GATHER_ROWS, _GATHER_BYTES = 256, 2**19

DecodeAt = Callable[[np.ndarray, np.ndarray], None]


class PackedShapeError(DataError):
    """Packed rows have the wrong width or element type for their codec."""


@dataclass(eq=False)
class Codec(Plain):
    """Encodes rows of floats as bytes and decodes them. Get one from `fit`, `from_params` or a stored output.

    Args:
        scheme: The name of the scheme that fitted it.
        width: The number of features.
        segments: The parts of the packed row, in byte order. They hold each feature once. Any padding bits and then
            any mask come last.
        limits: float32 `[2, width]`, low and high. A value outside them counts as clipped.
        fill: float32 `[width]`, which replaces missing values before encoding. NaN leaves a feature unfilled.
        params: JSON values that the scheme records. Decoding never needs them.
        column_order: The input's column names, set only if `fit_id` would otherwise not depend on their order.

    Attributes:
        bytes_per_row: The size of a packed row.

    Raises:
        ValueError: An array has the wrong shape, or the segments do not cover the features.
    """

    scheme: str
    width: int
    segments: list[Segment]
    limits: np.ndarray
    fill: np.ndarray | None = None
    params: dict[str, Any] = field(default_factory=dict)
    column_order: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.frame_columns: list[list[str]] = []
        """Alternative lists of feature names, by which `encode` finds the features in a data frame."""
        self.matrices: list[Matrix] = []
        """The matrix columns, by which `encode` checks shapes."""
        self.limits = checked_array("limits", self.limits, np.float32, 2, self.width)
        if self.fill is not None:
            self.fill = checked_array("fill", self.fill, np.float32, self.width)
        masks = [segment for segment in self.segments if isinstance(segment, Mask)]
        coded_columns = [segment.columns for segment in self.segments if not isinstance(segment, Mask)]
        if not np.array_equal(np.sort(np.concatenate([[], *coded_columns])), np.arange(self.width)):
            raise ValueError(f"the segments must hold each of the {self.width} features exactly once")
        self.padding = next((mask for mask in masks if isinstance(mask, Padding)), None)
        self.mask = next((mask for mask in masks if not isinstance(mask, Padding)), None)
        is_last = self.segments[len(coded_columns) :] == [mask for mask in (self.padding, self.mask) if mask]
        if not is_last or any(not np.isin(mask.columns, range(self.width)).all() for mask in masks):
            raise ValueError("a codec has at most one mask, which comes last and covers features of the row")
        ends = np.cumsum([segment.size for segment in self.segments]).tolist()
        self.spans = [slice(end - segment.size, end) for segment, end in zip(self.segments, ends, strict=True)]
        self.bytes_per_row: int = ends[-1] if ends else 0
        self._covers_row = [np.array_equal(segment.columns, np.arange(self.width)) for segment in self.segments]
        self._adjacent_columns = [_as_slice(segment.columns) for segment in self.segments]

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Codec":
        segments, params = [Segment.load(segment) for segment in plain["segments"]], dict(plain.get("params", {}))
        order = params.pop(_COLUMN_ORDER, [])
        return cls(**{**plain, "segments": segments, "params": params, "column_order": order})

    def to_plain(self) -> dict[str, Any]:
        plain = super().to_plain()
        if order := plain.pop("column_order"):  # Stored in params, where the first release's readers accept it.
            plain["params"][_COLUMN_ORDER] = order
        return plain

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec.from_plain, (self.to_plain(),), {"frame_columns": self.frame_columns, "matrices": self.matrices}

    def __repr__(self) -> str:
        return f"Codec(scheme={self.scheme!r}, width={self.width}, bytes_per_row={self.bytes_per_row})"

    @cached_property
    def fit_id(self) -> str:
        """A hash of the serialized codec, as 32 hex digits. Codecs with equal ids encode and decode alike."""
        return digest(self.to_plain())

    @cached_property
    def unpadded(self) -> "Codec":
        """The codec that takes a vector of zeros for ordinary values. Its rows lack the padding bits."""
        if not self.padding:
            return self
        return replace(self, segments=[segment for segment in self.segments if segment is not self.padding])

    @property
    def unmarked_matrices(self) -> list[Matrix]:
        """The matrix columns that lack padding bits only because the fitted rows had no padding."""
        marked = self.padding.columns if self.padding else ()
        return [matrix for matrix in self.matrices if matrix.padded is None and matrix.start not in marked]

    def levels(self) -> list[np.ndarray | None]:
        """List what each feature's codes decode to.

        Returns:
            Per feature, float32 `[2**bits]` indexed by code, or None for a raw, rotated or block-coded feature.
            The level of a code that marks a missing value is NaN.
        """
        by_feature: dict[int, np.ndarray] = {}
        for segment in self.segments:
            by_feature.update(zip(segment.columns.tolist(), segment.levels() or [], strict=False))
        return [by_feature.get(feature) for feature in range(self.width)]

    def encode(self, x: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Pack rows into bytes.

        Args:
            x: Numbers `[rows, width]`, with NaN for a missing value. A data frame's columns are matched by name if the
                codec was fitted with names or on a frame. If it was fitted on one matrix column, also `[rows, *shape]`.
            out: An array to write the result to.

        Returns:
            uint8 `[rows, bytes_per_row]`.

        Raises:
            ConfigError: `x` or `out` has the wrong shape or type, or a frame lacks a column.
            BadValueError: A value cannot be encoded, such as a missing one with neither a fill nor a mask bit.
        """
        x = self._as_matrix(x)
        out = output_array(out, (len(x), self.bytes_per_row), np.uint8)
        for rows in self.chunks(len(x)):
            try:
                self._encode_chunk(row_major(x[rows]), out[rows])
            except BadValueError as bad:
                raise BadValueError(rows.start + bad.row, bad.column, bad.problem) from None
        return out

    def _as_matrix(self, x: Any) -> np.ndarray:
        shapes = {matrix.name: matrix.shape for matrix in self.matrices}
        return float_matrix(select_columns(x, self.frame_columns, self.width), self.width, shapes)

    def _encode_chunk(self, x: np.ndarray, out: np.ndarray) -> None:
        if self._covers_row == [True] and out.flags.c_contiguous and self.segments[0].encode_if_complete(x, out):
            return
        x, imputed = self._resolve_missing(x) if has_nan(x) else (x, x)
        imputed = self._resolve_padding(x, imputed)
        for segment, span, covers_row in zip(self.segments, self.spans, self._covers_row, strict=True):
            values, target = x if isinstance(segment, Mask) else imputed, out[:, span]
            packed = target if target.flags.c_contiguous else np.empty(target.shape, np.uint8)
            try:
                segment.encode(values if covers_row else frozen(values.take(segment.columns, axis=1)), packed)
            except BadValueError as bad:
                raise BadValueError(bad.row, int(segment.columns[int(bad.column)]), bad.problem) from None
            if packed is not target:
                target[:] = packed

    @cached_property
    def _missing_policy(self) -> tuple[np.ndarray, np.ndarray]:
        """Per feature, the placeholder encoded for a masked value, and whether a missing value is an error."""
        placeholders, required = np.full(self.width, np.nan, np.float32), np.ones(self.width, bool)
        for segment in (segment for segment in self.segments if segment is not self.padding):
            required[segment.columns] = ~segment.marks_missing
        if self.mask:
            placeholders[self.mask.columns] = self.mask.stand_in
        return placeholders, required

    def _resolve_missing(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows after `fill`, and the same rows with a placeholder for each masked value."""
        if self.fill is not None:
            x = np.where(np.isnan(x), self.fill, x)
        missing, (placeholders, required) = np.isnan(x), self._missing_policy
        if (invalid := missing & required).any():
            row, column = np.argwhere(invalid)[0]
            problem = (
                f"the value is missing, and this {self.scheme} fit has no bit to mark that. "
                "Fit with --fill mean or --fill NUMBER, or, if the scheme takes it, with --nullable naming the column."
            )
            raise BadValueError(int(row), int(column), problem)
        return frozen(x), frozen(np.where(missing, placeholders, x))

    def _resolve_padding(self, x: np.ndarray, imputed: np.ndarray) -> np.ndarray:
        """`imputed` with a placeholder for each value that is padding in `x`."""
        return frozen(self.padding.replaced(x, imputed, self.padding.stand_in)) if self.padding else imputed

    def check_packed(self, shape: tuple[int, ...], dtype: str) -> None:
        """Check that an array of any library could hold this codec's packed rows.

        Args:
            shape: The array's shape, which must be `[..., bytes_per_row]`.
            dtype: The name of its element type, which must be "uint8".

        Raises:
            PackedShapeError: The shape or the type is wrong.
        """
        if dtype != "uint8":
            raise PackedShapeError(f"packed rows must be uint8, got {dtype}")
        if shape[-1:] != (self.bytes_per_row,):
            raise PackedShapeError(
                f"packed rows of {self.width} {self.scheme} features take {self.bytes_per_row} bytes in the last "
                f"dimension, got shape {list(shape)}"
            )

    def decode(self, packed: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Unpack bytes into floats.

        Args:
            packed: uint8 `[..., bytes_per_row]`.
            out: An array to write the result to.

        Returns:
            float32 `[..., width]`, with NaN for a missing value.

        Raises:
            PackedShapeError: `packed` has the wrong shape or type.
            ConfigError: `out` has the wrong shape or type.
        """
        return self.decode_with(self.decode_at, self.width, packed, out)

    def decode_with(self, decode_at: DecodeAt, width: int, packed: Any, out: np.ndarray | None) -> np.ndarray:
        """`decode` with another function in place of `decode_at`, which writes `width` values for each row."""
        packed = np.asarray(packed)
        self.check_packed(packed.shape, str(packed.dtype))
        out = output_array(out, (*packed.shape[:-1], width), np.float32)
        rows = np.ascontiguousarray(packed).reshape(math.prod(packed.shape[:-1]), self.bytes_per_row)
        target = out if out.flags.c_contiguous else np.empty(out.shape, np.float32)
        decode_at(row_addresses(rows), target.reshape(len(rows), width))
        if target is not out:
            out[...] = target
        return out

    def decode_at(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """Decode packed rows from their memory addresses.

        Args:
            addresses: int64 `[rows]`. They are not checked: each must point to `bytes_per_row` bytes that the caller
                keeps alive.
            out: C-contiguous float32 `[rows, width]`, which receives the result.

        Raises:
            ValueError: `out` has the wrong shape, type or strides.
        """
        if out.shape != (len(addresses), self.width) or out.dtype != np.float32 or not out.flags.c_contiguous:
            raise ValueError(f"cannot decode {len(addresses)} rows into {out.dtype} {out.shape}")
        if self._covers_row == [True]:
            start = self.spans[0].start
            self.segments[0].decode(addresses + start if start else addresses, out)
            return
        for rows in self.chunks(len(addresses)):
            self._decode_chunk(addresses[rows], out[rows])

    def _decode_chunk(self, addresses: np.ndarray, out: np.ndarray) -> None:
        for segment, span, adjacent in zip(self.segments, self.spans, self._adjacent_columns, strict=True):
            if isinstance(segment, Mask):
                segment.decode(addresses + span.start, out)
            elif adjacent:
                segment.decode(addresses + span.start, out[:, adjacent])
            else:
                values = np.empty((len(addresses), len(segment.columns)), np.float32)
                segment.decode(addresses + span.start, values)
                scatter_columns(values, segment.columns, out)

    def decode_scattered(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """`decode_at` for rows spread over more memory than the CPU caches hold.

        It gathers the rows first, because a loop that only copies keeps more page walks in flight than one that
        decodes. The affine kernel has such a loop built in.

        Args:
            addresses: int64 `[rows]`, unchecked as in `decode_at`.
            out: C-contiguous float32 `[rows, width]`, which receives the result.

        Raises:
            ValueError: `out` has the wrong shape, type or strides.
        """
        if len(addresses) < _MIN_GATHER_ROWS or (len(self.segments) == 1 and isinstance(self.segments[0], Affine)):
            self.decode_at(addresses, out)
            return
        step = max(_GATHER_BYTES // max(self.bytes_per_row, 1), _MIN_GATHER_ROWS)
        for start in range(0, len(addresses), step):
            packed = gather_bytes(addresses[start : start + step], self.bytes_per_row)
            self.decode_at(row_addresses(packed), out[start : start + step])

    def chunks(self, rows: int) -> Iterator[slice]:
        """Split rows into chunks whose floats stay in the CPU cache from one step to the next.

        Args:
            rows: The number of rows.

        Returns:
            Consecutive slices that cover them.
        """
        step = max(_CHUNK_VALUES // max(self.width, 1), 256)
        return (slice(start, start + step) for start in range(0, rows, step))

    def reference_encode(self, x: Any) -> np.ndarray:
        """`encode` in plain NumPy, to test the kernels against.

        Args:
            x: Numbers `[rows, width]`.

        Returns:
            uint8 `[rows, bytes_per_row]`.
        """
        x, imputed = self._resolve_missing(self._as_matrix(x))
        imputed = self._resolve_padding(x, imputed)
        parts = [s.reference_encode((x if isinstance(s, Mask) else imputed)[:, s.columns]) for s in self.segments]
        return np.concatenate(parts, axis=1)

    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        """`decode` in plain NumPy, to test the kernels against.

        Args:
            packed: uint8 `[rows, bytes_per_row]`.

        Returns:
            float32 `[rows, width]`.
        """
        out = np.empty((len(packed), self.width), np.float32)
        for segment, span in zip(self.segments, self.spans, strict=True):
            values = segment.reference_decode(packed[:, span])
            if isinstance(segment, Mask):
                values = np.where(values, np.nan if segment is self.mask else 0, out[:, segment.columns])
            out[:, segment.columns] = values
        return out


def _as_slice(columns: np.ndarray) -> slice | None:
    """The columns as a slice, if they count up by one."""
    return slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) and (np.diff(columns) == 1).all() else None


def digest(plain: Mapping[str, Any]) -> str:
    """32 hex digits of the SHA-256 of plain data."""
    tree, arrays = split_arrays(plain)
    hasher = hashlib.sha256(json.dumps(tree, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:32]
