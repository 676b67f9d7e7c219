"""Which input files a table already holds, so that an append packs no row twice and ignores no correction."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath

from ....quantization.errors import ConfigError, DataError, listing
from ...filesystems import files
from ..options import SIDE_FILE_OPTIONS, InputOptions, Roles
from ..source import Source
from .aligned import side_files_of
from .discovery import find_files
from .format import each_file
from .input_file import InputFile

_SAMPLE_BYTES = 2**16


class PackedFiles:
    """The input files of a table's runs. `runs` has each run's source by the run's name."""

    def __init__(self, runs: Mapping[str, Source[InputFile]]) -> None:
        self._runs = runs
        self._by_path = {file.path: (name, file) for name, source in runs.items() for file in source.fragments}

    def forget_changed(self, found: list[InputFile]) -> list[str]:
        """Count the files whose content has changed as never packed. Returns the runs that packed them last.

        A file that was only touched must not supersede later rows. A large one's fingerprint cannot tell that from a
        small change, so it is left for `new_files` to refuse.
        """
        changed = []
        for file in found:
            run, packed = self._by_path.get(file.path, ("", file))
            if (packed.size, packed.version) == (file.size, file.version):
                continue
            if packed.size != file.size or packed.details.fingerprint != _fingerprint(file):
                del self._by_path[file.path]
                changed.append(run)
            elif file.size <= 3 * _SAMPLE_BYTES:
                self._by_path[file.path] = run, file
        return list(dict.fromkeys(changed))

    def new_files(self, found: list[InputFile], requested: InputOptions, roles: Roles) -> list[InputFile]:
        """Those of `found` that no run has packed. See `Source.without_packed`."""
        for file in found:
            run, packed = self._by_path.get(file.path, (None, file))
            if (packed.size, packed.version) != (file.size, file.version):
                raise DataError(f"{file.path} has changed since it was packed. {_how_to_replace(run)}")
        new = [file for file in found if file.path not in self._by_path]
        if found and not new:
            runs = list(dict.fromkeys(self._by_path[file.path][0] for file in found))
            self._check_side_files(runs, requested, roles)
            self._check_input_options(runs, requested)
        return new

    def _check_side_files(self, runs: list[str], requested: InputOptions, roles: Roles) -> None:
        inputs = [file for run in runs for file in self._runs[run].fragments]
        for role, path in requested.side_files.items():
            packed = {(file.path, file.size, file.version) for file in side_files_of(inputs, getattr(roles, role))}
            for file in find_files([path]):
                if file.size and (file.path, file.size, file.version) not in packed:
                    raise DataError(
                        f"--{role}-file: the input is already packed, and {file.path} did not give it its {role}s "
                        f"or has changed since. {_how_to_replace(runs[-1])}"
                    )

    def _check_input_options(self, runs: list[str], requested: InputOptions) -> None:
        for key in sorted(requested.model_fields_set - {*SIDE_FILE_OPTIONS, "sample_rows"}):
            used = [getattr(self._runs[run].options, key) for run in runs]
            if not any(_covers(value, getattr(requested, key)) for value in used):
                raise ConfigError(
                    f"the input is already packed, and was read without this --{key.replace('_', '-')}. "
                    f"{_how_to_replace(runs[-1])}"
                )

    def refuse_copies(self, inputs: list[InputFile]) -> None:
        """Raise `DataError` if a run has packed the content of one of these fingerprinted files."""
        by_size = defaultdict(list)
        for run, packed in self._by_path.values():
            by_size[packed.size].append((run, packed))
        candidates = [pair for size in {file.size for file in inputs} for pair in by_size[size]]
        identities = files.parallel_map(lambda pair: _packed_identity(pair[1]), candidates)
        known = dict(zip(identities, candidates, strict=True))
        copies = [(file, pair) for file in inputs if (pair := known.get(_identity(file)) or known.get(_stamp(file)))]
        if copies:
            file, (run, packed) = copies[0]
            more = f" The same goes for {len(copies) - 1:,} more of the input's files." * (len(copies) > 1)
            raise DataError(
                f"{file.path} has the content of {packed.path}, which the run {run} has packed, so its rows would be "
                f"there twice.{more} Leave such files out, or append them all the same with --allow-duplicates."
            )


def add_fingerprints(inputs: list[InputFile]) -> list[str]:
    """Record each file's fingerprint for later appends. Returns a warning if some of the files are alike."""
    groups = defaultdict(list)
    for file, fingerprint in each_file(inputs, _fingerprint):
        file.details.fingerprint = fingerprint
        groups[_identity(file)].append(file.path)
    repeated = [paths for paths in groups.values() if len(paths) > 1]
    if not repeated:
        return []
    more = f" The same goes for {len(repeated) - 1:,} more sets of files." * (len(repeated) > 1)
    return [f"The input files {listing(repeated[0], 3)} look like copies of each other, so their rows repeat.{more}"]


def _fingerprint(file: InputFile) -> str:
    """A hash of the file's start, middle and end, which cover all of a small file."""
    last = max(file.size - _SAMPLE_BYTES, 0)
    with file.open() as opened:
        if file.size <= 3 * _SAMPLE_BYTES:
            return files.checksum(opened.read())
        return files.checksum(b"".join(opened.read_at(_SAMPLE_BYTES, start) for start in (0, last // 2, last)))


def _partition(file: InputFile) -> str:
    """Equal files in different partition folders give different rows."""
    return json.dumps(file.details.partition, sort_keys=True)


def _identity(file: InputFile) -> tuple[object, ...]:
    return file.size, file.details.fingerprint, _partition(file)


def _stamp(file: InputFile) -> tuple[object, ...]:
    """What stays the same when a file's folder is renamed."""
    return file.size, file.version, PurePosixPath(file.path).name, _partition(file)


def _packed_identity(file: InputFile) -> tuple[object, ...]:
    """The first release recorded no fingerprint, so its files are read now if they are still as they were."""
    if file.details.fingerprint is None:
        if not file.is_unchanged():
            return _stamp(file)
        file.details.fingerprint = _fingerprint(file)
    return _identity(file)


def _covers(used: object, requested: object) -> bool:
    """A run's list of names may have gained some from its fit."""
    return set(requested) <= set(used) if isinstance(used, list) and isinstance(requested, list) else used == requested


def _how_to_replace(run: str | None) -> str:
    return f"To replace those rows, append that run's files again with --run-name {run}."
