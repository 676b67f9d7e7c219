"""What is left of `ModelInputs` after its folded codec, in torch operations."""

import numpy as np
import torch

from ...quantization.inputs import ModelInputs
from ...quantization.statistics.marginals import KNOTS
from .decoder import Constants


class Finisher(Constants):
    """Turns float32 `[rows, inputs.folded.width]` into `x`: normalizes what was not folded, pads, marks and fills."""

    def __init__(self, inputs: ModelInputs) -> None:
        super().__init__()
        remaining, count = inputs.remaining, len(inputs.features)
        self._count, self._has_extras = count, inputs.folded.width > count
        self._scales, self._ranks = bool(remaining.is_scaled.any()), bool(len(remaining.ranked))
        self._marks, self._fills = bool(len(inputs.marked)), inputs.filler is not None
        knots, runs, scores, rises = remaining.pieces.reshape(-1, 4).T
        sources = np.arange(count)
        sources[remaining.ranked] = count + np.arange(len(remaining.ranked))
        self.hold(shift=remaining.shift, scale=remaining.scale, ranked=remaining.ranked, sources=sources)
        self.hold(knots=knots, runs=runs, scores=scores, rises=rises, starts=KNOTS * np.arange(len(remaining.ranked)))
        self.hold(low=remaining.knots[:, 0], high=remaining.knots[:, -1])
        self.hold(marked=inputs.marked, filler=np.zeros(0) if inputs.filler is None else inputs.filler)
        flags, has_flag = inputs.padding_flags
        self._pads = bool(has_flag.any())
        self.hold(padding_flags=flags, has_flag=has_flag)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        is_padding = None
        if self._pads:
            is_padding = (self.columns(values, "padding_flags") == 1) & self.integers("has_flag", values)
        if self._has_extras:
            values = values[:, : self._count].contiguous()
        missing = values.isnan() if self._marks or self._fills or self._ranks else values
        if self._scales:
            values = (values - self.floats("shift", values)) / self.floats("scale", values)
        if self._ranks:
            scores = self._interpolate(self.columns(values, "ranked"))
            values = self.columns(torch.cat([values, scores], dim=1), "sources")
            values = values.masked_fill(missing, torch.nan)  # Runtimes differ on whether a clamp keeps NaN.
        values = values if is_padding is None else values.masked_fill(is_padding, 0)
        values = torch.where(missing, self.floats("filler", values), values) if self._fills else values
        if self._marks:
            values = torch.cat([values, self.columns(missing, "marked").to(values.dtype)], dim=1)
        return values

    def _interpolate(self, values: torch.Tensor) -> torch.Tensor:
        """A binary search written out, since ONNX has no `searchsorted`."""
        values = values.clamp(self.floats("low", values), self.floats("high", values))
        knots, at = self.floats("knots", values), self.integers("starts", values)
        for power in reversed(range(KNOTS.bit_length() - 1)):
            at = at + (values >= knots[at + 2**power]).long() * 2**power
        runs, rises, scores = (self.floats(name, values)[at] for name in ("runs", "rises", "scores"))
        return (values - knots[at]) / runs * rises + scores
