"""Gathers and decodes a store's rows on a device, with the fused kernel."""

from typing import Any

import torch

from ..storage.access.rowstore import as_rows, check_rows
from . import fused
from .dequantizer import Dequantizer
from .tensors import on_host


def is_device_index(rows: Any, device: torch.device) -> bool:
    """Whether `rows` is a tensor of row numbers that `device` can use as it is."""
    return isinstance(rows, torch.Tensor) and rows.device == device and rows.dtype in (torch.int32, torch.int64)


def fused_gather(
    decoder: Dequantizer, matrix: torch.Tensor, rows: Any, device: torch.device, non_blocking: bool
) -> torch.Tensor | None:
    """Decode `matrix[rows]` on a device.

    Args:
        decoder: The store's dequantizer.
        matrix: uint8 `[total, bytes_per_row]`.
        rows: Row numbers of any shape, a slice or a boolean mask.
        device: Where to decode. A CUDA device must have its index.
        non_blocking: For row numbers on the device, assert there that they are in range, and do not wait.

    Returns:
        `[*rows.shape, features]`, or None if the kernel cannot do it.

    Raises:
        RowIndexError: A row is negative, out of range or not an integer.
    """
    if not (fused.is_eager(rows if isinstance(rows, torch.Tensor) else matrix) and fused.runs_on(device)):
        return None
    if not decoder._fused.available(device) or not (matrix.device == device or matrix.is_pinned()):
        return None
    if is_device_index(rows, device):
        index, shape = rows.reshape(-1), rows.shape
        all_in_range = torch.ones(1, dtype=torch.int32, device=device)
    else:
        flat, shape = as_rows(on_host(rows), len(matrix))
        check_rows(flat, len(matrix))
        # The private copy lets the caller reuse its array while the transfer is under way.
        index, all_in_range = torch.tensor(flat, device="cpu").to(device, non_blocking=True), None
    values = decoder._decode_fused(matrix, index, all_in_range)
    if values is None:
        return None
    if all_in_range is not None:
        if non_blocking:
            torch._assert_async(all_in_range, "a row number is out of range for the FeatureStore")
        elif not all_in_range.item():
            check_rows(on_host(index), len(matrix))
    return values.view(*shape, decoder.width)
