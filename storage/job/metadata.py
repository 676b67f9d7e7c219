"""Writing a table's files of statistics and errors, in full or for `--lean`."""

from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

from ...quantization.statistics.table import Statistics
from ..filesystems import files
from ..output import lean
from ..output.class_means import write_class_means
from ..output.quality import Quality
from ..output.summaries import write_summaries
from ..table.roles import TableSpec
from .folder import JobFile, JobFolder


class MetadataWriter:
    """Writes into one `meta-*` folder of a job's table. Each method returns keys of a `Run` or a `TableEntry`.

    `checksums` has those of the small files that it wrote.
    """

    def __init__(self, folder: JobFolder, table: int, attempt: str) -> None:
        self._folder, self._table, self._attempt = folder, table, attempt
        self.checksums: dict[str, str] = {}

    def run(self, statistics: Statistics, quality: Quality) -> dict[str, Any]:
        """A run's files. They serve its table too while that has no other run."""
        summaries = self.stream(JobFile.RUN_SUMMARIES, lambda sink: write_summaries(sink, statistics))
        return {"summaries": summaries, "quality": self._write(JobFile.RUN_QUALITY, quality.to_bytes())}

    def merged(self, statistics: Statistics, quality: Quality) -> dict[str, Any]:
        """The same files for a table of several runs."""
        summaries = self.stream(JobFile.TABLE_SUMMARIES, lambda sink: write_summaries(sink, statistics))
        return {"summaries": summaries, "quality": self._write(JobFile.TABLE_QUALITY, quality.to_bytes())}

    def quality(self, file: JobFile, quality: Quality) -> dict[str, Any]:
        """Only the file of errors, for statistics that are saved already."""
        return {"quality": self._write(file, quality.to_bytes())}

    def removed_rows(self, rows: pa.Table) -> str:
        """The path of a run's file of removed rows."""

        def write(sink: IO[bytes]) -> None:
            with pa.ipc.new_file(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
                writer.write_table(rows)

        return self.stream(JobFile.REMOVED_ROWS, write)

    def table(self, spec: TableSpec, statistics: Statistics, quality: Quality, removed_rows: int = 0) -> dict[str, Any]:
        """The files that only a table has."""
        from ..output.tfmd import schema_pbtxt, statistics_pb

        paths = {
            "schema_pbtxt": self._write(JobFile.TFMD_SCHEMA, schema_pbtxt(spec, statistics)),
            "statistics_pb": self._write(
                JobFile.TFMD_STATISTICS, statistics_pb(spec, statistics, quality, removed_rows)
            ),
        }
        if (classes := statistics.classes) and len(classes.labels):
            paths["class_means"] = self.stream(
                JobFile.CLASS_MEANS, lambda sink: write_class_means(sink, classes, removed_rows)
            )
        return paths

    def lean_run(self, quality: Quality) -> dict[str, Any]:
        """As `run`, for a quality from `lean.without_values`."""
        path = self._write(JobFile.LEAN_RUN_QUALITY, quality.to_gzip())
        return {"lean": True, "summaries": self._placeholder(), "quality": path}

    def lean_table(self, pooled: Quality | None) -> dict[str, Any]:
        """As `table`, and with the `pooled` quality of several runs, also as `merged`."""
        paths = dict.fromkeys(("summaries", "schema_pbtxt", "statistics_pb"), self._placeholder())
        if pooled:
            paths["quality"] = self._write(JobFile.LEAN_TABLE_QUALITY, pooled.to_gzip())
        return {"lean": True, "class_means": None, **paths}

    def _placeholder(self) -> str:
        path = self._name(JobFile.LEAN_PLACEHOLDER)
        return path if path in self.checksums else self._write(JobFile.LEAN_PLACEHOLDER, lean.PLACEHOLDER)

    def _name(self, file: JobFile) -> str:
        return self._folder.name(file, table=self._table, attempt=self._attempt)

    def _write(self, file: JobFile, content: bytes) -> str:
        self._folder.write(path := self._name(file), content)
        self.checksums[path] = files.checksum(content)
        return path

    def stream(self, file: JobFile, write: Callable[[IO[bytes]], None]) -> str:
        """Write a file of any size, and return its path."""
        with files.filesystem(self._folder.output).create(self._folder.path(path := self._name(file))) as sink:
            write(sink)
        return path
