"""Launches the kernels for one codec on one device."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...quantization import Codec
from .tables import Tables, axis_tables, block_columns, feature_tables, rotated_segments

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Chosen from the sm_90 machine code for 128 affine features, not from timings. With one warp, a thread decodes four
# columns of each row, in 19 instructions a value and no shared memory. With two or four warps it takes 28 or more.
# At 32 rows for each thread, a narrow codec of many forms spills registers.
_WARPS, _ROWS_PER_THREAD = 1, 8


def load_kernels() -> ModuleType:
    """Import the kernels, and with them Triton."""
    from . import kernels

    return kernels


class FusedDecoder:
    """Holds a codec's tables on a device, and decodes with the kernels. It has no self-check and no fallback.

    Args:
        codec: A codec that `tables.supports`.
        fill: float32 `[width]` to replace NaN, or None.
        device: Where the kernels run.

    Raises:
        ImportError: Triton is not installed.
    """

    def __init__(self, codec: Codec, fill: np.ndarray | None, device: torch.device) -> None:
        self.device, self._kernels = device, load_kernels()
        self._features = self._arguments(feature_tables(codec, fill))
        axes = axis_tables(codec)
        self._axes = None if axes is None else self._arguments(axes)
        self._bases = [self._upload(segment.basis) for segment in rotated_segments(codec)]

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.copy(order="C")).to(self.device)

    def _arguments(self, tables: Tables) -> dict[str, Any]:
        arrays, columns = tables.arrays.items(), block_columns(tables.width)
        return {
            **{name: None if array is None else self._upload(array) for name, array in arrays},
            "width": tables.width,
            "code_bytes": tables.code_bytes,
            "block_rows": _ROWS_PER_THREAD * max(32 * _WARPS // columns, 1),
            "block_columns": columns,
            "num_warps": _WARPS,
        }

    def __call__(
        self,
        packed: torch.Tensor,
        rows: torch.Tensor | None,
        dtype: torch.dtype,
        all_in_range: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Decode `packed[rows]` on the device's current stream, without waiting for it.

        Args:
            packed: uint8 `[total, bytes_per_row]` with at least one row, on the device or in pinned memory.
            rows: int32 or int64 `[count]` on the device, or None for all rows. One out of range gives a row of NaN.
            dtype: The floating-point type of the result.
            all_in_range: int32 `[1]` on the device, which is set to 0 if a row is out of range.

        Returns:
            `[count, width]` on the device.
        """
        packed = packed if packed.stride(1) == 1 else packed.contiguous()
        rows = None if rows is None else rows.contiguous()
        count = packed.shape[0] if rows is None else rows.shape[0]
        out = self._empty(count, self._features["width"], dtype if dtype in _KERNEL_DTYPES else torch.float32)
        with torch.cuda.device_of(out):  # Triton launches on the current device.
            products = self._rotate(packed, rows, count) if self._bases else None
            stride = 0 if products is None else products.shape[1]
            self._launch(
                self._kernels.decode_features, self._features, out, packed, rows, all_in_range, products, stride
            )
            if packed.device != self.device:
                # torch cannot see the kernel's reads. After this copy, which queues behind them, its allocator
                # does not reuse the pinned memory until the stream gets here.
                packed[0, :1].to(self.device, non_blocking=True)
        return out.to(dtype)

    def _rotate(self, packed: torch.Tensor, rows: torch.Tensor | None, count: int) -> torch.Tensor:
        """Each rotated segment's coordinates times its basis, side by side."""
        axes, widths = zip(*(basis.shape for basis in self._bases), strict=True)
        coordinates, products = self._empty(count, sum(axes)), self._empty(count, sum(widths))
        if self._axes is not None:
            self._launch(self._kernels.decode_coordinates, self._axes, coordinates, packed, rows)
        for part, basis, product in zip(
            coordinates.split(axes, 1), self._bases, products.split(widths, 1), strict=True
        ):
            torch.mm(part, basis, out=product)  # Autocast leaves a call with `out` in float32.
        return products

    def _empty(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty((rows, columns), dtype=dtype, device=self.device)

    @staticmethod
    def _launch(
        kernel: Any,
        constants: dict[str, Any],
        out: torch.Tensor,
        packed: torch.Tensor,
        rows: torch.Tensor | None,
        *others: Any,
    ) -> None:
        count, width = out.shape
        tiles = -(-count // constants["block_rows"]) * -(-width // constants["block_columns"])
        if tiles:
            sizes = count, packed.shape[0], packed.stride(0)
            kernel[tiles,](out, packed, rows, *sizes, *others, **constants, enable_fp_fusion=False)
