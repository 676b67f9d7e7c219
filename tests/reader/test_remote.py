"""Training from an object store's emulator on loopback."""

import gc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.pipeline.cli import run_command
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import Output, ShardError
from featpack.storage.filesystems.files import read_bytes, write_bytes
from featpack.storage.filesystems.remote_file import RemoteFile
from featpack.storage.tools.verify import verify
from support.jobs import pack
from support.stores import gcs_server, make_bucket, pointing_at, s3_server, upload
from support.training import ids_of

pytestmark = [pytest.mark.runners, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(scope="module", params=["gs", "s3"])
def bucket(request):
    with {"gs": gcs_server, "s3": s3_server}[request.param]() as port, pointing_at(port):
        yield make_bucket(request.param, "training")


@pytest.mark.parametrize("shards", ["arrow", "parquet", "tfrecord"])
def test_forked_workers_stream_and_leave_no_local_copy(bucket, numbered_outputs, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path))
    local = numbered_outputs[shards]
    remote = upload(local, f"{bucket}/{shards}")
    loader = DataLoader(PackedDataset(remote, 100), batch_size=None, num_workers=2)
    assert ids_of(loader) == ids_of(PackedDataset(local, 100, stream=True))
    assert torch.equal(FeatureStore(remote).share_memory_()[:], FeatureStore(local)[:])
    del loader
    gc.collect()
    assert not list(tmp_path.rglob("*.shard"))


@pytest.mark.parametrize("shards", ["arrow", "parquet", "tfrecord"])
def test_workers_download_each_byte_once(bucket, numbered_outputs, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path))
    remote, log = upload(numbered_outputs[shards], f"{bucket}/once-{shards}"), tmp_path / "log"
    dataset, open_remote = PackedDataset(remote, 50, buffer_bytes=5000), RemoteFile.of
    assert not list(tmp_path.rglob("*.shapes"))  # Opening has read no shard.

    def logged(file, fetch):
        def counted(start, stop):
            with log.open("a") as lines:
                lines.write(f"{stop - start}\n")
            return fetch(start, stop)

        return open_remote(file, counted)

    monkeypatch.setattr(RemoteFile, "of", logged)
    assert len(ids_of(DataLoader(dataset, batch_size=None, num_workers=3))) == 20
    assert sum(map(int, log.read_text().split())) == sum(shard.bytes for shard in Output(remote).table().entry.shards)


@pytest.mark.filterwarnings("ignore:FEATPACK_CACHE_SIZE is below")
def test_a_stream_passes_through_a_small_cache(bucket, numbered_outputs, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(tmp_path))
    monkeypatch.setenv("FEATPACK_CACHE_SIZE", "1")
    local, options = numbered_outputs["arrow"], {"stream": True, "shuffle": False, "buffer_bytes": 1}
    remote = upload(local, f"{bucket}/whole")
    assert ids_of(PackedDataset(remote, 100, **options)) == ids_of(PackedDataset(local, 100, **options))
    assert len(list(tmp_path.rglob("*.shard"))) == 1


def test_export_reads_and_writes_there(bucket, numbered_outputs, tmp_path):
    remote = upload(numbered_outputs["arrow"], f"{bucket}/source")
    assert run_command(["export", remote, "--output", f"{bucket}/rows.npy"]) == 0
    (tmp_path / "rows.npy").write_bytes(read_bytes(f"{bucket}/rows.npy"))
    assert np.array_equal(np.load(tmp_path / "rows.npy"), FeatureStore(numbered_outputs["arrow"]).packed(slice(None)))


def test_nothing_is_cached_from_a_damaged_shard_or_copy(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("FEATPACK_CACHE", str(cache := tmp_path / "cache"))
    ids = np.arange(1000, 1020, 2)
    (shard,) = pack(tmp_path, {"id": ids, "v": np.arange(10.0), "tags": [[1, 2]] * 10}, id="id", keep=["tags"]).shards
    remote, whole = upload(tmp_path / "out", f"{bucket}/damaged"), (tmp_path / "out" / shard.path).read_bytes()
    damaged = whole.replace(ids.tobytes(), ids[::-1].tobytes())
    write_bytes(f"{remote}/{shard.path}", damaged)
    with pytest.raises(ShardError, match="checksum"):
        PackedDataset(remote)
    assert not list(cache.rglob("*.shapes"))
    write_bytes(f"{remote}/{shard.path}", whole)
    FeatureStore(remote).packed([0])
    (copy,) = cache.rglob("*.shard")
    copy.write_bytes(damaged)
    assert FeatureStore(remote).rows_of([1000]) == 0 and verify(Output(remote)) == []
    copy.write_bytes(damaged)
    (fault,) = verify(Output(remote))
    assert str(copy) in fault and not copy.exists()
