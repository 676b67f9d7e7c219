"""Compares the kernels with the torch decoder, on the device and in the memory that a call uses."""

from collections.abc import Callable

import numpy as np
import torch

from ...quantization import Codec
from .launch import FusedDecoder
from .tables import rotated_segments

Reference = Callable[[torch.Tensor], torch.Tensor]
_CHECKED_ROWS = 301  # Odd, so that the last tile is partial.


class KernelMismatchError(Exception):
    """The kernels gave a wrong result."""


def self_check(
    decoder: FusedDecoder,
    codec: Codec,
    reference: Reference,
    packed: torch.Tensor,
    rows: torch.Tensor | None,
    dtype: torch.dtype,
    flagged: bool,
) -> None:
    """Check the compiled variant that a call needs: on random bytes, and then on the first of the call's own rows.

    Args:
        decoder: The decoder to check.
        codec: Its codec.
        reference: Decodes uint8 `[rows, bytes_per_row]` to `dtype` in torch operations.
        packed: The call's packed rows.
        rows: The call's row numbers, which may be out of range, or None.
        dtype: The call's result type.
        flagged: Whether the call passes `all_in_range`.

    Raises:
        KernelMismatchError: A value differs, or the range check is wrong.
    """
    device, random, tolerance = decoder.device, np.random.default_rng(0), _tolerance(codec)

    def decode(matrix: torch.Tensor, index: torch.Tensor | None, in_range: bool) -> torch.Tensor:
        flag = torch.ones(1, dtype=torch.int32, device=device) if flagged else None
        values = decoder(matrix, index, dtype, flag)
        if flag is not None and bool(flag) != in_range:
            raise KernelMismatchError("the check of the row numbers gave the wrong answer")
        return values

    def compare(matrix: torch.Tensor, index: torch.Tensor | None) -> None:
        gathered = matrix if index is None else matrix[index.to(matrix.device)]
        _compare(decode(matrix, index, True), reference(gathered.to(device)), tolerance)

    probe = torch.from_numpy(random.integers(0, 256, (_CHECKED_ROWS, codec.bytes_per_row), np.uint8))
    probe = probe.to(device) if packed.device == device else probe.pin_memory()
    if rows is None:
        compare(probe, None)
        compare(packed[:_CHECKED_ROWS], None)
        return
    compare(probe, rows.new_tensor(random.permutation(_CHECKED_ROWS)))
    if not decode(probe, rows.new_tensor([-1, _CHECKED_ROWS]), False).float().isnan().all():
        raise KernelMismatchError("a row number out of range gave values")
    compare(packed, rows[:_CHECKED_ROWS].clamp(0, min(len(packed) - 1, torch.iinfo(rows.dtype).max)))


def _tolerance(codec: Codec) -> np.ndarray:
    """The absolute error allowed in each feature. It is 0 unless the feature is rotated, and then allows for TF32."""
    tolerance = np.zeros(codec.width)
    for segment in rotated_segments(codec):
        largest = np.abs(segment.values).max(initial=0) * segment.gains.max() * segment.spread.astype(np.float64)
        magnitude = np.linalg.norm(largest[:, None] * segment.basis, axis=0) + np.abs(segment.centroids).max(axis=0)
        tolerance[segment.columns] = 2**-9 * magnitude * segment.scale
    return tolerance


def _compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: np.ndarray) -> None:
    limits = torch.finfo(expected.dtype)
    got, wanted = (values.cpu().double().numpy() for values in (actual, expected))
    same = ((got == wanted) & (np.signbit(got) == np.signbit(wanted))) | (np.isnan(got) & np.isnan(wanted))
    # A rotated value may round to the neighbouring number of the result's type, which may be infinity.
    got_finite, wanted_finite = (values.clip(limits.min, limits.max) for values in (got, wanted))
    spacing = max(limits.eps, 2**-23) * np.maximum(np.abs(wanted_finite), limits.tiny)
    with np.errstate(over="ignore"):
        close = (tolerance > 0) & (np.abs(got_finite - wanted_finite) <= tolerance + 2 * spacing)
    if len(wrong := np.argwhere(~(same | close))):
        row, feature = wrong[0]
        raise KernelMismatchError(
            f"{len(wrong):,} of {got.size:,} values differ from torch's. "
            f"The first is in feature {feature}: {got[row, feature]} instead of {wanted[row, feature]}"
        )
