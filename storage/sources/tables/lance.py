"""Lance tables, through pylance, which also reads the rows."""

import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from ....quantization.errors import ConfigError, DataError
from ...base.columns import is_vector
from ...base.records import encode_schema
from ...filesystems import files
from ..files.format import stored_names
from ..options import InputOptions
from ..source import Piece
from .filters import enclosed
from .libraries import import_library, library_errors, no_snapshot, parse_snapshot
from .records import Commit, Part, Pin, digest
from .source import TablePiece, TableSource, has_files

# A row's address is its fragment's id in the high half, and its position in the low half.
_ADDRESS, _POSITION_BITS = "_rowaddr", 32
# Lance's defaults read 2 GB and 16 batches ahead, for every scan.
_SCAN_LIMITS = {"io_buffer_size": 2**27, "batch_readahead": 2, "batch_size_bytes": 2**26}
_LEGACY_FORMAT = "0.1"
_LOADING = threading.Lock()


def _load(folder: str, version: int | None = None) -> Any:
    settings = files.filesystem(folder).library_settings(folder)
    at = "" if version is None else f"version {version} of "
    with library_errors(f"{at}the Lance table {folder} cannot be read", settings=settings.items()):
        return import_library("lance", "lance").dataset(folder, version, storage_options=settings)


def _version(latest: Any, folder: str, snapshot: str) -> int:
    wanted = parse_snapshot(snapshot)
    with library_errors(f"the Lance table {folder} cannot be read"):
        tags, versions = latest.tags.list(), latest.versions()
    if snapshot in tags and not tags[snapshot].get("branch"):
        return int(tags[snapshot]["version"])
    if isinstance(wanted, datetime):
        found = [each["version"] for each in versions if each["timestamp"].astimezone() <= wanted]
    else:
        found = [each["version"] for each in versions if each["version"] == wanted]
    if not found:
        raise no_snapshot(f"the Lance table {folder}", snapshot, latest.version)
    return int(max(found))


def _is_bfloat16(kind: pa.DataType) -> bool:
    item = kind.value_type if is_vector(kind) and not isinstance(kind, pa.BaseExtensionType) else kind
    return getattr(item, "extension_name", None) == "lance.bfloat16"


