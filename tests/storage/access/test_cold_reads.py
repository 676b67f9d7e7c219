"""What reading costs when the shards are not in the page cache."""

import gc
import itertools
import mmap
import shutil

import numpy as np
import pyarrow as pa
import pytest

from featpack.reader import PackedDataset
from featpack.storage import RowIndexError, RowStore
from featpack.storage.access import arrow_pages, paging, readahead, take
from support.data import vectors
from support.jobs import pack
from support.page_cache import disk_reads, evict, join_prefetches

ROWS, WIDTH, NOTE_BYTES = 200_000, 64, 100
ROWS_PER_PAGE = mmap.PAGESIZE // (4 * WIDTH)
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Every feature is the row's number. Each kernel is loaded, so that the tests count only reads of shards."""
    folder, numbers = tmp_path_factory.mktemp("cold"), np.arange(ROWS)
    columns = {
        "id": numbers,
        "v": vectors(np.repeat(numbers.astype(np.float32)[:, None], WIDTH, axis=1)),
        "note": [str(row).zfill(NOTE_BYTES) for row in numbers],
    }
    pack(folder, columns, id="id", raw=["v"], num_shards=2)
    evict(folder / "out")
    list(itertools.islice(PackedDataset(folder / "out"), 2))
    RowStore(folder / "out").packed([0])
    join_prefetches()
    return folder / "out"


@pytest.fixture
def output(original):
    gc.collect()
    evict(original)
    return original


def opened(output):
    store = RowStore(output)
    store.decode([0, ROWS - 1])
    return store


@pytest.mark.parametrize("count", [1, 20, 1000])
def test_a_gather_reads_only_its_rows_pages_and_waits_for_few(output, count):
    store, rows = opened(output), RNG.choice(ROWS, count)
    with disk_reads() as reads:
        assert np.array_equal(store.decode(rows)[:, -1], rows)
    assert reads.pages <= 1.2 * count + 1
    assert reads.waits <= 10 + count // 4


def test_every_page_of_a_gather_is_requested_before_it_is_read(output, monkeypatch):
    store, rows, read = opened(output), RNG.choice(ROWS, 1000), []

    def decode(addresses, out, decode=store.codec.decode_scattered):
        with disk_reads() as reads:
            decode(addresses, out)
        read.append(reads.pages)

    with disk_reads() as reads:
        store._gather(rows, np.empty((len(rows), WIDTH), np.float32), decode)
    assert read == [0] and reads.pages > 800


def test_mapping_reads_only_the_headers_of_the_batches(output):
    store = RowStore(output)
    with disk_reads() as reads:
        store.decode([0, ROWS - 1])
    batches = len(store._map.view.batches)
    assert batches <= reads.pages <= 4 * batches + 10  # Arrow also checks the first and last offset of the strings.


def test_a_warm_gather_requests_nothing(output, monkeypatch):
    store, rows, requests = opened(output), RNG.choice(ROWS, 1000), []
    monkeypatch.setattr(readahead, "request_pages", lambda addresses, size: requests.append(len(addresses)))
    for _ in range(20):
        store.decode(rows)
    assert requests in ([1000], [1000, 1000])  # The first gather's faults may count against one more.


@pytest.mark.parametrize("batch", [1, 100, 40_000])
def test_a_scan_is_read_ahead_and_a_later_gather_is_not(output, batch):
    store, scanned = opened(output), 40_000 if batch < 1000 else 80_000
    with disk_reads() as reads:
        for start in range(0, scanned, batch):
            assert store.decode(slice(start, start + batch))[-1, 0] == start + batch - 1
    assert reads.waits < scanned // ROWS_PER_PAGE // 10
    with disk_reads() as reads:
        store.decode(RNG.integers(scanned, ROWS, 1000))
    assert reads.pages < 2000


def test_a_gather_larger_than_one_request(output, monkeypatch):
    monkeypatch.setattr(paging, "_MAX_UNREAD_BYTES", 100 * mmap.PAGESIZE)
    store, rows, requests = opened(output), RNG.choice(ROWS, 1000), []
    monkeypatch.setattr(readahead, "request_pages", lambda addresses, size: requests.append(len(addresses)))
    assert np.array_equal(store.decode(rows)[:, 0], rows)
    assert max(requests) <= 100 and sum(requests) > 900
    taken = store.take(["note", "id"], rows).to_pydict()
    assert list(map(int, taken["note"])) == taken["id"] == rows.tolist()


