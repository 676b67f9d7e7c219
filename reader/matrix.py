"""All packed rows of a table as one uint8 tensor, `[rows, bytes_per_row]`."""

from typing import Any

import numpy as np
import torch

from ..storage import RowStore
from ..storage.access.rowstore import check_rows
from ..storage.base.batches import packed_matrix


def empty_matrix(store: RowStore, **options: Any) -> torch.Tensor:
    """Room for the store's rows. The options are those of `torch.empty`."""
    return torch.empty((len(store), store.codec.bytes_per_row), dtype=torch.uint8, **options)


def load_matrix(store: RowStore, matrix: torch.Tensor) -> torch.Tensor:
    """Stream the shards into `matrix`, so that no full copy is needed on the host or in the cache."""
    table, first = store.table, 0
    for shard in store.shards if matrix.numel() else []:
        for batch in table.batches(shard, [table.entry.packed_column]):
            matrix[first : first + len(batch)] = torch.tensor(packed_matrix(batch, table.entry.packed_column))
            first += len(batch)
    return matrix


def row_addresses(matrix: torch.Tensor, rows: np.ndarray) -> np.ndarray:
    """Where each row starts in memory. Raises `RowIndexError` if one is out of range."""
    if rows.view(np.uint64).max(initial=0) >= matrix.shape[0]:  # One pass finds negative numbers too.
        check_rows(rows, len(matrix))
    return rows * matrix.shape[1] + matrix.data_ptr()
