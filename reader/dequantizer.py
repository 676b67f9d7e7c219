"""The torch module that decodes packed bytes to floats."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from ..quantization import Codec, ConfigError, PackedShapeError
from ..quantization.base.serialization import from_bytes, to_bytes
from ..storage import Fit
from . import fused
from .forms import Constants, Decoder
from .tensors import Fill, device_and_dtype


class Dequantizer(Constants):
    """Decodes uint8 `[..., bytes_per_row]` to floats `[..., width]`, on the input's device.

    Casting the module, as with `.half()`, changes neither its output type nor its constants. Its state dict holds the
    whole codec.

    Args:
        codec: The codec that packed the rows.
        dtype: The floating-point type of the result.
        fill: What replaces a missing value: a number, one number per feature, or None to keep NaN.

    Raises:
        ConfigError: `dtype` is not a floating-point type, or `fill` has the wrong length.
    """

    def __init__(self, codec: Codec, *, dtype: torch.dtype = torch.float32, fill: Any = None) -> None:
        super().__init__()
        self.dtype = device_and_dtype(None, dtype)[1] or torch.float32
        self._build(codec, fill)

    def _build(self, codec: Codec, fill: Any) -> None:
        try:
            self.fill = None if fill is None else np.broadcast_to(np.asarray(fill, np.float32), codec.width).copy()
        except ValueError:
            raise ConfigError(f"fill must be a number or {codec.width} numbers, not {fill!r}") from None
        self.codec, self.width, self.bytes_per_row = codec, codec.width, codec.bytes_per_row
        self._recipe, self._fused = b"", fused.GuardedDecoder(codec, self.fill)
        self.decoders = torch.nn.ModuleList(Decoder.of(segment) for segment in codec.segments)
        self._spans = [(span.start, span.stop) for span in codec.spans]
        self._masked, self._filled = codec.mask is not None, fill is not None
        stored = np.concatenate([[], *(segment.columns for segment in codec.segments if segment is not codec.mask)])
        self._shuffled = not np.array_equal(stored, np.arange(codec.width))
        flag_of = np.zeros(codec.width, np.int64)  # Flag 0 is never set.
        if codec.mask:
            flag_of[codec.mask.columns] = 1 + np.arange(len(codec.mask.columns))
        self.hold(order=np.argsort(stored), flag_of=flag_of, filler=np.zeros(0) if self.fill is None else self.fill)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds the kernel's tables and runs its self-check again, since it may be on another machine."""
        return {name: value for name, value in super().__getstate__().items() if name != "_fused"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fused = fused.GuardedDecoder(self.codec, self.fill)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = self.get_buffer("order").device
        super()._apply(fn, recurse)
        if self.get_buffer("order").device != device:  # Frees the kernel's tables on the device that it left.
            self._fused = fused.GuardedDecoder(self.codec, self.fill)
        return self

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        """Decode rows: with numba kernels on the CPU, a Triton kernel on CUDA, and otherwise with `decode_in_torch`.

        Args:
            packed: uint8 `[..., bytes_per_row]`.

        Returns:
            `[..., width]` of `dtype`.

        Raises:
            PackedShapeError: `packed` is not a uint8 tensor, or its rows have the wrong length.
        """
        self._check(packed)
        if not _in_plain_memory(packed):
            return self._decode_on_device(packed)
        values = torch.empty((*packed.shape[:-1], self.width), dtype=torch.float32, device="cpu")
        self.codec.decode(packed.numpy(), values.numpy())
        return self.finish(values)

    def _decode_on_device(self, packed: torch.Tensor) -> torch.Tensor:
        if fused.is_eager(packed) and fused.runs_on(packed.device):
            values = self._fused.decode(packed.unsqueeze(0).flatten(0, -2), None, self.dtype, self.decode_in_torch)
            if values is not None:
                return values.view(*packed.shape[:-1], self.width)
        return self.decode_in_torch(packed)

    def decode_in_torch(self, packed: torch.Tensor) -> torch.Tensor:
        """`forward` in torch operations only, as it runs under `torch.compile` and wherever no kernel applies."""
        self._check(packed)
        rows = packed.unsqueeze(0).flatten(0, -2)
        parts = [decode(rows[:, start:stop]) for decode, (start, stop) in zip(self.decoders, self._spans, strict=True)]
        flags = parts.pop() if self._masked else None
        values = parts[0] if len(parts) == 1 else torch.cat(parts or [rows.float()], dim=1)
        if self._shuffled:
            values = values[:, self.integers("order", rows)]
        if flags is not None:
            missing = torch.nn.functional.pad(flags, (1, 0))[:, self.integers("flag_of", rows)]
            values = values.masked_fill(missing, torch.nan)
        return self.finish(values.reshape(*packed.shape[:-1], self.width))

    def _check(self, packed: torch.Tensor) -> None:
        if not isinstance(packed, torch.Tensor):
            raise PackedShapeError(f"packed rows must be a uint8 tensor, got {type(packed).__name__}")
        if packed.dtype != torch.uint8 or packed.ndim == 0 or packed.shape[-1] != self.bytes_per_row:
            self.codec.check_packed(tuple(packed.shape), str(packed.dtype).removeprefix("torch."))

    def finish(self, values: torch.Tensor) -> torch.Tensor:
        """Apply `fill` and `dtype` to decoded float32 values `[..., width]`."""
        if self._filled:
            values = torch.where(values.isnan(), self.floats("filler", values), values)
        return values if self.dtype is torch.float32 else values.to(self.dtype)

    @property
    def recipe(self) -> bytes:
        """The codec and the fill, serialized for `from_recipe`."""
        self._recipe = self._recipe or to_bytes({"codec": self.codec.to_plain(), "fill": self.fill})
        return self._recipe

    @classmethod
    def from_recipe(cls, recipe: bytes) -> "Dequantizer":
        """Rebuild a module from the bytes of its `recipe`. The new module returns float32."""
        plain = from_bytes(recipe)
        return cls(Codec.from_plain(plain["codec"]), fill=plain["fill"])

    def get_extra_state(self) -> torch.Tensor:
        """`recipe` as a uint8 tensor, for the state dict."""
        return torch.frombuffer(bytearray(self.recipe), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Replace the codec and the fill with those of a state dict."""
        plain, device = from_bytes(state.cpu().numpy().tobytes()), self.get_buffer("order").device
        self._build(Codec.from_plain(plain["codec"]), plain["fill"])
        self.to(device)

    def extra_repr(self) -> str:
        return f"{self.codec.scheme}, {self.bytes_per_row} bytes -> {self.width} features"


def fit_dequantizer(fit: Fit, dtype: torch.dtype, fill: Fill) -> Dequantizer:
    """The `Dequantizer` of a table's fit. Here `fill` may also be "mean", for each feature's mean."""
    if isinstance(fill, str) and fill != "mean":
        raise ConfigError(f"fill must be 'mean', a number or None, not {fill!r}")
    return Dequantizer(fit.codec, dtype=dtype, fill=fit.means if isinstance(fill, str) else fill)


def _in_plain_memory(packed: torch.Tensor) -> bool:
    """Whether the numba kernels may read the tensor."""
    return fused.is_eager(packed) and packed.device.type == "cpu"