def _fields(fields: list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Lance's fields at every depth, with their dotted names."""
    for each in fields:
        yield prefix + each.name(), each
        yield from _fields(each.children(), f"{prefix}{each.name()}.")


def _field_ids(dataset: Any) -> dict[str, int]:
    return {name: each.id() for name, each in _fields(dataset.lance_schema.fields())}


@dataclass
class LanceSource(TableSource):
    """A version of a Lance table. Filters are in Lance's SQL.

    A piece is a range of a fragment's rows. Under a filter it counts the deleted ones, and otherwise it does not.
    """

    kind: ClassVar[str] = "lance"
    _datasets: dict[tuple[str, int], tuple[dict[str, str], Any]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """By folder and version: the settings that it was opened with, and the dataset."""

    @classmethod
    def recognizes(cls, path: str) -> bool:
        return has_files(f"{path}/_versions", ".manifest")

    @classmethod
    def open(cls, path: str, options: InputOptions) -> Self:
        dataset = _load(path)
        if options.snapshot is not None:
            dataset = _load(path, _version(dataset, path, options.snapshot))
        with library_errors(f"the Lance table {path} cannot be read"):
            schema = dataset.scanner().projected_schema.remove_metadata()  # A blob column gives its descriptions.
        if bfloat16 := [column.name for column in schema if _is_bfloat16(column.type)]:
            options = options.replace(bfloat16=list(dict.fromkeys([*options.bfloat16, *bfloat16])))
        version, columns = dataset.version, encode_schema(schema)
        return cls(options, Pin(path, path, None, version, [version], columns, field_ids=_field_ids(dataset)))

    @property
    def column_keys(self) -> Mapping[str, object]:
        return self.pin.field_ids

    def _at(self, version: int) -> Any:
        """The dataset, opened anew when temporary credentials have been renewed."""
        folder = self.pin.folder
        settings = files.filesystem(folder).library_settings(folder)
        with _LOADING:
            if self._datasets.get((folder, version), [None])[0] != settings:
                self._datasets[folder, version] = settings, _load(folder, version)
            return self._datasets[folder, version][1]

    def parts(self, version: int, where: str | None) -> list[Part]:
        dataset = self._at(version)
        if where is not None:
            if dataset.data_storage_version == _LEGACY_FORMAT:
                raise ConfigError(
                    f"--where: {self.name} has the legacy file format {_LEGACY_FORMAT}, in which Lance cannot filter "
                    "a range of rows. Leave --where out, or write the table again in a current format."
                )
            with library_errors(f"--where {where} is not a filter for {self.name}", ConfigError):
                dataset.scanner(columns=[], with_row_address=True, filter=enclosed(where)).explain_plan()
        with library_errors(f"version {version} of {self.name} cannot be read"):
            leaves = {each.id() for _, each in _fields(dataset.lance_schema.fields()) if not each.children()}
            return [self._part(fragment, version, where is not None, leaves) for fragment in dataset.get_fragments()]

    def _part(self, fragment: Any, version: int, filtered: bool, field_ids: Collection[int] = ()) -> Part:
        metadata = fragment.metadata
        first, *added = (digest(file.path, file.fields) for file in metadata.files)
        deletions = metadata.deletion_file and metadata.deletion_file.id
        return Part(
            f"{self.pin.folder}, fragment {metadata.id}",
            digest(first, deletions, [overlay.data_file.path for overlay in metadata.overlays]),
            version,
            sum(file.file_size_bytes or 0 for file in metadata.files),
            deleted=fragment.num_deletions,
            filtered=filtered,
            fragment_id=metadata.id,
            rows=fragment.physical_rows,
            added_files=added,
            added_fields=[number for file in metadata.files[1:] for number in file.fields],
            null_fields=sorted(set(field_ids).difference(*(file.fields for file in metadata.files))),
        )

    def is_same_table(self, run: Self) -> bool:
        """A Lance table has no id, so its files must tell. Without any that the run read, its place has to do."""
        if {part.key for part in self.fragments} & {part.key for part in run.fragments}:
            return True
        part = run.fragments[-1]
        try:
            dataset = self._at(part.version)
        except DataError:
            return self.pin.folder == run.pin.folder and part.version < self._at(self.pin.version).latest_version
        return self._is_listed(dataset.get_fragment(part.fragment_id), part)

    def _is_listed(self, fragment: Any, part: Part) -> bool:
        """Lance numbers the versions and fragments of a new table as it did those of the one that it replaces."""
        return fragment is not None and self._part(fragment, part.version, part.filtered).key == part.key

    def compacting_commits(self, since: Pin) -> tuple[list[Commit], bool]:
        dataset, rewrite = self._at(self.pin.version), import_library("lance", "lance").LanceOperation.Rewrite
        with library_errors(f"the history of {self.name} cannot be read"):
            kept = {each["version"] for each in dataset.versions()}
            versions = range(since.version + 1, self.pin.version + 1)
            readable = [version for version in versions if {version - 1, version} <= kept]
            operations = [getattr(dataset.read_transaction(version), "operation", None) for version in readable]
        commits = [
            Commit(v - 1, v, [v]) for v, done in zip(readable, operations, strict=True) if isinstance(done, rewrite)
        ]
        return commits, len(readable) == len(versions)

    def pieces(self, parts: list[Part]) -> list[TablePiece]:
        pieces = []
        for part in parts:
            self._fragment(part)
            rows = part.rows if part.filtered else part.rows - part.deleted
            weight = max(part.size, 4 * rows * len(self.columns))
            pieces += Piece(part, 0, rows, weight, None if part.filtered else rows).split_evenly()
        return pieces

    def _fragment(self, part: Part) -> Any:
        fragment = self._at(part.version).get_fragment(part.fragment_id)
        if not self._is_listed(fragment, part):
            raise DataError(
                f"{self.name} has been replaced by another table, whose version {part.version} has other files. "
                "Pack the new table, with --overwrite if there is an output already."
            )
        return fragment

    def _scan(self, piece: TablePiece, columns: list[str], **options: Any) -> Any:
        part = piece.fragment
        if part.filtered:
            start, stop = ((part.fragment_id << _POSITION_BITS) + row for row in (piece.start, piece.stop))
            options["filter"] = f"{enclosed(str(self.where))} AND {_ADDRESS} >= {start} AND {_ADDRESS} < {stop}"
        else:
            options |= {"offset": piece.start, "limit": piece.stop - piece.start}
        return self._fragment(part).scanner(columns=columns, with_row_address=not columns, **_SCAN_LIMITS, **options)

    def stored_batches(
        self, piece: TablePiece, names: Sequence[str], batch_rows: int
    ) -> Generator[pa.RecordBatch, None, None]:
        part, columns = piece.fragment, stored_names(names, self.columns.names)
        if part.version != self.pin.version:
            self._check_same_columns(part, columns)
        with library_errors(f"{part.path} cannot be read"):
            for batch in self._scan(piece, columns, batch_size=batch_rows).to_batches():
                yield from (batch.slice(start, batch_rows) for start in range(0, len(batch), batch_rows))

    def _check_same_columns(self, part: Part, columns: list[str]) -> None:
        """Rows that were compacted together with packed ones are read from the version before that."""
        then, now = (_field_ids(self._at(version)) for version in (part.version, self.pin.version))
        if changed := [name for name in columns if then.get(name) != now[name]]:
            raise DataError(
                f"the new rows of {self.name} were compacted with packed ones, and its column {changed[0]!r} was added "
                "or renamed after that. Pack the table again with --overwrite in place of --append."
            )

    @cached_property
    def _positions(self) -> Callable[[str, int, int], np.ndarray]:
        parts = {part.path: part for part in self.fragments}

        @lru_cache(maxsize=8)
        def positions(path: str, start: int, stop: int) -> np.ndarray:
            addresses = self._scan(Piece(parts[path], start, stop, 0, None), []).to_table()[_ADDRESS].to_numpy()
            return addresses % 2**_POSITION_BITS

        return positions

    def position(self, piece: TablePiece, row: int) -> int:
        return int(self._positions(piece.fragment.path, piece.start, piece.stop)[row])
