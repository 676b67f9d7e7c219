"""Fetches a remote shard once, for readers that would pass over it several times."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..filesystems import files
from ..output.folder import OutputTable
from ..output.manifest import Shard


def download(table: OutputTable, shard: Shard, path: Path) -> None:
    """Copy a shard's file to `path`. Raises `ShardError` if its checksum differs."""
    source = table.locate(shard)
    with files.filesystem(source).open(source) as file, path.open("wb") as sink:
        shutil.copyfileobj(file, sink, 2**23)
    if files.file_checksum(str(path)) != shard.checksum:
        raise table.damaged(shard, "fails its checksum")


class _Downloaded(OutputTable):
    """A table that reads one shard from its verified download."""

    def __init__(self, table: OutputTable, path: str) -> None:
        self.output, self.name, self.entry, self._path = table.output, table.name, table.entry, path

    def locate(self, shard: Shard) -> str:
        return self._path

    def check_checksum(self, shard: Shard) -> None:
        """`download` has done so."""


@contextlib.contextmanager
def on_local_disk(table: OutputTable, shard: Shard) -> Iterator[OutputTable]:
    """A table that reads `shard`, and only that, from a local file. A remote shard is downloaded to `TMPDIR`."""
    if not files.is_remote(table.output.folder):
        yield table
        return
    with tempfile.TemporaryDirectory() as folder:
        download(table, shard, path := Path(folder, "shard"))
        yield _Downloaded(table, str(path))
