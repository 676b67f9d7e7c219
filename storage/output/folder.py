"""An output folder opened for reading: its manifest, and the metadata that the manifest lists."""

import contextlib
import gzip
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import IO, Any, Self, TypeVar

import pyarrow as pa

from ...quantization.errors import ConfigError, FeatpackError, did_you_mean
from ...quantization.statistics.table import Statistics
from ..base.columns import check_contents, is_vector
from ..errors import FitMismatchError, ManifestError, ShardError
from ..filesystems import files
from ..sources.options import InputOptions, Patterns
from ..sources.reshape import bfloat16_patterns
from ..table.fit import Fit
from .class_means import class_batches
from .gigl import read_shard
from .manifest import MANIFEST, DroppedRun, Manifest, Run, Shard, TableEntry, fit_arrays_path
from .marginals import recover_marginals
from .quality import Quality, parse_quality
from .run_input import RunInput, read_run_input
from .shards import ShardFormat, shard_format
from .summaries import read_summaries, stored_sample_rows, without_extra_rows

_Parsed = TypeVar("_Parsed")
_REPAIR = "Restore the output from a copy, or run the job again with --overwrite."
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError)
_ARCHIVE_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)


class Output:
    """Reads the manifest once, so it goes on seeing that version whatever is committed later."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = files.absolute(folder).removesuffix(f"/{MANIFEST}")
        path = f"{self.folder}/{MANIFEST}"
        content = files.read_if_present(path)
        if content is None:
            raise ManifestError(f"{self.folder} has no {MANIFEST}: it is not an output, or its job has not finished.")
        self.content = content
        self.manifest = Manifest.parse(content, path)

    @classmethod
    def of(cls, folder: str, manifest: Manifest) -> Self:
        """The output at an absolute path as another manifest than its own describes it."""
        output = cls.__new__(cls)
        output.folder, output.content, output.manifest = folder, b"", manifest
        return output

    @classmethod
    def earlier(cls, folder: str, relative: str) -> Self:
        """The output as a job's copy of an earlier manifest describes it. Raises `FileNotFoundError`."""
        return cls.of(folder, Manifest.parse(files.read_bytes(path := f"{folder}/{relative}"), path))

    def versions(self) -> Iterator["Output"]:
        """This version, and then those before each rewrite of its shards, as far as `clean` has left them."""
        output, seen = self, set[str]()
        with contextlib.suppress(FileNotFoundError):
            yield output
            while (previous := output.manifest.previous) and previous not in seen:
                seen.add(previous)
                yield (output := self.earlier(self.folder, previous))

    def table(self, name: str | None = None) -> "OutputTable":
        """The named table, or the only one."""
        names = list(self.manifest.tables)
        if name is None and len(names) == 1:
            name = names[0]
        if name is None or name not in names:
            wrong = f"has no table {name!r}.{did_you_mean(name, names)}" if name else "has several tables: name one."
            raise ConfigError(f"{self.folder} {wrong} Its tables are {', '.join(names)}.")
        return OutputTable(self, name)

    def tables(self) -> list["OutputTable"]:
        """Every table, in the manifest's order."""
        return [OutputTable(self, name) for name in self.manifest.tables]

    def path(self, relative: str) -> str:
        """The full path or URL of a file that the manifest names."""
        return f"{self.folder}/{relative}"

    def read(self, relative: str) -> bytes:
        """A file of metadata, checked against the manifest."""
        content = files.read_if_present(self.path(relative))
        self._check(relative, None if content is None else files.checksum(content))
        return content or b""

    def check(self, relative: str) -> None:
        """Check a file of metadata against the manifest without holding it in memory. Raises `ManifestError`."""
        try:
            checksum = files.file_checksum(self.path(relative))
        except (FileNotFoundError, NotADirectoryError):
            checksum = None
        self._check(relative, checksum)

    def _check(self, relative: str, checksum: str | None) -> None:
        if checksum is None or checksum != self.manifest.checksums.get(relative):
            problem = "is absent" if checksum is None else "fails its checksum"
            raise ManifestError(f"{self.path(relative)} {problem}. {_REPAIR}")

    def load(self, parse: Callable[..., _Parsed], *paths: str) -> _Parsed:
        """Call `parse` on the contents of these files. Raises `ManifestError` if one is damaged."""
        with self._parsing(paths[0]):
            return parse(*map(self.read, paths))

    @contextlib.contextmanager
    def _parsing(self, relative: str) -> Iterator[None]:
        try:
            yield
        except FeatpackError:
            raise
        except (*_PARSE_ERRORS, *_ARCHIVE_ERRORS) as error:
            raise ManifestError(f"{self.path(relative)} is damaged ({error}). {_REPAIR}") from None

    def summaries(self, relative: str) -> Statistics:
        """The statistics stored in the file at a relative path."""
        with self._parsing(relative), self.open(relative) as file:
            return read_summaries(file)

    def sample_rows(self, relative: str) -> int:
        """The number of input rows in the statistics at a relative path. The file's checksum is not verified."""
        path = self.path(relative)
        try:
            with self._parsing(relative), files.filesystem(path).open(path) as file:
                return stored_sample_rows(file)
        except (FileNotFoundError, NotADirectoryError):
            raise ManifestError(f"{path} is absent. {_REPAIR}") from None

    def arrow_table(self, relative: str) -> pa.Table:
        """The Arrow IPC file at a relative path. A local one is mapped, so only what is used of it takes memory."""
        if files.is_remote(self.folder):
            return self.load(lambda content: pa.ipc.open_file(content).read_all(), relative)
        self.check(relative)
        with self._parsing(relative), pa.memory_map(self.path(relative)) as file:
            return pa.ipc.open_file(file).read_all()

    def open(self, relative: str) -> IO[bytes]:
        """A checked file of metadata. A local one is read twice, to save memory, and a remote one is fetched once."""
        if files.is_remote(self.folder):
            return io.BytesIO(self.read(relative))
        self.check(relative)
        return open(self.path(relative), "rb")

    def is_superseded(self, relative: str) -> bool:
        """Whether a later commit has removed this file, as it does merged statistics."""
        if not any(relative in table.merged_paths() for table in self.manifest.tables.values()):
            return False
        path = self.path(relative)
        return not files.filesystem(path).stat(path) and files.read_if_present(self.path(MANIFEST)) != self.content


