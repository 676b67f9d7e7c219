"""Decodes rows that GiGL packed, using GiGL's metadata file."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import StrictInt

from ...quantization import Codec, ConfigError, DataError, PackedShapeError, from_params
from ...quantization.base.options import Float32, Options
from ...quantization.forms import Raw
from ..dequantizer import Dequantizer
from ..fused import is_eager


class _Metadata(Options):
    packed_feature_key: str
    quantized_feature_indices: list[StrictInt]
    bits: StrictInt
    clip_min: Float32 | None = None
    clip_max: Float32 | None = None
    neg_mean: Float32 | None = None
    pos_mean: Float32 | None = None


class GiglDequantizer(Dequantizer):
    """Decodes GiGL's packed bytes, and merges them with the unquantized columns in feature order.

    Args:
        metadata: The path of a `feature_quantization_metadata.json`, or its parsed content.
        width: The total number of features, which that file lacks. GiGL calls it `feature_dim`.
        dtype: The floating-point type of the result.
        fill: What replaces NaN: a number, one number per feature, or None to keep it.

    Attributes:
        packed_feature_key: The key of the packed bytes in GiGL's records.

    Raises:
        ConfigError: `width` is not a positive integer.
        DataError: The metadata is invalid, or names an index outside `width`.
    """

    def __init__(
        self,
        metadata: str | os.PathLike[str] | Mapping[str, Any],
        width: int,
        *,
        dtype: torch.dtype = torch.float32,
        fill: Any = None,
    ) -> None:
        if not isinstance(width, int | np.integer) or width < 1:
            raise ConfigError(f"width must be a whole number from 1 up, not {width!r}")
        source = "GiGL metadata" if isinstance(metadata, Mapping) else str(metadata)
        try:
            content = metadata if isinstance(metadata, Mapping) else json.loads(Path(metadata).read_bytes())
            if not isinstance(content, Mapping):
                raise ValueError("expected one JSON object")
            checked = _Metadata(**content)
            codec = _codec(checked, int(width))
        except ValueError as error:
            raise DataError(f"{source}: {error}") from None
        super().__init__(codec, dtype=dtype, fill=fill)
        self.packed_feature_key = checked.packed_feature_key

    def forward(self, packed: torch.Tensor, raw: torch.Tensor | None = None) -> torch.Tensor:
        """Decode rows.

        Args:
            packed: uint8 `[..., bytes]`.
            raw: `[..., unquantized features]`, by ascending feature index. If omitted, those values must follow the
                codes in `packed` as float32, which is how featpack stores them.

        Returns:
            `[..., width]` of `dtype`.

        Raises:
            PackedShapeError: `packed` or `raw` has the wrong type or shape.
        """
        codes = self.codec.segments[0]
        raw_width = self.width - len(codes.columns)
        if not isinstance(packed, torch.Tensor) or (raw is None and packed.shape[-1:] != (codes.size,)):
            return super().forward(packed)
        if packed.dtype != torch.uint8 or packed.shape[-1:] != (codes.size,):
            raise PackedShapeError(
                f"{len(codes.columns)} codes of {self.codec.params['bits']} bits take uint8 [..., {codes.size}], "
                f"got {packed.dtype} {list(packed.shape)}"
            )
        expected = [*packed.shape[:-1], raw_width]
        if raw is None and not raw_width:
            return super().forward(packed)
        if not isinstance(raw, torch.Tensor) or list(raw.shape) != expected:
            got = list(raw.shape) if isinstance(raw, torch.Tensor) else type(raw).__name__
            raise PackedShapeError(f"the {raw_width} raw columns must be a tensor of shape {expected}, got {got}")
        if raw_width and not is_eager(packed):  # ONNX cannot view floats as bytes.
            parts = self.row_decoder.decoders[0](packed.reshape(-1, codes.size)), raw.detach().reshape(-1, raw_width)
            values = self.row_decoder.columns(torch.cat([parts[0], parts[1].to(parts[0])], dim=1), "order")
            return self.finish(values.reshape(*packed.shape[:-1], self.width))
        floats = torch.empty(expected, dtype=torch.float32, device=packed.device).copy_(raw.detach())
        return super().forward(torch.cat([packed, floats.view(torch.uint8)], dim=-1) if raw_width else packed)


def _codec(metadata: _Metadata, width: int) -> Codec:
    indices = metadata.quantized_feature_indices
    if not indices or len(set(indices)) < len(indices):
        raise ValueError("quantized_feature_indices must hold at least one index, and none twice")
    for index in indices:
        if not 0 <= index < width:
            raise ValueError(
                f"the index {index} lies outside a width of {width}. Pass GiGL's feature_dim as the width."
            )
    names = {"neg_mean", "pos_mean"} if metadata.bits == 1 else {"clip_min", "clip_max"}
    # GiGL's loader gets these as float32, so that is what its models were trained on.
    params = {key: float(np.float32(value)) for key, value in metadata if key in names and value is not None}
    base = from_params("gigl", len(indices), bits=metadata.bits, **params)
    raw, limits = np.setdiff1d(np.arange(width), indices), np.tile([[-np.inf], [np.inf]], width)
    limits[:, indices] = base.limits
    segments = [replace(base.segments[0], columns=np.array(indices)), *([Raw(raw)] if len(raw) else [])]
    return replace(base, width=width, segments=segments, limits=limits)
