"""The containers of chosen rows, against plain arrays of row numbers."""

import pickle

import numpy as np
import pytest

from featpack.reader.loading.selection import ListedRows, MaskedRows, pack_bits
from featpack.storage.output.manifest import Shard


def shards_of(sizes):
    return [Shard(path=str(index), rows=rows, bytes=0, checksum="", tag="") for index, rows in enumerate(sizes)]


def table_rows(selection, sizes):
    """The chosen rows, numbered through all shards again."""
    starts = np.cumsum([0, *sizes])
    numbers = [starts[int(shard.path)] + np.arange(shard.rows) for shard in selection.shards]
    rows = np.concatenate([np.zeros(0, int), *numbers])[selection.rows(np.arange(len(selection)))]
    counts = np.bincount(np.searchsorted(starts, rows, "right") - 1, minlength=len(sizes))
    assert selection.shard_rows.tolist() == counts[counts > 0].tolist()
    return rows.tolist()


def random_masks(rng, sizes):
    return [rng.random(size) < rng.choice([0, 0.001, 0.05, 0.5, 0.999, 1]) for size in sizes]


@pytest.mark.parametrize("seed", range(20))
def test_masks_and_lists_give_their_rows_and_divide(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 7, 64, 511, 512, 513, 5000], 8).tolist()
    shards, masks = shards_of(sizes), random_masks(rng, sizes)
    listed = rng.integers(sum(sizes), size=rng.choice([0, 3, 4000]))
    cases = [
        (MaskedRows.of(zip(shards, map(pack_bits, masks), strict=True)), np.flatnonzero(np.concatenate(masks))),
        (ListedRows.of(shards, listed), listed),
    ]
    for selection, rows in cases:
        assert table_rows(selection, sizes) == rows.tolist()
        assert table_rows(selection.sorted(), sizes) == sorted(rows)
        parts = [random_masks(rng, sizes) for _ in range(3)]
        bits = (pack_bits(np.stack([part[int(shard.path)] for part in parts])) for shard in selection.shards)
        for divided, part in zip(selection.divide(bits, 3), parts, strict=True):
            assert table_rows(divided, sizes) == rows[np.concatenate(part)[rows]].tolist()


def test_memory_follows_what_is_chosen():
    def size(bits, rows):
        selection = MaskedRows.of([(shards_of([rows])[0], bits)])
        return len(pickle.dumps(selection)), selection

    rows, rng = 2**22, np.random.default_rng(0)
    assert size(pack_bits(rng.random(rows) < 0.5), rows)[0] < 1.6 * rows / 8
    assert size(pack_bits(np.arange(rows) % 2**18 == 0), rows)[0] < 4000
    whole_bytes, whole = size(None, 10**10)
    assert whole_bytes < 2000 and whole.rows(np.array([10**10 - 1])).tolist() == [10**10 - 1]
    with pytest.raises(IndexError):
        whole.rows(np.array([10**10]))
