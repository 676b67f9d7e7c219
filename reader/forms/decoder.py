"""The base classes of the torch decoders."""

from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
import torch

from ...quantization import DataError
from ...quantization.base.serialization import Registry
from ...quantization.forms import Segment
from ...quantization.forms.bitpack import BitLayout


def bit_field(words: torch.Tensor, shift: torch.Tensor | int, mask: torch.Tensor | int) -> torch.Tensor:
    """`words >> shift & mask`. The ONNX exporter has no translation for the shift operators, only for this function."""
    if words.dtype == torch.uint8 and torch.compiler.is_compiling():  # It turns a shifted uint8 into an int8.
        words = words.int()
    return torch.bitwise_right_shift(words, shift) & mask


def _own_tensor(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy in torch's own memory, which `torch.export.save` needs."""
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


class Constants(torch.nn.Module):
    """A module with constant tensors, which move between devices but ignore changes of dtype."""

    def hold(self, **arrays: np.ndarray) -> None:
        """Keep arrays as tensors. Floats are plain attributes, since mixed-precision wrappers cast float buffers."""
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                setattr(self, name, _own_tensor(np.array(array, np.float32)))
            else:
                self.register_buffer(name, _own_tensor(np.array(array)), persistent=False)

    def integers(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """The integer buffer `name`, on the device of `like`."""
        return getattr(self, name).to(like.device)

    def floats(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """The float32 constant `name`, on the device of `like`."""
        return getattr(self, name).to(like.device)

    def columns(self, matrix: torch.Tensor, name: str) -> torch.Tensor:
        """The columns of `matrix` that the integer buffer `name` lists."""
        return matrix.index_select(1, self.integers(name, matrix))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        for name, value in list(vars(self).items()):
            if isinstance(value, torch.Tensor):
                setattr(self, name, move_only(value))
        return super()._apply(move_only, recurse)


class Decoder(Constants):
    """Decodes one segment's bytes, uint8 `[rows, size]`, to `[rows, len(columns)]`.

    A subclass is registered under its `form`, and its constructor takes the segment.
    """

    form: ClassVar[str]
    _forms: ClassVar[Registry] = Registry("form")

    def __init_subclass__(cls) -> None:
        Decoder._forms.add(cls)

    @staticmethod
    def of(segment: Segment) -> "Decoder":
        """Build the decoder of a segment. Raises `DataError` if its form has none."""
        if segment.form not in Decoder._forms:
            raise DataError(f"this featpack has no torch decoder for the form {segment.form!r}. Upgrade featpack.")
        return Decoder._forms[segment.form](segment)


class Unpacker(Constants):
    """Unpacks the bytes of a `BitLayout` to integer codes `[rows, codes]`."""

    def __init__(self, layout: BitLayout) -> None:
        super().__init__()
        self.uniform, self.count, self.size = layout.uniform, len(layout.bits), layout.size
        first, second, shift = layout.positions
        if self.uniform:
            self.hold(shifts=(shift[: 8 // self.uniform] - 8).astype(np.uint8))
        else:
            self.hold(first=first, second=second, shifts=shift, masks=(1 << layout.bits) - 1)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        if self.uniform == 8:
            return packed
        shifts = self.integers("shifts", packed)
        if self.uniform:
            return bit_field(packed.unsqueeze(2), shifts, 2**self.uniform - 1).flatten(1)[:, : self.count]
        rows = packed.long() if self.size else shifts.new_zeros((packed.shape[0], 1))
        window = self.columns(rows, "first") * 256 + self.columns(rows, "second")
        return bit_field(window, shifts, self.integers("masks", packed))
