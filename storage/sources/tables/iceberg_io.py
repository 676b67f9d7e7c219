"""How pyiceberg reaches a table's files. Importing this module imports pyiceberg."""

from functools import cached_property

import pyarrow as pa
from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile, InputStream, OutputFile, load_file_io

from ...filesystems import files
from .libraries import own_path

_STORE_SETTINGS = ("s3.", "gcs.", "adls.", "hdfs.", "hf.", "oss.", "client.")


class _Input(InputFile):
    def __len__(self) -> int:
        with self._open() as opened:
            return int(opened.size())

    def exists(self) -> bool:
        return files.is_file(own_path(self.location))

    def _open(self) -> pa.NativeFile:
        path = own_path(self.location)
        return files.filesystem(path).open(path)

    def open(self, seekable: bool = True) -> InputStream:
        return self._open()


class TableIO(FileIO):
    """Reads through featpack's file systems, unless a catalog has store settings or credentials of its own."""

    @cached_property
    def catalog_io(self) -> FileIO | None:
        """What pyiceberg would use by itself, if there are such settings."""
        if not any(name.startswith(_STORE_SETTINGS) for name in self.properties):
            return None
        return load_file_io({name: value for name, value in self.properties.items() if name != PY_IO_IMPL})

    def new_input(self, location: str) -> InputFile:
        return self.catalog_io.new_input(location) if self.catalog_io else _Input(location)

    def new_output(self, location: str) -> OutputFile:
        raise PermissionError(f"featpack only reads tables, and will not write {location}")

    def delete(self, location: str | InputFile | OutputFile) -> None:
        raise PermissionError(f"featpack only reads tables, and will not delete {location}")
