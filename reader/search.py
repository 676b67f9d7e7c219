"""Exact nearest-neighbour search over a store's decoded rows."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Protocol

import numpy as np
import torch

from ..quantization import ConfigError
from ..quantization.errors import did_you_mean
from ..quantization.kernels.nearest import METRICS, Nearest
from .tensors import whole_number

Metric = Literal["dot", "cosine", "l2"]

_CHUNK_VALUES = 2**19  # Bounds both the decoded values and the scores that one thread holds at a time.
_DEVICE_CHUNK_VALUES = 2**24
_MIN_BLOCK, _MAX_BLOCK = 16, 128  # Queries that one thread scans for at once. A vector register holds 16 scores.


class Searchable(Protocol):
    """What `topk` needs of a `FeatureStore`."""

    device: torch.device

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, rows: Any) -> torch.Tensor: ...


def topk(store: Searchable, queries: Any, k: int, metric: Metric = "dot") -> tuple[torch.Tensor, torch.Tensor]:
    """Find each query's best rows by scanning the whole store, a chunk at a time.

    Rows are ranked by float64 scores, and ties go to the lower row number. A row with a missing value scores NaN and
    ranks last. The cosine of a zero vector is 0.

    Args:
        store: The rows to search.
        queries: Finite numbers `[..., features]`, in the units of the decoded rows. They are rounded to float32.
        k: How many rows to return for each query. A store with fewer returns them all.
        metric: "dot" or "cosine", highest first, or "l2" for the Euclidean distance, lowest first.

    Returns:
        float32 scores and int64 row numbers, both `[..., min(k, rows)]`, on the store's device. They have no gradient.

    Raises:
        ConfigError: `k` or `metric` is invalid, or a query has the wrong length or a value that is not finite.
    """
    if metric not in METRICS:
        raise ConfigError(
            f"metric must be 'dot', 'cosine' or 'l2', not {metric!r}.{did_you_mean(str(metric), METRICS)}"
        )
    k, queries = min(whole_number("k", k, 1), store.shape[0]), _checked_queries(queries, store.shape[1])
    shape, flat = (*queries.shape[:-1], k), queries.unsqueeze(0).flatten(0, -2).to(store.device)
    if not math.prod(shape):
        return flat.new_empty(shape), flat.new_empty(shape, dtype=torch.int64)
    scores, rows = (_scan_on_cpu if store.device.type == "cpu" else scan_in_torch)(store, flat, k, metric)
    return scores.float().reshape(shape), rows.reshape(shape)


def _checked_queries(queries: Any, width: int) -> torch.Tensor:
    expected = f"queries must be real numbers of shape [..., {width}]"
    try:
        tensor = queries.detach() if isinstance(queries, torch.Tensor) else torch.from_numpy(np.array(queries))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{expected}, which this {type(queries).__name__} is not: {error}") from None
    if tensor.shape[-1:] != (width,) or tensor.is_complex():
        raise ConfigError(f"{expected}, not {tensor.dtype} of shape {list(tensor.shape)}")
    tensor = tensor.float()
    if not (tensor.is_meta or tensor.isfinite().all()):
        place = (~tensor.isfinite()).nonzero()[0].tolist()
        raise ConfigError(
            f"queries{place} is {tensor[tuple(place)].item()} in float32, and a query must be finite. "
            "If it is a row with a missing value, open its store with fill=."
        )
    return tensor


def _chunks(store: Searchable, rows: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The first row number and the decoded rows of each chunk."""
    rows = max(rows, 1)
    return ((start, store[start : start + rows]) for start in range(0, store.shape[0], rows))


def _scan_on_cpu(store: Searchable, queries: torch.Tensor, k: int, metric: Metric) -> tuple[torch.Tensor, torch.Tensor]:
    """Each chunk is decoded once. Blocks of queries then scan it, on as many threads as torch uses."""
    threads = torch.get_num_threads()
    size = min(_MIN_BLOCK * math.ceil(len(queries) / threads / _MIN_BLOCK), _MAX_BLOCK)
    blocks = [Nearest(block.numpy(), k, metric) for block in queries.split(size)]
    with ThreadPoolExecutor(threads, thread_name_prefix="featpack") as pool:
        each = pool.map if min(threads, len(blocks)) > 1 else map
        for _, chunk in _chunks(store, _CHUNK_VALUES // max(store.shape[1], _MAX_BLOCK)):
            list(each(Nearest.add, blocks, [chunk.float().numpy()] * len(blocks)))
    scores, rows = zip(*(block.result() for block in blocks), strict=True)
    return torch.from_numpy(np.concatenate(scores)), torch.from_numpy(np.concatenate(rows))


def scan_in_torch(
    store: Searchable, queries: torch.Tensor, k: int, metric: Metric
) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk` of queries `[queries, features]` in torch operations, for any device."""
    queries = queries.to(torch.float32 if queries.is_mps else torch.float64)  # Apple's GPUs have no float64.
    costs, rows = queries.new_empty((len(queries), 0)), queries.new_empty((len(queries), 0), dtype=torch.int64)
    for start, chunk in _chunks(store, _DEVICE_CHUNK_VALUES // max(*queries.shape)):
        numbers = torch.arange(start, start + len(chunk), device=chunk.device).expand(len(queries), -1)
        # The stable sort keeps tied rows in order, and puts NaN last. On CUDA, only one with no sign bit goes there.
        costs = torch.cat([costs, _costs(queries, chunk.to(queries.dtype), metric)], dim=1)
        costs, order = costs.masked_fill_(costs.isnan(), torch.nan).sort(dim=1, stable=True)
        costs, rows = costs[:, :k], torch.cat([rows, numbers], dim=1).gather(1, order[:, :k])
    return costs if metric == "l2" else -costs, rows


def _costs(queries: torch.Tensor, x: torch.Tensor, metric: Metric) -> torch.Tensor:
    """`[queries, rows]`, where lower is better."""
    if metric == "l2":
        return torch.cdist(queries, x, compute_mode="donot_use_mm_for_euclid_dist")
    products = queries @ x.T
    if metric == "dot":
        return -products
    norms = queries.norm(dim=1, keepdim=True) * x.norm(dim=1)
    return -products / norms.masked_fill_(norms == 0, 1)
