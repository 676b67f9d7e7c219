"""What an output takes on disk."""

from collections.abc import Iterable

from ..errors import StoreError
from ..filesystems import files
from .folder import Output
from .manifest import TableEntry, fit_arrays_path


def file_sizes(folder: str) -> dict[str, int] | None:
    """The size of each file below a folder, by its full path. None if the folder cannot be listed."""
    try:
        return {file.path: file.size for file in files.filesystem(folder).walk(folder)}
    except (StoreError, OSError):  # A reader may have the right to read files, and not to list them.
        return None


class Sizes:
    """Sizes in bytes, from one listing of the folder: a request for each thousand files on an object store."""

    def __init__(self, output: Output) -> None:
        self._output, self._listing = output, file_sizes(output.folder)

    @property
    def folder_bytes(self) -> int | None:
        """Of every file in the folder, whether or not the manifest lists it. None if it cannot be listed."""
        return None if self._listing is None else sum(self._listing.values())

    def unlisted(self) -> dict[str, int]:
        """The size of each file that the manifest does not list, by its path in the output."""
        listed, prefix = self._output.manifest.listed_paths(), self._output.path("")
        relative = {path.removeprefix(prefix): size for path, size in (self._listing or {}).items()}
        return {path: size for path, size in relative.items() if path not in listed}

    def of_table(self, entry: TableEntry) -> dict[str, int]:
        """The table's shards, its fit, and its other files: statistics, errors, rejects and its jobs' plans."""
        fit = {entry.fit, fit_arrays_path(entry.fit)}
        return {
            "stored_bytes": sum(shard.bytes for shard in entry.shards),
            "codec_bytes": self._total(fit),
            "statistics_bytes": self._total(set(entry.metadata_paths()) - fit),
        }

    def _total(self, relative_paths: Iterable[str]) -> int:
        paths = map(self._output.path, relative_paths)
        if self._listing is not None:
            return sum(self._listing.get(path, 0) for path in paths)
        return sum(file.size for file in files.parallel_map(files.filesystem(self._output.folder).stat, paths) if file)
