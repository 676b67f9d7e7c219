"""`stream="shards"`, and a cache with a size."""

import itertools
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import Output, RowStore
from featpack.storage.access import mapping
from support.jobs import pack
from support.training import ids_of, pack_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SHARDS, ROWS = 40, 8000
ALL = list(range(1000, 1000 + ROWS))


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return pack_numbered(tmp_path_factory.mktemp("whole"), ROWS, format="parquet", num_shards=SHARDS)


@pytest.fixture
def output(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Returns how often any process has copied each shard."""
    log, copy = tmp_path / "copies", mapping._copy

    def logged(table, shard, path):
        with log.open("a") as file:
            file.write(f"{shard.path}\n")
        copy(table, shard, path)

    monkeypatch.setattr(mapping, "_copy", logged)
    return lambda: Counter(log.read_text().split())


def dataset_of(output, **options):
    """Its buffer holds about three shards."""
    table = Output(output).table()
    size = sum(mapping.mapped_bytes(table, shard) for shard in table.entry.shards)
    return PackedDataset(output, 50, stream="shards", buffer_bytes=3 * size // SHARDS, **options)


def cached_bytes(output):
    return sum(path.stat().st_size for path in output.glob(".cache/*.shard"))


def limit_cache(output, monkeypatch, shards):
    FeatureStore(output)[0]
    size = int((shards + 0.5) * cached_bytes(output))
    monkeypatch.setenv("FEATPACK_CACHE_SIZE", str(size))
    return size


@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_copy_each_shard_about_once_through_a_cache_of_a_quarter(output, copies, monkeypatch, shuffle):
    size = limit_cache(output, monkeypatch, SHARDS // 4)
    seen = ids_of(DataLoader(dataset_of(output, shuffle=shuffle), batch_size=None, num_workers=3))
    assert sorted(flat(seen)) == ALL and (flat(seen) != ALL) == shuffle
    assert len(copies()) == SHARDS and copies().total() <= 1.1 * SHARDS
    assert size / 2 < cached_bytes(output) <= size
    assert seen == ids_of(dataset_of(output, shuffle=shuffle))


def test_a_rank_copies_only_its_share_and_keeps_few_shards_mapped(output, copies):
    first, *others = (dataset_of(output, rank=rank, world_size=3, remainder="exact") for rank in range(3))
    seen = flat(ids_of(first))
    assert copies().total() <= SHARDS // 3 + 2 and len(first._store._map._mapped) <= 5
    assert sorted(seen + flat(flat(map(ids_of, others)))) == ALL


def test_batches_mix_a_buffers_shards_and_epochs_differ(output):
    dataset = dataset_of(output)
    first = ids_of(dataset)
    assert np.median([len({(row - 1000) * SHARDS // ROWS for row in batch}) for batch in first]) >= 3
    dataset.set_epoch(1)
    assert len(set(first[0]) & set(ids_of(dataset)[0])) < 10


def test_it_resumes_only_from_a_state_of_the_same_order(output):
    dataset, resumed = dataset_of(output), dataset_of(output)
    resumed.load_state_dict(dataset.state_dict(taken=17))
    assert ids_of(DataLoader(resumed, batch_size=None, num_workers=2)) == ids_of(dataset)[17:]
    with pytest.raises(ConfigError, match="whole_shards"):  # Both buffers hold the whole epoch.
        PackedDataset(output, stream="shards").load_state_dict(PackedDataset(output, stream=True).state_dict())
    released = PackedDataset(output).state_dict()
    del released["whole_shards"]
    PackedDataset(output).load_state_dict(released)


def test_a_store_reads_any_rows_through_a_small_cache(output, monkeypatch):
    size, rows = limit_cache(output, monkeypatch, 2), np.random.default_rng(0).integers(0, ROWS, 300)
    (foreign := output / ".cache/mine.shard").touch()
    store = FeatureStore(output)
    assert store[rows][:, 0].tolist() == store.column("id", rows).tolist() == (1000 + rows).tolist()
    assert cached_bytes(output) <= size and foreign.exists()
    assert len(store._rows._map._mapped) < SHARDS // 4


def test_a_copy_that_is_evicted_before_it_is_mapped_is_made_again(output, copies, monkeypatch):
    cached_file = mapping.cached_file

    def evicted_once(*arguments):
        path = cached_file(*arguments)
        if copies().total() == 1:
            path.unlink()
        return path

    monkeypatch.setattr(mapping, "cached_file", evicted_once)
    assert FeatureStore(output)[5][0] == 1005 and copies().total() == 2


def test_bad_settings_are_named(output, monkeypatch):
    with pytest.raises(ConfigError, match="stream must be True, False, 'shards' or None, not 'shard'"):
        PackedDataset(output, stream="shard")
    monkeypatch.setenv("FEATPACK_CACHE_SIZE", "plenty")
    with pytest.raises(ConfigError, match=r"FEATPACK_CACHE_SIZE must be a size such as .* not 'plenty'"):
        FeatureStore(output)


def test_the_limits_count_a_compressed_shards_copy(tmp_path, monkeypatch):
    table = {"a": np.arange(4000.0), "text": ["the same long text " * 20] * 4000}
    pack(tmp_path, table, [400] * 10, format="parquet", num_shards=10)
    monkeypatch.setenv("FEATPACK_CACHE_SIZE", "700kB")  # Four copies, but many times all the shards.
    store = RowStore(tmp_path / "out")
    store.decode(slice(None))
    assert 0 < sum(shard.memory.size for shard in store._map._mapped.values()) <= 700_000
    with pytest.warns(UserWarning, match="FEATPACK_CACHE_SIZE is below .* lower buffer_bytes"):
        PackedDataset(tmp_path / "out", 50, shuffle=True, stream="shards")
    with warnings.catch_warnings(action="error"):
        dataset = PackedDataset(tmp_path / "out", 50, shuffle=True, stream="shards", buffer_bytes=300_000)
    assert dataset.state_dict()["buffered_steps"] * 50 < 800
