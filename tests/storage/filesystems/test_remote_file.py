"""Prefetched ranges give the object's bytes, in few and overlapping requests."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featpack.storage.filesystems import remote_file
from featpack.storage.filesystems.files import FileStat
from featpack.storage.filesystems.remote_file import RemoteFile
from featpack.storage.sources import InputOptions, Piece
from featpack.storage.sources.files.input_file import InputFile
from featpack.storage.sources.files.parquet.reader import Parquet
from support.data import normal, vectors


def opened(content, before_fetch=lambda: None):
    requests = []

    def fetch(start, stop):
        requests.append((start, stop))
        before_fetch()
        return content[start:stop]

    return RemoteFile.of(FileStat("s3://bucket/file", len(content), "1", 0), fetch), requests


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(remote_file, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(remote_file, "_MAX_GAP", 10)


def test_any_read_gives_the_objects_bytes(small_blocks):
    random = np.random.default_rng(0)
    content = random.bytes(3000)
    for _ in range(20):
        file, _ = opened(content)
        with file.prefetching(
            (start, start + size) for start, size in random.integers(0, [3100, 400], (6, 2)).tolist()
        ):
            for start, size in random.integers(0, [3000, 300], (50, 2)).tolist():
                assert file.read_at(size, start) == content[start : start + size]
        assert file.read_at(3000, 0) == content


def test_requests_are_merged_overlap_and_stop_short_of_distant_blocks(small_blocks):
    together = threading.Barrier(8, timeout=30)
    file, requests = opened(bytes(5000), together.wait)
    with file.prefetching((start, start + 45) for start in range(0, 5000, 50)):
        for start in (50, 0, 50):
            file.read_at(45, start)
    assert sorted(requests) == [(start, start + 100) for start in range(0, 800, 100)]


def test_a_short_answer_is_an_error():
    file = RemoteFile.of(FileStat("s3://bucket/file", 100, "1", 0), lambda start, stop: b"x" * (stop - start - 1))
    with file.prefetching([(0, 100)]), pytest.raises(OSError, match="sent 99 bytes"):
        file.read_at(10, 0)


@pytest.mark.parametrize("group_rows", [100, 3000])
def test_wide_parquet_is_read_in_few_requests_without_its_other_columns(monkeypatch, group_rows):
    x, sink = normal(3000, 200), pa.BufferOutputStream()
    table = pa.table({**{f"f{j}": x[:, j] for j in range(200)}, "v": vectors(x), "unused": vectors(normal(3000, 800))})
    pq.write_table(table, sink, row_group_size=group_rows)
    file, requests = opened(content := sink.getvalue().to_pybytes())
    monkeypatch.setattr(InputFile, "open", lambda _: file)
    columns, piece = table.column_names[:-1], Piece(InputFile("s3://bucket/file", 0, "1"), 150, 3000, 0, 2850)
    batches = [batch.data for batch in Parquet().read(piece, columns, InputOptions(), 1024)]
    assert pa.Table.from_batches(batches).to_pydict() == table.select(columns).slice(150).to_pydict()
    assert len(requests) <= 4 + 3000 // group_rows
    assert sum(stop - start for start, stop in requests) < len(content) / 2
