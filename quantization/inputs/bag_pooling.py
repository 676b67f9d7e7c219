"""Pools bags of packed rows while it decodes them."""

from weakref import WeakKeyDictionary

import numpy as np

from ..forms import Affine, Table
from ..kernels.arrays import aligned_empty, check_out
from ..kernels.bags import Bags, pool_rows
from ..kernels.code_sums import TABLE_BITS, CodeSums
from .model_inputs import ModelInputs

_CHUNK_VALUES, _MIN_CHUNK_ROWS = 2**17, 256  # Decoded rows stay in the second-level cache until they are pooled.
_code_sums: WeakKeyDictionary[ModelInputs, CodeSums | None] = WeakKeyDictionary()


def pool_bags(inputs: ModelInputs, packed: np.ndarray, bags: Bags, mode: str, out: np.ndarray) -> None:
    """Write each bag's sum, mean or maximum of what `inputs` decodes. An empty bag gives zeros.

    Args:
        inputs: How to decode a row.
        packed: The uint8 matrix in which the bags were located.
        bags: The bags, or any consecutive ones of them.
        mode: One of `MODES`.
        out: C-contiguous float32 `[bags, inputs.width]`.

    Raises:
        PackedShapeError: The packed rows have the wrong length.
    """
    inputs.codec.check_packed(packed.shape, "uint8")
    check_out(out, (len(bags.bounds), inputs.width), np.float32)
    if inputs not in _code_sums:
        _code_sums[inputs] = _code_sums_of(inputs)
    if mode != "max" and (sums := _code_sums[inputs]):
        sums(packed, bags, mode == "mean", out)
    elif out.size:
        _pool_in_chunks(inputs, bags, mode, out)


def _code_sums_of(inputs: ModelInputs) -> CodeSums | None:
    """The kernel that sums in registers, if the row is one run of affine codes, or of short codes in a table."""
    codec = inputs.folded
    if not (inputs.is_folded and len(codec.segments) == 1):
        return None
    (segment,), (span,) = codec.segments, codec.spans
    if not np.array_equal(segment.columns, np.arange(codec.width)):
        return None
    if type(segment) is Affine:  # It has no missing value to fill.
        parameters = np.stack([segment.zero + np.float32(segment.flip), segment.step, segment.offset])
        return CodeSums(span.start, segment.bits, segment.order == "high", segment.flip, parameters)
    if type(segment) is Table and segment.layout.uniform in TABLE_BITS:
        levels = segment.values.reshape(codec.width, -1).T
        levels = levels if inputs.filler is None else np.where(np.isnan(levels), inputs.filler, levels)
        return CodeSums(span.start, segment.layout.uniform, segment.order == "high", 0, levels)
    return None


def _pool_in_chunks(inputs: ModelInputs, bags: Bags, mode: str, out: np.ndarray) -> None:
    first, stop, step = bags.bounds[0, 0], bags.bounds[-1, 1], max(_CHUNK_VALUES // inputs.width, _MIN_CHUNK_ROWS)
    values = aligned_empty((min(step, stop - first), inputs.width), np.float32)
    out[:] = 0
    for start in range(first, stop, step):
        addresses = bags.addresses[start : min(start + step, stop)]
        inputs.decode_scattered(addresses, values[: len(addresses)])
        pool_rows(values[: len(addresses)], start, bags.weights, bags.bounds, mode == "max", out)
    if mode == "mean":
        out /= np.diff(bags.bounds).clip(min=1).astype(np.float32)
