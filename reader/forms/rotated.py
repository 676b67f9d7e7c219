"""The torch decoder of the rotated form: a look-up and one matrix product."""

from contextlib import nullcontext

import numpy as np
import torch

from ...quantization.forms.rotated import Rotated
from .decoder import Decoder, bit_field


class RotatedDecoder(Decoder):
    """Looks up each coordinate, rotates back, adds the row's centroid and undoes the scaling."""

    form = "rotated"

    def __init__(self, segment: Rotated) -> None:
        super().__init__()
        first, second, third, shifts, masks = segment.fields
        self.hold(first=first, second=second, third=third, shifts=shifts.astype(np.int32), masks=masks.astype(np.int32))
        self.hold(starts=segment.starts, values=segment.values, spread=segment.spread, gains=segment.gains)
        self.hold(basis=segment.basis, centroids=segment.centroids, scale=segment.scale, offset=segment.offset)
        self.hold(low=segment.low, high=segment.high)
        self.last_centroid = len(segment.centroids) - 1

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        first, second, third = (self.columns(packed, name).int() for name in ("first", "second", "third"))
        words = first * 65536 + second * 256 + third
        index = bit_field(words, self.integers("shifts", packed), self.integers("masks", packed)).long()
        coordinates = self.floats("values", packed)[self.integers("starts", packed) + index[:, 2:]]
        coordinates = coordinates * self.floats("spread", packed) * self.floats("gains", packed)[index[:, 1:2]]
        centroids = self.floats("centroids", packed)[index[:, 0].clamp(max=self.last_centroid)]
        # Under mixed precision the product would round more coarsely than the codes do.
        device = packed.device.type
        with torch.autocast(device, enabled=False) if device != "meta" else nullcontext():
            rotated = torch.addmm(centroids, coordinates, self.floats("basis", packed))
        values = rotated * self.floats("scale", packed) + self.floats("offset", packed)
        return values.clamp(self.floats("low", packed), self.floats("high", packed))