def test_a_whole_column_is_requested_and_the_packed_rows_are_not(output):
    store = opened(output)
    with disk_reads() as reads:
        assert np.array_equal(store.take(["id"])["id"], np.arange(ROWS))
    pages = 8 * ROWS // mmap.PAGESIZE
    assert 0.9 * pages < reads.pages < 1.2 * pages and reads.waits < pages // 4


def test_a_gather_of_a_column_of_numbers_waits_for_few_pages(output):
    store, rows = opened(output), RNG.choice(ROWS, 300)
    with disk_reads() as reads:
        assert np.array_equal(store.take(["id"], rows)["id"], rows)
    assert 150 < reads.pages <= 300 and reads.waits < 60


def test_a_gather_of_strings_requests_nearly_all_of_its_pages(output, monkeypatch):
    store, rows, requested = opened(output), RNG.choice(ROWS, 2000), []
    for batch in store._map.view.batches:  # As if it had been validated, and then evicted.
        batch._checked.add("note")

    def request_values(parts):
        with disk_reads() as reads:
            arrow_pages.request_values(parts)
        requested.append(reads.pages)

    monkeypatch.setattr(take, "request_values", request_values)
    with disk_reads() as reads:
        assert list(map(int, store.take(["note"], rows)["note"].to_pylist())) == rows.tolist()
    assert 1500 < reads.pages < 2500 and sum(requested) > 0.8 * reads.pages


def test_prefetched_rows_need_no_more_reads(output):
    store, rows = RowStore(output), RNG.choice(ROWS, 1000)
    store.prefetch(rows)
    join_prefetches()
    with disk_reads() as reads:
        assert np.array_equal(store.decode(rows)[:, 0], rows)
    assert reads.pages < 200
    with pytest.raises(RowIndexError, match="out of range"):
        store.prefetch([ROWS])


def test_a_dataset_reads_the_next_batches_while_one_is_in_use(output):
    batches = iter(PackedDataset(output, 1024, columns=["id"]))
    with disk_reads() as first:
        next(batches)
    with disk_reads() as following:
        for batch in itertools.islice(batches, 3):
            assert np.array_equal(batch["x"][:, 0], batch["id"])
    assert first.pages > 4096 and following.pages < 300  # Their rows lie on some 2,500.


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["a" * 30, None, "", "b" * 20]),
        pa.array([b"a" * 30, b"", b"c", b"b" * 20], pa.large_binary()),
        pa.array([[1.5, 2], [], None, [3.0]]),
        pa.array([["a"], [], ["b", None], ["cd"]], pa.large_list(pa.string())),
        pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int8(), 2)),
        pa.array([[], [], [], []], pa.list_(pa.int8())),
        pa.array([True, None, False, True]),
        pa.array([{"a": 1}] * 4),
        pa.array(list("abab")).dictionary_encode(),
        pa.array(["a" * 30] * 4, pa.string_view()),
        pa.nulls(4),
    ],
    ids=lambda array: str(array.type),
)
def test_requests_for_values_stay_within_the_arrays_buffers(array, monkeypatch):
    ranges = []
    monkeypatch.setattr(arrow_pages, "request_pages", lambda *request: ranges.extend(zip(*request, strict=True)))
    arrow_pages.request_values([(array[1:], np.array([0, 2]))])
    buffers = [buffer for buffer in array.buffers() if buffer is not None]
    assert bool(ranges) == bool(buffers)
    for start, size in ranges:
        assert any(buffer.address <= start <= start + size <= buffer.address + buffer.size for buffer in buffers)


def test_a_mapping_outlives_its_file_and_ends_with_its_last_view(original, tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as regions:
            return str(tmp_path) in regions.read()

    path = shutil.copy(original / "manifest.json", tmp_path / "file")
    last = paging.map_whole(str(path))[-1:]
    path.unlink()
    assert last.to_pybytes() == b"}" and is_mapped()
    del last
    assert not is_mapped()
