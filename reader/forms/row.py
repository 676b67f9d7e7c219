"""The torch decoder of a whole packed row."""

import numpy as np
import torch

from ...quantization import Codec
from .decoder import Constants, Decoder


class RowDecoder(Constants):
    """Decodes uint8 `[rows, bytes_per_row]` to float32 `[rows, width]`, with NaN for a missing value."""

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.decoders = torch.nn.ModuleList(Decoder.of(segment) for segment in codec.segments)
        self._spans = [(span.start, span.stop) for span in codec.spans]
        self._masked = codec.mask is not None
        stored = np.concatenate([[], *(segment.columns for segment in codec.segments if segment is not codec.mask)])
        self._shuffled = not np.array_equal(stored, np.arange(codec.width))
        flag_of = np.zeros(codec.width, np.int64)
        if codec.mask:
            flag_of[codec.mask.columns] = np.arange(len(codec.mask.columns))
        has_flag = np.isin(np.arange(codec.width), codec.mask.columns if codec.mask else [])
        self.hold(order=np.argsort(stored), flag_of=flag_of, has_flag=has_flag)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        parts = [decode(rows[:, start:stop]) for decode, (start, stop) in zip(self.decoders, self._spans, strict=True)]
        flags = parts.pop() if self._masked else None
        values = parts[0] if len(parts) == 1 else torch.cat(parts or [rows[:, :0].float()], dim=1)
        if self._shuffled:
            values = self.columns(values, "order")
        if flags is not None:
            missing = self.columns(flags, "flag_of") & self.integers("has_flag", rows)
            values = values.masked_fill(missing, torch.nan)
        return values
