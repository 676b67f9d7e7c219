"""`Segment`, the base class of all forms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..base.serialization import Plain, Registry, checked_array
from ..errors import BadValueError, ConfigError, DataError
from ..kernels.arrays import check_out, describe_array, float_matrix
from ..kernels.memory import has_nan, row_addresses, row_major

_Result = TypeVar("_Result")
_CODING_METHODS = ("size", "encode", "encode_if_complete", "decode", "_encode", "_encode_if_complete", "_decode")


@dataclass(eq=False)
class Segment(Plain, ABC):
    """Consecutive whole bytes of the packed row, which hold the features `columns`.

    A subclass sets `form`, and validates in `__post_init__` everything that its kernels rely on. The public methods
    check their arguments, so `_encode` and `_decode` get floats as C-contiguous float32 `[rows, len(columns)]` and
    packed rows as C-contiguous uint8 `[rows, size]`. A subclass that does not set `form` is saved as its parent.
    """

    form: ClassVar[str]
    holds_nan: ClassVar[bool] = False
    decodes_strided_rows: ClassVar[bool] = False
    """Whether `_decode` can write straight into some adjacent columns of a wider matrix."""
    _forms: ClassVar[Registry] = Registry("form")

    columns: np.ndarray

    def __init_subclass__(cls) -> None:
        Segment._forms.add(cls)

    def __post_init__(self) -> None:
        self.columns = checked_array("columns", self.columns, np.int64, None)
        if (self.columns < 0).any():
            raise ValueError("columns count from 0")

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of bytes that the segment takes in each row."""

    @property
    def marks_missing(self) -> np.ndarray:
        """bool `[len(columns)]`: whether each column can hold a missing value."""
        return np.full(len(self.columns), self.holds_nan)

    def encode(self, x: np.ndarray, out: np.ndarray) -> None:
        """Pack rows into bytes. The arrays may have any strides.

        Args:
            x: Numbers `[rows, len(columns)]`.
            out: uint8 `[rows, size]`, which receives the result.

        Raises:
            ConfigError: An array has the wrong shape or type.
            BadValueError: The form has no code for a value, such as NaN.
        """
        x = self._checked_input(x, out)
        if not self.holds_nan:
            if _write_contiguous(self._encode_if_complete, x, out):
                return
            for row, column in np.argwhere(np.isnan(x) & ~self.marks_missing)[:1].tolist():
                problem = f"the value is missing, and the {self.form} form has no code for that. Fill it first."
                raise BadValueError(row, column, problem)
        _write_contiguous(self._encode, x, out)

    def encode_if_complete(self, x: np.ndarray, out: np.ndarray) -> bool:
        """Like `encode`, but report a NaN by returning False.

        Args:
            x: Numbers `[rows, len(columns)]`.
            out: uint8 `[rows, size]`, which receives the result.

        Returns:
            Whether `x` held no NaN. If False, the contents of `out` are undefined.

        Raises:
            ConfigError: An array has the wrong shape or type.
        """
        return _write_contiguous(self._encode_if_complete, self._checked_input(x, out), out)

    def decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """Unpack bytes into floats. The arrays may have any strides.

        Args:
            addresses: The packed rows as uint8 `[rows, size]`, or their memory addresses as int64 `[rows]`. Addresses
                are not checked: each must point to `size` bytes that the caller keeps alive.
            out: float32 `[rows, len(columns)]`, which receives the result.

        Raises:
            ConfigError: An array has the wrong shape or type.
        """
        if not (isinstance(addresses, np.ndarray) and addresses.dtype == np.int64 and addresses.ndim == 1):
            packed = self._checked_packed(addresses)  # May be a copy, which this variable keeps alive.
            addresses = row_addresses(packed)
        self._check_decoded(len(addresses), out)
        if self.decodes_strided_rows and out.strides[1] == out.itemsize:
            self._decode(addresses, out)
        else:
            _write_contiguous(self._decode, addresses, out)

    def _checked_input(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        x = row_major(float_matrix(x, len(self.columns)))
        check_out(out, (len(x), self.size), np.uint8)
        return x

    def _checked_packed(self, packed: np.ndarray) -> np.ndarray:
        if not isinstance(packed, np.ndarray) or packed.dtype != np.uint8 or packed.shape[1:] != (self.size,):
            raise ConfigError(
                f"expected packed rows as uint8 [rows, {self.size}], or their addresses as int64 [rows], "
                f"got {describe_array(packed)}"
            )
        return np.ascontiguousarray(packed)

    def _check_decoded(self, rows: int, out: np.ndarray) -> None:
        check_out(out, (rows, len(self.columns)), np.float32)

    def _encode(self, x: np.ndarray, out: np.ndarray) -> None:
        """Override this with a kernel. `x` holds NaN only in columns that mark it. May raise `BadValueError`."""
        out[:] = self.reference_encode(x)

    def _encode_if_complete(self, x: np.ndarray, out: np.ndarray) -> bool:
        """A form that can detect NaN while encoding overrides this, to save a pass over the values."""
        if has_nan(x):
            return False
        self._encode(x, out)
        return True

    @abstractmethod
    def _decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """Decode the `size` bytes at each int64 address."""

    @abstractmethod
    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        """`encode` in plain NumPy, to test the kernel against.

        Args:
            x: float32 `[rows, len(columns)]`.

        Returns:
            uint8 `[rows, size]`.
        """

    @abstractmethod
    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        """`decode` in plain NumPy, to test the kernel against.

        Args:
            packed: uint8 `[rows, size]`.

        Returns:
            float32 `[rows, len(columns)]`.
        """

    def levels(self) -> list[np.ndarray] | None:
        """List what each column's codes decode to.

        Returns:
            Per column, float32 `[2**bits]` indexed by code. None if the form has no per-column levels.
        """
        return None

    def to_plain(self) -> dict[str, Any]:
        return Segment._forms.to_plain(self, _CODING_METHODS)

    @staticmethod
    def load(plain: Mapping[str, Any]) -> "Segment":
        """Rebuild a serialized segment of any form.

        Args:
            plain: The result of `to_plain`.

        Raises:
            DataError: This version of featpack does not have the form.
            ValueError: The segment's arrays are invalid.
        """
        if plain["form"] not in Segment._forms:
            raise DataError(f"the fit uses the form {plain['form']!r}, which this featpack lacks. Upgrade featpack.")
        return Segment._forms.from_plain(plain)


def _write_contiguous(
    write: Callable[[np.ndarray, np.ndarray], _Result], source: np.ndarray, out: np.ndarray
) -> _Result:
    """Kernels write rows back to back, so an `out` with other strides goes through a copy."""
    if out.flags.c_contiguous:
        return write(source, out)
    target = np.ascontiguousarray(out)
    result = write(source, target)
    out[:] = target
    return result
