"""Torch decoders of the forms that code each feature independently."""

import numpy as np
import torch

from ...quantization.forms import Affine, Mask, Raw, Table
from .decoder import Decoder, Unpacker, bit_field


class AffineDecoder(Decoder):
    """Decodes `(code - zero) * step + offset`."""

    form = "affine"

    def __init__(self, segment: Affine) -> None:
        super().__init__()
        self.unpack, self.flip = Unpacker(segment.layout), int(segment.flip)
        self.hold(zero=segment.zero + np.float32(segment.flip), step=segment.step, offset=segment.offset)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        codes = self.unpack(packed)
        if self.flip:  # Flips the top bit without XOR, which the TorchScript exporter lacks.
            codes = (codes + self.flip) & (2 * self.flip - 1)
        steps = codes.to(torch.float32).sub_(self.floats("zero", packed))
        return steps.mul_(self.floats("step", packed)).add_(self.floats("offset", packed))


class TableDecoder(Decoder):
    """Looks each code up in its feature's table of values."""

    form = "table"

    def __init__(self, segment: Table) -> None:
        super().__init__()
        self.unpack = Unpacker(segment.layout)
        self.hold(values=segment.values, starts=segment.starts)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        return self.floats("values", packed)[self.integers("starts", packed) + self.unpack(packed)]


class RawDecoder(Decoder):
    """Reads unquantized little-endian float32 values."""

    form = "raw"

    def __init__(self, segment: Raw) -> None:
        super().__init__()
        self.width = len(segment.columns)
        powers = np.r_[2.0**-126, 2.0 ** np.arange(-126, 128), np.inf]
        self.hold(powers=np.r_[powers, -powers], leading_digits=np.sign(np.arange(512) % 256).astype(np.float32))

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        # Exact arithmetic, since the bytes may start anywhere in the row and ONNX cannot reinterpret bits.
        parts = packed.to(torch.int32).unflatten(1, (self.width, 4))
        top = (parts[..., 3] * 2 + bit_field(parts[..., 2], 7, 1)).long()  # The sign and the exponent.
        fraction = (parts[..., 2] & 127) * 65536 + parts[..., 1] * 256 + parts[..., 0]
        digits = fraction.to(torch.float32) * 2.0**-23 + self.floats("leading_digits", packed)[top]
        is_nan = ((top & 255) == 255) & (fraction > 0)
        return (digits * self.floats("powers", packed)[top]).masked_fill(is_nan, torch.nan)


class MaskDecoder(Decoder):
    """Returns a bool for each nullable feature, true where its value is missing."""

    form = "mask"

    def __init__(self, segment: Mask) -> None:
        super().__init__()
        self.hold(byte=segment.slots >> 3, bit=(128 >> (segment.slots & 7)).astype(np.uint8))

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        return self.columns(packed, "byte") & self.integers("bit", packed) != 0
