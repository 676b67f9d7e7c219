"""What a streamed epoch reads and keeps on disk, and a cache with a size."""

import errno
import gc
import itertools
import mmap
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import Output, RowStore
from featpack.storage.access import mapping, streamed_store
from support.data import vectors
from support.jobs import pack
from support.page_cache import disk_reads, evict
from support.training import ids_of, pack_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SHARDS, ROWS = 64, 12_800
ALL = list(range(1000, 1000 + ROWS))


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return pack_numbered(tmp_path_factory.mktemp("streaming"), ROWS, format="parquet", num_shards=SHARDS)


@pytest.fixture
def output(original, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path / "cache"))
    table = Output(original).table()
    monkeypatch.setattr(streamed_store, "_MIN_IDLE_BYTES", 6 * mapping.mapped_bytes(table, table.entry.shards[0]))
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
    """Its buffer holds about one shard, so a group has about eight."""
    table = Output(output).table()
    size = sum(mapping.mapped_bytes(table, shard) for shard in table.entry.shards)
    return PackedDataset(output, 50, buffer_bytes=size // SHARDS + 100, **options)


def cached_bytes(output):
    return sum(path.stat().st_size for path in output.glob(".cache/*.shard"))


def streamed_copies(output):
    return len(list(output.parent.glob("cache/*/streamed/*.shard")))


def limit_cache(output, monkeypatch, shards):
    FeatureStore(output)[0]
    size = int((shards + 0.5) * cached_bytes(output))
    monkeypatch.setenv("FEATPACK_CACHE_SIZE", str(size))
    return size


@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_copy_each_shard_about_once_and_keep_few_copies(output, copies, shuffle):
    dataset, seen, kept = dataset_of(output, shuffle=shuffle), [], []
    for batch in DataLoader(dataset, batch_size=None, num_workers=3):
        seen += ids_of([batch])
        kept.append(streamed_copies(output))
    assert sorted(flat(seen)) == ALL and (flat(seen) != ALL) == shuffle
    assert len(copies()) == SHARDS and copies().total() <= 1.1 * SHARDS
    assert 0 < max(kept) <= SHARDS // 2
    assert seen == ids_of(dataset)
    del dataset
    gc.collect()
    assert streamed_copies(output) == cached_bytes(output) == 0


@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_copy_each_shard_about_once_through_a_cache_with_a_size(output, copies, monkeypatch, shuffle):
    size = limit_cache(output, monkeypatch, 20)
    seen = ids_of(DataLoader(dataset_of(output, shuffle=shuffle), batch_size=None, num_workers=3))
    assert sorted(flat(seen)) == ALL
    assert len(copies()) == SHARDS and copies().total() <= 1.1 * SHARDS
    assert size / 2 < cached_bytes(output) <= size and not streamed_copies(output)


def test_a_rank_copies_only_its_share(output, copies):
    first, *others = (dataset_of(output, rank=rank, world_size=3, remainder="exact") for rank in range(3))
    seen = flat(ids_of(first))
    assert copies().total() <= SHARDS // 3 + 2
    assert sorted(seen + flat(flat(map(ids_of, others)))) == ALL


def test_ranks_on_one_machine_keep_each_others_copies(output, copies):
    steps = zip(*(dataset_of(output, rank=rank, world_size=4) for rank in range(4)), strict=True)
    assert sorted(flat(flat(map(ids_of, steps)))) == ALL and copies().total() <= SHARDS + 3


def test_a_stream_that_ends_leaves_the_copies_that_another_has_mapped(output):
    running, ended = iter(dataset_of(output)), dataset_of(output, seed=1)
    next(running)
    mapped = streamed_copies(output)
    ids_of(ended)
    assert streamed_copies(output) > mapped > 0
    del ended
    gc.collect()
    assert streamed_copies(output) == mapped


def test_a_table_of_one_group_is_copied_once_for_all_epochs(output, copies):
    dataset = PackedDataset(output)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert sorted(flat(ids_of(dataset))) == ALL
    assert copies().total() == SHARDS


def test_a_window_of_a_local_table_reads_little_more_than_its_own_rows(tmp_path):
    rows, row_bytes = 2**19, 64
    pack(tmp_path, {"v": vectors(np.zeros((rows, row_bytes // 4), np.float32))}, raw=["v"], num_shards=8)

    def pages(stream):
        dataset = PackedDataset(tmp_path / "out", 4096, stream=stream, buffer_bytes=rows * row_bytes // 4)
        next(iter(dataset))  # Loads the kernels.
        dataset = PackedDataset(tmp_path / "out", 4096, stream=stream, buffer_bytes=rows * row_bytes // 4)
        gc.collect()
        evict(tmp_path / "out")
        with disk_reads() as reads:
            list(itertools.islice(dataset, len(dataset) // 5))
        return reads.pages * mmap.PAGESIZE / (rows * row_bytes)

    assert 0.2 < pages(True) < 0.35 and pages(False) > 0.9


def test_batches_mix_a_groups_shards_and_epochs_differ(output):
    dataset = dataset_of(output)
    first = ids_of(dataset)
    assert np.median([len({(row - 1000) * SHARDS // ROWS for row in batch}) for batch in first]) >= 7
    dataset.set_epoch(1)
    assert len(set(first[0]) & set(ids_of(dataset)[0])) < 10


def released_state(dataset, **changes):
    """The keys that the first release saved."""
    keys = "epoch step rows fit_id batch_size shuffle seed remainder world_size buffered_steps shard_sizes"
    return {key: dataset.state_dict()[key] for key in keys.split()} | changes


@pytest.mark.parametrize("options", [{"stream": False}, {"shuffle": False}])
def test_a_released_state_resumes_where_the_order_is_the_same(output, options):
    dataset = dataset_of(output, **options)
    expected = ids_of(dataset)
    dataset.load_state_dict(released_state(dataset, step=17, buffered_steps=None, shard_sizes=None))
    assert ids_of(dataset) == expected[17:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_released_state_of_a_shuffled_stream_finishes_its_epoch_in_that_order(tmp_path, workers):
    """The rows and the state are what commit 7ed7ed6 gives."""
    rows = [33, 42, 55, 36, 14, 0, 26, 8, 5, 43, 10, 69, 23, 32, 29, 37, 1, 12, 27, 16, 48, 40, 22, 30, 65, 31, 60]
    rest = [1000 + row for row in rows]
    output = pack_numbered(tmp_path, 70, [20, 0, 9, 30, 11])
    options = {"batch_size": 4, "seed": 5, "stream": True, "buffer_bytes": 1500, "rank": 1, "world_size": 2}
    dataset, restarted, fresh = (PackedDataset(output, **options) for _ in range(3))
    state = released_state(dataset, epoch=3, step=2, buffered_steps=1, shard_sizes="074dc7a21881795b")

    def epoch(data):
        return flat(ids_of(DataLoader(data, batch_size=None, num_workers=workers)))

    dataset.load_state_dict(state)
    assert epoch(dataset) == rest
    restarted.load_state_dict(dataset.state_dict(taken=3))
    assert epoch(restarted) == rest[12:]
    dataset.set_epoch(4)
    fresh.set_epoch(4)
    assert epoch(dataset) == epoch(fresh)
    with pytest.raises(ConfigError, match="seed=9"):
        dataset.load_state_dict(state | {"seed": 9})


def test_a_cache_that_cannot_be_written_is_named(output, monkeypatch):
    def full(table, shard, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mapping, "_copy", full)
    with pytest.raises(ConfigError, match=r"cannot write to the cache .*streamed \(No space.* FEATPACK_CACHE_SIZE"):
        ids_of(dataset_of(output))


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
    with pytest.raises(ConfigError, match="stream must be True, False or None, not 'no'"):
        PackedDataset(output, stream="no")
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
        list(PackedDataset(tmp_path / "out", 50))
    with warnings.catch_warnings(action="error"):
        list(PackedDataset(tmp_path / "out", 50, buffer_bytes=30_000))
    assert PackedDataset(tmp_path / "out", 50, buffer_bytes=300_000).state_dict()["buffered_steps"] * 50 < 800
