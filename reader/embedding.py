"""Frozen embedding layers whose table stays packed."""

import numbers
import uuid
from collections.abc import Callable
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.nn import functional

from ..quantization import ConfigError
from ..quantization.inputs.bag_pooling import pool_bags
from ..quantization.kernels.arrays import aligned_empty
from ..quantization.kernels.bags import MODES, locate_bags
from ..storage import RowIndexError
from ..storage.access.rowstore import check_rows
from .dequantizer import Dequantizer
from .forms import Constants
from .fused import is_eager
from .matrix import load_matrix, row_addresses
from .store import FeatureStore
from .threads import in_threads

Mode = Literal["sum", "mean", "max"]

_INDEX_TYPES = (torch.int64, torch.int32)
# An operator takes only tensors and numbers, so it finds its layer by a key. A number would be compiled into the graph.
_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # New in torch 2.7.


class _PackedLayer(Constants):
    """The packed table and its decoder.

    `packed` is neither a parameter, which optimizers and initializers expect to be floats, nor a buffer, which
    DistributedDataParallel would broadcast at every step.
    """

    def __init__(self, store: FeatureStore, padding_idx: int | None) -> None:
        super().__init__()
        if not isinstance(store, FeatureStore):
            raise ConfigError(f"store must be a FeatureStore, not {type(store).__name__}. Pass FeatureStore(folder).")
        self.num_embeddings, self.embedding_dim = store.shape
        self.padding_idx = None if padding_idx is None else _checked_padding(padding_idx, len(store))
        self.dtype, self.dequantizer = store.dtype, Dequantizer(store.inputs).to(store.device)
        matrix = store._matrix
        if matrix is None:
            matrix = load_matrix(store._rows, _host_table(len(store), store.codec.bytes_per_row))
        self.packed = matrix
        self._register()

    def _register(self) -> None:
        key = uuid.uuid4().int >> 65
        _layers[key] = self
        self._key = [torch.tensor(key, device="cpu")]  # In a list, it stays on the CPU when the layer moves.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(self.packed.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}packed"] = self.packed

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Replace the table and its decoder together. The old table is not written to, since a store may share it."""
        names = f"{prefix}packed", f"{prefix}dequantizer._extra_state"
        packed, recipe = state.pop(names[0], None), state.get(names[1])
        if (packed is None) != (recipe is None):
            raise ConfigError(f"the state dict has only one of {names[0]!r} and {names[1]!r}. Load both or neither.")
        if packed is None or recipe is None:
            missing.append(names[0])
        else:
            dequantizer = Dequantizer.from_recipe(recipe.cpu().numpy().tobytes())
            dequantizer._check(packed)
            if (shape := [*packed.shape[:-1], dequantizer.width]) != [self.num_embeddings, self.embedding_dim]:
                raise ConfigError(
                    f"{names[0]!r} in the state dict decodes to {shape}, and this layer's table is "
                    f"{[self.num_embeddings, self.embedding_dim]}. Build the layer from a store of the same shape."
                )
            if not metadata.get("assign_to_params_buffers"):
                table = _host_table(*packed.shape) if self.packed.is_cpu else self.packed.new_empty(packed.shape)
                packed = table.copy_(packed)
            self.packed, self.dequantizer = packed.contiguous(), dequantizer.to(packed.device)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _check_indices(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _INDEX_TYPES or tensor.is_nested:
            raise RowIndexError(f"{name} must be a dense int64 or int32 tensor, not {_describe(tensor)}")
        self._check_device(name, tensor)

    def _check_device(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device != self.packed.device:
            raise ConfigError(
                f"{name} is on {tensor.device}, and the layer on {self.packed.device}. Move one with .to()."
            )

    def _decode(self, rows: torch.Tensor) -> torch.Tensor:
        """float32 `[rows, embedding_dim]`."""
        if _calls_operators(rows):
            return torch.ops.featpack.embedding(self._key[0], self.packed, rows, self.embedding_dim)
        if rows.is_cpu and is_eager(rows):
            return self._decode_on_cpu(self.packed, rows)
        return self.dequantizer(functional.embedding(rows, self.packed))

    def _decode_on_cpu(self, packed: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        self.dequantizer._check(packed)
        packed, inputs = packed.contiguous(), self.dequantizer.inputs
        out = aligned_empty((len(rows), inputs.width), np.float32)
        in_threads(inputs.decode_scattered, row_addresses(packed, rows.long().numpy()), out, torch.get_num_threads())
        return torch.from_numpy(out)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class PackedEmbedding(_PackedLayer):
    """A stand-in for `torch.nn.Embedding.from_pretrained(store[:])` that keeps the rows packed.

    It loads the packed rows into memory, or shares those of a store that is loaded. It follows `.to()` for devices and
    floating-point types. Its state dict holds the packed rows and how to decode them.

    Args:
        store: The table. Its `dtype`, `fill`, `features` and `normalize` apply.
        padding_idx: As in a pretrained torch layer, this row is returned as it is stored, not as zeros.

    Attributes:
        num_embeddings: The number of rows.
        embedding_dim: The number of values in a decoded row.
        dtype: The floating-point type of the result.
        packed: uint8 `[num_embeddings, bytes_per_row]`.
        dequantizer: The module that decodes `packed` to float32.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(self, store: FeatureStore, padding_idx: int | None = None) -> None:
        super().__init__(store, padding_idx)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Decode rows by position. `store.rows_of` gives the positions of ids.

        Args:
            input: int64 or int32 row numbers of any shape, on the layer's device.

        Returns:
            `[*input.shape, embedding_dim]` of `dtype`.

        Raises:
            RowIndexError: `input` is not an integer tensor or, on the CPU, a row is out of range.
            ConfigError: `input` is on another device.
        """
        self._check_indices("input", input)
        return self._decode(input.reshape(-1)).reshape(*input.shape, self.embedding_dim).to(self.dtype)


class PackedEmbeddingBag(_PackedLayer):
    """A stand-in for `torch.nn.EmbeddingBag.from_pretrained(store[:])` that keeps the rows packed.

    It loads, moves and saves its table as `PackedEmbedding` does, and has the same attributes. Rows are pooled in
    float32. An empty bag gives zeros, and a missing value that the store does not fill makes its feature NaN.

    Args:
        store: The table. Its `dtype`, `fill`, `features` and `normalize` apply to each row before it is pooled.
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` ends with the length of `input`, as in the CSR format.
        padding_idx: A row that is left out of every bag, and out of the count for a mean.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(
        self,
        store: FeatureStore,
        mode: Mode = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        if mode not in MODES:
            raise ConfigError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(store, padding_idx)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Pool bags of rows.

        Args:
            input: int64 or int32 row numbers: `[bags, length]`, or `[entries]` with `offsets`.
            offsets: Where each bag starts in a 1-D `input`, ascending from 0.
            per_sample_weights: For the mode "sum", floats in the shape of `input` to multiply the rows by. They get a
                gradient if they require one.

        Returns:
            `[bags, embedding_dim]` of `dtype`.

        Raises:
            RowIndexError: `input` or `offsets` is not an integer tensor or, on the CPU, a row is out of range.
            ConfigError: The arguments' shapes or devices do not fit or, on the CPU, the offsets are out of order.
        """
        self._check_indices("input", input)
        rows, starts = input.reshape(-1), self._starts(input, offsets)
        weights = None if per_sample_weights is None else self._flat_weights(input, per_sample_weights)
        needs_gradient = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        is_on_host = rows.is_cpu and is_eager(rows) and is_eager(starts) and (weights is None or is_eager(weights))
        if _calls_operators(rows) and not needs_gradient:
            out = torch.ops.featpack.embedding_bag(self._key[0], self.packed, rows, starts, weights, self.embedding_dim)
        elif is_on_host and not needs_gradient:
            out = self._pool_on_cpu(self.packed, rows, starts, weights)
        else:
            if is_on_host:
                _check_starts(starts.numpy(), len(rows))
            out = self._pool_in_torch(rows, starts, weights)
        return out if self.dtype is torch.float32 else out.to(self.dtype)

    def _starts(self, rows: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
        """int64 `[bags + 1]`: where each bag starts among the flattened rows, and where the last one stops."""
        if rows.ndim == 2 and offsets is None:
            return torch.arange(rows.shape[0] + 1, device=rows.device) * rows.shape[1]
        if rows.ndim != 1 or offsets is None:
            raise ConfigError(
                "input must be [bags, length] without offsets, or [entries] with them. "
                f"It is {list(rows.shape)} {'without' if offsets is None else 'with'} offsets."
            )
        self._check_indices("offsets", offsets)
        if offsets.ndim != 1 or (self.include_last_offset and offsets.shape[0] == 0):
            raise ConfigError(f"offsets must be [bags{' + 1' * self.include_last_offset}], not {list(offsets.shape)}")
        starts = offsets.long()
        return starts if self.include_last_offset else torch.cat([starts, starts.new_full((1,), rows.shape[0])])

    def _flat_weights(self, rows: torch.Tensor, weights: Any) -> torch.Tensor:
        if self.mode != "sum":
            raise ConfigError(f"per_sample_weights need mode='sum', as in torch. This layer has mode={self.mode!r}.")
        if not (isinstance(weights, torch.Tensor) and weights.is_floating_point() and weights.shape == rows.shape):
            raise ConfigError(
                f"per_sample_weights must be floats of shape {list(rows.shape)}, not {_describe(weights)}"
            )
        self._check_device("per_sample_weights", weights)
        return weights.reshape(-1).float()

    def _pool_on_cpu(
        self, packed: torch.Tensor, rows: torch.Tensor, starts: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        table, inputs = packed.contiguous().numpy(), self.dequantizer.inputs
        factors = None if weights is None else weights.numpy(force=True)
        bags = locate_bags(table, rows.numpy(), starts.numpy(), factors, self.padding_idx)
        if bags is None:
            check_rows(rows.numpy(), len(table))
            _check_starts(starts.numpy(), len(rows))
        assert bags is not None

        def pool(bounds: np.ndarray, out: np.ndarray) -> None:
            pool_bags(inputs, table, bags._replace(bounds=bounds), self.mode, out)

        out = aligned_empty((len(bags.bounds), inputs.width), np.float32)
        in_threads(pool, bags.bounds, out, torch.get_num_threads())
        return torch.from_numpy(out)

    def _pool_in_torch(self, rows: torch.Tensor, starts: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """Decode every entry, and pool those as the rows of a small table."""
        values, entries = self._decode(rows), torch.arange(rows.shape[0], device=rows.device)

        def pool(table: torch.Tensor, mode: str, weights: torch.Tensor | None = None) -> torch.Tensor:
            return functional.embedding_bag(entries, table, starts[:-1], mode=mode, per_sample_weights=weights)

        if self.padding_idx is None:
            out = pool(values, self.mode, weights)
        else:  # torch cannot export its own `padding_idx` to ONNX.
            is_padding = rows == self.padding_idx
            counts, is_max = pool((~is_padding)[:, None].float(), "sum"), self.mode == "max"
            values = values.masked_fill(is_padding[:, None], -torch.inf if is_max else 0)
            out = pool(
                values, "max" if is_max else "sum", None if weights is None else weights.masked_fill(is_padding, 0)
            )
            out = out / counts.clamp(min=1) if self.mode == "mean" else out.masked_fill(counts == 0, 0)
        if self.mode != "max":
            return out
        # torch's maximum keeps a NaN only if it comes first in its bag.
        return out.masked_fill(pool(values.isnan().float(), "max") > 0, torch.nan)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _calls_operators(rows: torch.Tensor) -> bool:
    """Whether `torch.compile` is tracing for the CPU. An exported program must do without this process's layers."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting() and rows.is_cpu


@torch.library.custom_op("featpack::embedding", mutates_args=(), device_types="cpu")
def _embedding(key: torch.Tensor, packed: torch.Tensor, rows: torch.Tensor, width: int) -> torch.Tensor:
    return _layers[int(key)]._decode_on_cpu(packed, rows)


@torch.library.custom_op("featpack::embedding_bag", mutates_args=(), device_types="cpu")
def _embedding_bag(
    key: torch.Tensor,
    packed: torch.Tensor,
    rows: torch.Tensor,
    starts: torch.Tensor,
    weights: torch.Tensor | None,
    width: int,
) -> torch.Tensor:
    return _layers[int(key)]._pool_on_cpu(packed, rows, starts, weights)


@_embedding.register_fake
def _(key: Any, packed: Any, rows: torch.Tensor, width: int) -> torch.Tensor:
    return rows.new_empty((rows.shape[0], width), dtype=torch.float32)


@_embedding_bag.register_fake
def _(key: Any, packed: Any, rows: Any, starts: torch.Tensor, weights: Any, width: int) -> torch.Tensor:
    return starts.new_empty((starts.shape[0] - 1, width), dtype=torch.float32)


def _host_table(rows: int, row_bytes: int) -> torch.Tensor:
    """NumPy asks Linux for huge pages, which torch does not. They speed up reads of random rows."""
    return torch.from_numpy(aligned_empty((rows, row_bytes), np.uint8))


def _checked_padding(padding_idx: Any, rows: int) -> int:
    if (
        isinstance(padding_idx, bool)
        or not isinstance(padding_idx, numbers.Integral)
        or not -rows <= int(padding_idx) < rows
    ):
        raise ConfigError(f"padding_idx must be a row number from {-rows:,} to {rows - 1:,}, not {padding_idx!r}")
    return int(padding_idx) % rows


def _check_starts(starts: np.ndarray, entries: int) -> None:
    if starts[0] != 0:
        raise ConfigError(f"offsets must start at 0, with one for each bag. The first bag starts at {starts[0]:,}.")
    for bag in np.flatnonzero(starts > entries)[:1]:
        raise ConfigError(f"offsets[{bag}] is {starts[bag]:,}, beyond the {entries:,} entries of input")
    for bag in np.flatnonzero(starts[:-1] > starts[1:])[:1]:
        raise ConfigError(f"offsets must ascend, but offsets[{bag + 1}] is {starts[bag + 1]:,} after {starts[bag]:,}")
    if starts[-1] != entries:
        raise ConfigError(
            f"with include_last_offset, offsets must end at the {entries:,} entries, not at {starts[-1]:,}"
        )


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return "a nested tensor" if value.is_nested else f"{value.dtype} of shape {list(value.shape)}"
