"""Choosing a file system, and the local one's conditional write."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from featpack.quantization.errors import ConfigError
from featpack.storage import files


@pytest.mark.parametrize(
    ("scheme", "module", "client", "extra"),
    [("gs", "gcs", "google.cloud.storage", "gcp"), ("s3", "s3", "boto3", "aws")],
)
def test_a_missing_extra_is_named(monkeypatch, scheme, module, client, extra):
    monkeypatch.setitem(sys.modules, client, None)
    monkeypatch.delitem(sys.modules, f"featpack.storage.stores.{module}", raising=False)
    files.object_store.cache_clear()
    with pytest.raises(ConfigError, match=rf"featpack\[{extra}\]"):
        files.filesystem(f"{scheme}://bucket/key")


def test_an_unknown_kind_of_url_is_refused():
    with pytest.raises(ConfigError, match="gs://, s3:// or a local path"):
        files.filesystem("hdfs://name/key")


def test_one_of_racing_local_writers_wins(tmp_path):
    path = str(tmp_path / "file")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: files.filesystem(path).swap(path, None, b"%d" % writer), range(8)))
    assert sum(won) == 1 and files.read_bytes(path) == b"%d" % won.index(True)
