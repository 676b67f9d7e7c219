"""The work of reading grows in proportion to the shards."""

import numpy as np
import pytest

from featpack.reader import PackedDataset
from featpack.storage import RowStore
from featpack.storage.access.mapping import ShardMap
from featpack.storage.access.view import View
from support.jobs import pack

SHARDS, ROWS = 100, 200


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    store = pack(folder, {"id": np.arange(ROWS), "v": np.arange(float(ROWS))}, id="id", num_shards=SHARDS)
    assert len(store.shards) == SHARDS
    return folder / "out"


@pytest.fixture
def view_sizes(monkeypatch):
    """The number of shards in each view that is built."""
    sizes, build = [], View.__init__

    def counted(self, shards, *arguments):
        sizes.append(len(shards))
        build(self, shards, *arguments)

    monkeypatch.setattr(View, "__init__", counted)
    return sizes


def by_column(output):
    return RowStore(output).take(["id"])["id"].to_pylist()


def by_row(output):
    store = RowStore(output)
    return [store.decode(row)[0] for row in range(ROWS)]


def by_batch(output):
    return [batch["id"].item() for batch in PackedDataset(output, 1, shuffle=False, buffer_bytes=1)]


@pytest.mark.parametrize("walk", [by_column, by_row, by_batch])
def test_a_walk_is_linear_in_the_shards(output, view_sizes, walk):
    assert walk(output) == list(range(ROWS))
    assert sum(view_sizes) <= 10 * SHARDS


def test_gathers_soon_need_no_new_view_and_map_each_shard_once(output, view_sizes, monkeypatch):
    mapped, map_shard = [], ShardMap._map
    monkeypatch.setattr(ShardMap, "_map", lambda self, index: mapped.append(index) or map_shard(self, index))
    store = RowStore(output)
    for _ in range(3):
        view_sizes.clear()
        for row in np.random.default_rng(0).permutation(ROWS):
            assert store.decode(row)[0] == row
    assert not view_sizes and sorted(mapped) == list(range(SHARDS))


def test_rows_are_right_while_shards_are_released(output):
    store, rng = RowStore(output, max_mapped=5), np.random.default_rng(0)
    for size in rng.integers(1, 12, 200):
        rows = rng.integers(0, 24, size)
        assert store.decode(rows)[:, 0].tolist() == store.take(["id"], rows)["id"].to_pylist() == rows.tolist()
        assert len(store._map._mapped.keys() | store._map.view.shards.keys()) <= 5
