"""The torch decoder of the block form."""

import numpy as np
import torch

from ...quantization.forms.block import Block
from .decoder import Decoder, bit_field


class BlockDecoder(Decoder):
    """Decodes blocks of codes that each start with a float16 scale."""

    form = "block"

    def __init__(self, segment: Block) -> None:
        super().__init__()
        spec, self.width = segment.spec, len(segment.columns)
        self.size, self.header, self.bits, self.zero = spec.size, spec.header, spec.bits, spec.zero
        # A look-up reads the scale from any byte offset, and keeps float16 out of the traced graph.
        self.hold(halves=np.arange(2**16, dtype=np.uint16).view(np.float16))

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        blocks = packed.unflatten(1, (packed.shape[1] // self.size, self.size))
        scale = self.floats("halves", packed)[blocks[..., :1].long() + blocks[..., 1:2].long() * 256]
        data = blocks[..., self.header :]
        if self.bits == 8:
            codes = data + 128  # Wraps around, and so flips the top bit.
        elif self.bits == 4:
            codes = torch.cat([bit_field(data, shift, 15) for shift in (0, 4)], dim=2)
        else:
            codes = torch.stack([bit_field(data, shift, 3) for shift in (0, 2, 4, 6)], dim=3).flatten(2)
        return codes.to(torch.float32).sub_(self.zero).mul_(scale).flatten(1)[:, : self.width].contiguous()
