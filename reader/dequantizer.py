"""The torch module that decodes packed bytes to floats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from ..quantization import Codec, ConfigError, PackedShapeError
from ..quantization.base.serialization import from_bytes, to_bytes
from ..quantization.inputs import Fill, Marks, ModelInputs, Names, Normalize
from ..quantization.kernels.arrays import aligned_empty
from ..storage import Fit, RowStore
from ..storage.access.rowstore import as_rows
from . import fused
from .forms import Constants, Finisher, RowDecoder
from .tensors import device_and_dtype


class Dequantizer(Constants):
    """Decodes uint8 `[..., bytes_per_row]` to floats `[..., width]`, on the input's device.

    Casting the module, as with `.half()`, changes neither its output type nor its constants. Its state dict holds the
    whole codec, and the selection, fill, normalization and marks.

    Args:
        codec: The codec that packed the rows, or the `ModelInputs` of `Fit.inputs`.
        dtype: The floating-point type of the result.
        fill: What replaces a missing value: a number, or one number per feature. None keeps NaN, or the fill that the
            `ModelInputs` has.

    Attributes:
        codec: The codec that packed the rows. It knows nothing of selection or normalization.
        inputs: The `ModelInputs` that this module computes. If `inputs.is_folded`, the result is what the codec
            `inputs.folded` decodes, with `inputs.filler` in place of NaN.
        width: The number of values in a decoded row.

    Raises:
        ConfigError: `dtype` is not a floating-point type, or `fill` has the wrong length.
    """

    def __init__(self, codec: Codec | ModelInputs, *, dtype: torch.dtype = torch.float32, fill: Any = None) -> None:
        super().__init__()
        self.dtype = device_and_dtype(None, dtype)[1] or torch.float32
        if isinstance(codec, ModelInputs):
            self._build(codec if fill is None else replace(codec, fill=fill))
        else:
            self._build(ModelInputs.of_codec(codec, fill))

    def _build(self, inputs: ModelInputs) -> None:
        self.inputs, self.codec, self.fill = inputs, inputs.codec, inputs.fill
        self.width, self.bytes_per_row, self._recipe = inputs.width, inputs.bytes_per_row, b""
        self.row_decoder, self.finisher = RowDecoder(inputs.folded), Finisher(inputs)
        self._reset_kernel()

    def _reset_kernel(self) -> None:
        self._fused = fused.GuardedDecoder(self.inputs.folded, self.inputs.filler if self.inputs.is_folded else None)

    @property
    def _device(self) -> torch.device:
        return self.row_decoder.get_buffer("order").device

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds the kernel's tables and runs its self-check again, since it may be on another machine."""
        return {name: value for name, value in super().__getstate__().items() if name != "_fused"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "inputs" not in state:  # An earlier release pickled it, with other submodules and buffers.
            device = self.get_buffer("order").device
            del self.decoders, self.order, self.flag_of, self.filler
            self._build(ModelInputs.of_codec(self.codec, self.fill))
            self.to(device)
        self._reset_kernel()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = self._device
        super()._apply(fn, recurse)
        if self._device != device:  # Frees the kernel's tables on the device that it left.
            self._reset_kernel()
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
        self.inputs.decode(packed.numpy(), values.numpy())
        return self._cast(values)

    def _decode_on_device(self, packed: torch.Tensor) -> torch.Tensor:
        if fused.is_eager(packed) and fused.runs_on(packed.device):
            values = self._decode_fused(packed.unsqueeze(0).flatten(0, -2))
            if values is not None:
                return values.view(*packed.shape[:-1], self.width)
        return self.decode_in_torch(packed)

    def _decode_fused(
        self, packed: torch.Tensor, rows: torch.Tensor | None = None, all_in_range: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """`GuardedDecoder.decode`, followed by torch operations for whatever could not be folded into the codec."""
        if self.inputs.is_folded:
            return self._fused.decode(packed, rows, self.dtype, self.decode_in_torch, all_in_range)
        values = self._fused.decode(packed, rows, torch.float32, self.row_decoder, all_in_range)
        return None if values is None else self._cast(self.finisher(values))

    def decode_in_torch(self, packed: torch.Tensor) -> torch.Tensor:
        """`forward` in torch operations only, as it runs under `torch.compile` and wherever no kernel applies."""
        self._check(packed)
        values = self.finisher(self.row_decoder(packed.unsqueeze(0).flatten(0, -2)))
        return self._cast(values.reshape(*packed.shape[:-1], self.width))

    def read(self, store: RowStore, rows: Any) -> torch.Tensor:
        """Decode rows straight from a store's shards. It equals calling this module on `store.packed(rows)`.

        Args:
            store: A store whose rows this module's codec packed.
            rows: Row numbers of any shape, a slice or a boolean mask.

        Returns:
            `[*rows.shape, width]` of `dtype`, on the CPU.

        Raises:
            PackedShapeError: The store's rows have another length.
            RowIndexError: A row is negative, out of range or not an integer.
        """
        self.codec.check_packed((store.codec.bytes_per_row,), "uint8")
        flat, shape = as_rows(rows, len(store))
        values = aligned_empty((len(flat), self.width), np.float32)
        store._gather(flat, values, self.inputs.decode_scattered)
        return self._cast(torch.from_numpy(values.reshape(*shape, self.width)))

    def _check(self, packed: torch.Tensor) -> None:
        if not isinstance(packed, torch.Tensor):
            raise PackedShapeError(f"packed rows must be a uint8 tensor, got {type(packed).__name__}")
        if packed.dtype != torch.uint8 or packed.ndim == 0 or packed.shape[-1] != self.bytes_per_row:
            self.codec.check_packed(tuple(packed.shape), str(packed.dtype).removeprefix("torch."))

    def _cast(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.dtype is torch.float32 else values.to(self.dtype)

    def finish(self, values: torch.Tensor) -> torch.Tensor:
        """Apply `fill` and `dtype` to float32 values `[..., width]` that `codec` decoded.

        Raises:
            ConfigError: The module selects or normalizes features, which it does while decoding.
        """
        if self.inputs.folded is not self.codec:
            raise ConfigError("this Dequantizer selects or normalizes while it decodes. Call it on the packed rows.")
        finished = self.finisher(values.unsqueeze(0).flatten(0, -2))
        return self._cast(finished.reshape(*values.shape[:-1], self.width))

    def unflatten(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Divide decoded rows `[..., width]` into a view `[..., *shape]` of each column, by name.

        Raises:
            ConfigError: `x` has another width, or this module was built from a bare codec.
        """
        return self.inputs.unflatten(x)

    @property
    def recipe(self) -> bytes:
        """`inputs`, serialized for `from_recipe`."""
        if not self._recipe:
            plain = self.inputs.to_plain()
            # Earlier releases read only `codec` and `fill`, so they must not find those if there is more to apply.
            is_plain = self.inputs.folded is self.codec and self.inputs.is_folded
            self._recipe = to_bytes(plain if is_plain else {"inputs": plain})
        return self._recipe

    @classmethod
    def from_recipe(cls, recipe: bytes) -> "Dequantizer":
        """Rebuild a module from the bytes of its `recipe`. The new module returns float32."""
        return cls(_load_recipe(recipe))

    def get_extra_state(self) -> torch.Tensor:
        """`recipe` as a uint8 tensor, for the state dict."""
        return torch.frombuffer(bytearray(self.recipe), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Replace the codec, selection, fill, normalization and marks with those of a state dict."""
        device = self._device
        self._build(_load_recipe(state.cpu().numpy().tobytes()))
        self.to(device)

    def extra_repr(self) -> str:
        return f"{self.codec.scheme}, {self.bytes_per_row} bytes -> {self.width} features"


def fit_dequantizer(
    fit: Fit,
    dtype: torch.dtype,
    fill: Fill,
    *,
    features: Names = None,
    normalize: Normalize = None,
    missing_marks: Marks = False,
) -> Dequantizer:
    """The `Dequantizer` of a table's fit, with a reader's arguments. `Fit.inputs` describes and checks them.

    A reader then gets `x` from `read(row_store, rows)`, and its `feature_names`, `spans` and `shapes` from `inputs`.
    """
    inputs = fit.inputs(features=features, normalize=normalize, fill=fill, missing_marks=missing_marks)
    return Dequantizer(inputs, dtype=dtype)


def _load_recipe(recipe: bytes) -> ModelInputs:
    plain = from_bytes(recipe)
    plain = plain.get("inputs", plain)
    if "features" not in plain:  # An earlier release wrote it.
        return ModelInputs.of_codec(Codec.from_plain(plain["codec"]), plain["fill"])
    return ModelInputs.from_plain(plain)


def _in_plain_memory(packed: torch.Tensor) -> bool:
    """Whether the numba kernels may read the tensor."""
    return fused.is_eager(packed) and packed.device.type == "cpu"