class OutputTable:
    """One table of an output: its fit, statistics, quality and shards."""

    def __init__(self, output: Output, name: str) -> None:
        self.output, self.name = output, name
        self.entry: TableEntry = output.manifest.tables[name]

    @property
    def format(self) -> ShardFormat:
        """The file format of the table's shards."""
        return shard_format(self.entry.format)

    @property
    def columns(self) -> list[str]:
        """The shards' columns beside the packed row."""
        return [name for name in self.entry.shard_schema.names if name != self.entry.packed_column]

    def fit(self, expect_fit_id: str | None = None) -> Fit:
        """Load the fit. Raises `FitMismatchError` if its id is not `expect_fit_id`."""
        if expect_fit_id not in (None, self.entry.fit_id):
            raise FitMismatchError(
                f"{self.output.folder} has the fit_id {self.entry.fit_id}, not the expected {expect_fit_id}. "
                "Pack with --fit pointing at the output that the model was trained on."
            )
        fit = self.output.load(Fit.from_files, self.entry.fit, fit_arrays_path(self.entry.fit))
        if (fit.fit_id, fit.codec.bytes_per_row) != (self.entry.fit_id, self.entry.bytes_per_row):
            raise ManifestError(f"{self.output.path(self.entry.fit)} is not the fit that the manifest names. {_REPAIR}")
        fit.list_columns = frozenset(field.name for field in self.entry.shard_schema if is_vector(field.type))
        if not fit.has_marginals:
            fit.recover_marginals = partial(recover_marginals, self, fit.profiles[0] if fit.profiles else None)
        return fit

    def fit_for_encoding(self, expect_fit_id: str | None = None) -> Fit:
        """The fit, with its bfloat16 columns, which the first release recorded only in the job."""
        fit = self.fit(expect_fit_id)
        if "bfloat16" not in self.output.load(json.loads, self.entry.fit):
            if self.entry.runs:
                reading = self.run_input(self.entry.runs[-1]).input_options
            else:
                config = self.output.manifest.config
                config = config | config.get("tables", {}).get(self.name, {})
                reading = InputOptions(**{key: config[key] for key in config.keys() & InputOptions.model_fields})
            bfloat16 = Patterns(*bfloat16_patterns(reading))
            fit.bfloat16 = sorted(name for name in fit.layout.spans if name in bfloat16)
        return fit

    def run_input(self, run: Run | DroppedRun) -> RunInput:
        """What a run remembers of this table's input."""
        return self.output.load(lambda content: read_run_input(content, self.name), run.plan)

    def removed_rows(self, run: Run) -> pa.Table:
        """The `row` that each removed row had in the run as packed, ascending, and whether it `is_deleted`."""
        if run.removed is None:
            return pa.schema({"row": pa.int64(), "is_deleted": pa.bool_()}).empty_table()
        return self.output.arrow_table(run.removed.rows)

    def statistics(self) -> Statistics:
        """The mergeable statistics of all runs. The part "damage" is there if rows were packed.

        Raises `ConfigError` if the table is lean.
        """
        self.require_statistics()
        try:
            return self.output.summaries(self.entry.summaries)
        except (ManifestError, FileNotFoundError):
            if not self.output.is_superseded(self.entry.summaries):
                raise
        runs = (self.output.summaries(run.summaries) for run in self.entry.runs)
        return without_extra_rows(reduce(Statistics.merge, runs))

    def sampled_rows(self, quality: Quality) -> int | None:
        """How many input rows the table's statistics hold, given its `quality`. None if they cannot be read.

        Each run keeps a row sample of its own, so together they may hold more than the merged sample.
        """
        entry = self.entry
        may_have_some = quality.sampled_rows or entry.lean or entry.removed_rows
        if quality.sampled_rows is not None and (len(entry.runs) < 2 or not may_have_some):
            return quality.sampled_rows
        paths = [run.summaries for run in entry.runs if not run.lean] if entry.runs else [entry.summaries]
        try:
            return sum(files.parallel_map(self.output.sample_rows, paths))
        except ManifestError:
            return None

    def require_statistics(self, purpose: str = "", remedy: str = "Run its job again without --lean.") -> None:
        """Raise `ConfigError` if the table is lean. The message says for what `purpose`, and gives the `remedy`."""
        if self.entry.lean:
            table = f"the table {self.name} of " if len(self.output.manifest.tables) > 1 else ""
            raise ConfigError(
                f"{table}{self.output.folder} was written with --lean, so it keeps no statistics"
                f"{purpose and f' for {purpose}'}. {remedy}"
            )

    def quality(self) -> dict[str, Any]:
        """Each feature's measured error, and the warnings. `docs/format.md` lists the keys."""
        return self.output.load(parse_quality, self.entry.quality)

    def read_quality(self, run: Run | None = None) -> Quality:
        """`quality.json` as a `Quality`, for the whole table or for one run."""
        return self.output.load(lambda content: Quality(**parse_quality(content)), (run or self.entry).quality)

    def class_means(self) -> pa.Table | None:
        """One row per label class, with `label`, `rows` and `means`."""
        if (path := self.entry.class_means) is None:
            return None
        try:
            return self.output.arrow_table(path)
        except (ManifestError, FileNotFoundError):
            if not (self.output.is_superseded(path) and (classes := self.statistics().classes)):
                raise
        return pa.Table.from_batches(class_batches(classes))

    def locate(self, shard: Shard) -> str:
        """A shard's full path, once its size is checked."""
        path = self.output.path(shard.path)
        for relative in filter(None, (shard.path, shard.staged, shard.staged and shard.path)):  # It may be moving.
            if found := files.filesystem(path).stat(self.output.path(relative)):
                if found.size != shard.bytes:
                    raise self.damaged(shard, f"has {found.size:,} bytes, but the manifest lists {shard.bytes:,}")
                return found.path
        raise self.damaged(shard, "is absent")

    def damaged(self, shard: Shard, problem: str) -> ShardError:
        """The error to raise for a shard. `problem` continues the sentence "the shard PATH"."""
        return ShardError(f"the shard {self.output.path(shard.path)} {problem}. {_REPAIR}")

    def check_checksum(self, shard: Shard) -> None:
        """Read the whole shard, and raise `ShardError` if its checksum differs."""
        if files.file_checksum(self.locate(shard)) != shard.checksum:
            raise self.damaged(shard, "fails its checksum")

    def batches(self, shard: Shard, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Stream a shard, checking that it is the one listed."""
        path = self.locate(shard)
        with files.filesystem(path).open(path) as file:
            for batch in self.read_open(shard, self.format, file, columns):
                yield self.checked(shard, batch)

    def checked(self, shard: Shard, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return a shard's batch, or raise `ShardError` if its Arrow buffers are invalid."""
        try:
            check_contents(batch)
        except pa.ArrowInvalid as error:
            raise self.damaged(shard, f"cannot be read ({error})") from None
        return batch

    def read_open(
        self, shard: Shard, kind: ShardFormat, file: pa.NativeFile, columns: list[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The batches of an open shard file. Raises `ShardError` if it does not match the manifest."""
        schema, rows = self.entry.shard_schema, 0
        try:
            stamp = kind.stamp(file)
            if stamp is None:  # The format has no place for one, so only the content can tell.
                self.check_checksum(shard)
            elif stamp.fit_id != self.entry.fit_id:
                raise self.damaged(shard, f"is from another fit ({stamp.fit_id}, not {self.entry.fit_id})")
            elif stamp.tag != shard.tag:
                raise self.damaged(shard, "holds the rows of another shard")
            for batch in read_shard(kind, file, self.entry, schema.names if columns is None else columns):
                rows += len(batch)
                if rows > shard.rows:
                    break
                yield batch
        except ShardError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise self.damaged(shard, f"cannot be read ({error})") from None
        if rows != shard.rows:
            raise self.damaged(shard, f"does not have the {shard.rows:,} rows that the manifest lists")

    def all_batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Every row in order."""
        for shard in self.entry.shards:
            yield from self.batches(shard, columns)

    def require_rows(self) -> None:
        """Raise `ConfigError` if the table holds only a fit."""
        if not self.entry.runs:
            raise ConfigError(f"{self.output.folder} holds a fit and no rows. Pack some with `featpack run --fit`.")


def load_fit(output_dir: str | os.PathLike[str], table: str | None = None, expect_fit_id: str | None = None) -> Fit:
    """The fit of an output, to encode more rows exactly as its job did."""
    return Output(output_dir).table(table).fit_for_encoding(expect_fit_id)
