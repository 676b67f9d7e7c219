"""From the user's paths to the ordered list of input files."""

import glob
import json
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from ...quantization.errors import ConfigError, DataError, listing
from .. import files
from ..files import FileStat
from .format import InputFile
from .recognition import named_format

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = re.compile(r"/(\.|_[^/=]*(/|$))")
_LEFTOVER = re.compile(r"/(\.|_temporary|_spark_metadata/|_delta_log/|__MACOSX/)")
_SIDECAR = re.compile(
    r"(readme|license|licence|notice|sha\d+sums|md5sums)(\.(txt|rst))?|.*\.(md|pbtxt|pb|crc|py|ipynb|sh|sql|ya?ml|html|log)"
    r"|.*_\$folder\$|thumbs\.db|desktop\.ini|stats[._]tfrecord|(dataset_info|dataset_dict|state|features)\.json"
    r"|(feature_quantization_metadata|preprocessed_metadata_entry)\.json",
    re.IGNORECASE,
)
_TABLES = {
    "Delta": ("_delta_log", re.compile(r"/_delta_log/")),
    "Hudi": (".hoodie", re.compile(r"/\.hoodie/")),
    "Iceberg": ("metadata", re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")),
}


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Orders paths folder by folder, with numbers in names compared as numbers."""
    return [
        ([int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,99})", name))], name)
        for name in path.split("/")
    ]


def find_files(paths: Sequence[str], output: str | None = None) -> list[InputFile]:
    """Each path is a file, a folder, a glob, or `@` and a text file of such paths. Files below `output` are left out.

    `details` gets a file's partition values, and for `survey` the folder or glob that it was `found_in` and `notes`.
    """
    found: dict[str, InputFile] = {}
    for own in files.each(lambda given: _files_of(given, output), list(_unlisted(paths))):
        for file in own:
            found.setdefault(file.path, file)
    ordered = [found[path] for path in sorted(found, key=natural_key)]
    _note_links(ordered)
    return ordered


def _note_links(found: list[InputFile]) -> None:
    """Both are kept: a store that names files by their content links equal shards to one."""
    first: dict[str, str] = {}
    for file in found:
        if (
            not files.is_remote(file.path)
            and (twin := first.setdefault(os.path.realpath(file.path), file.path)) != file.path
        ):
            note = f"{file.path} and {twin} are links to one file, so its rows are packed twice."
            file.details["notes"] = [*file.details.get("notes", ()), note]


def _unlisted(paths: Sequence[str]) -> Iterable[str]:
    for given in paths:
        if not given.startswith("@"):
            yield given
            continue
        path = files.absolute(given[1:])
        content = files.read_if_present(path) if files.filesystem(path).stat(path) else None
        lines = [line.strip() for line in (content or b"").decode("utf-8-sig", "replace").splitlines() if line.strip()]
        if not lines or "\0" in lines[0]:
            raise ConfigError(f"--input {given}: there is no text file {path} that lists paths, one on each line.")
        for line in lines:
            line = re.sub(r"^file:/+", "/", line)
            yield line if line.startswith("/") or files.is_remote(line) else f"{path.rpartition('/')[0]}/{line}"


def _files_of(given: str, output: str | None) -> list[InputFile]:
    path = root = files.absolute(given)
    system = files.filesystem(path)
    if single := system.stat(path):
        return [_input_file(single, path.rpartition("/")[0], None)]
    everything, notes = list(system.walk(path)), []
    if not everything and (wild := re.search(r"/[^/]*[*?[]", path)):
        root = path[: wild.start()]
        everything = _matches(root, path)
    everything = [file for file in everything if not (output and file.path.startswith(f"{output}/"))]
    if kind := _table_kind(root, everything):
        problem = f"--input {given} is in a {kind} table, whose folders still hold deleted and superseded files."
        if root == path:
            raise ConfigError(
                f"{problem} Give the current files instead: repeat --input, or list them in a text file and pass "
                "--input @FILE. Or export the table as plain Parquet."
            )
        notes.append(f"{problem} Make sure that the glob picks only current ones.")
    chosen, hidden = [], []
    for file in _without_caches(everything, notes):
        below = file.path[len(root) :]
        if _SIDECAR.fullmatch(below.rpartition("/")[2]):
            continue
        if not _HIDDEN.search(below):
            chosen.append(_input_file(file, root, given))
        elif named_format(below) and not _LEFTOVER.search(below):
            hidden.append(file.path)
    if hidden:
        notes.append(f"Skipped, as Spark skips names that start with _: {listing(sorted(hidden), 3)}.")
    if not chosen:
        others = f" It has only {listing(sorted(file.path[len(root) + 1 :] for file in everything), 3)}."
        raise ConfigError(
            f"--input {given}: there are no files there{' that hold data.' + others if everything else '.'}"
        )
    if notes:
        chosen[0].details["notes"] = notes
    return chosen


def _matches(root: str, pattern: str) -> list[FileStat]:
    """The files that a glob picks, and those below the folders that it picks."""
    system = files.filesystem(pattern)
    if files.is_remote(pattern):
        steps = pattern[len(root) + 1 :].split("/")
        return [file for file in system.walk(root) if _picks(steps, file.path[len(root) + 1 :].split("/"))]
    found: dict[str, FileStat] = {}  # A disk can be searched level by level, which spares the rest of the tree.
    for match in glob.glob(pattern, recursive=True):
        match = match.rstrip("/")
        single = system.stat(match)
        found.update((file.path, file) for file in ([single] if single else system.walk(match)))
    return list(found.values())


def _picks(steps: list[str], names: list[str]) -> bool:
    if not steps or not names:
        return not steps
    if steps[0] == "**":
        return _picks(steps[1:], names) or _picks(steps, names[1:])
    return fnmatchcase(names[0], steps[0]) and _picks(steps[1:], names[1:])


def _table_kind(root: str, everything: list[FileStat]) -> str | None:
    """The table format that keeps its log below the folder, or above its partition folders."""
    top = re.sub(r"(?<![/:])(/data)?(/[^/]*=[^/]*)*$", "", root, count=1)
    for kind, (folder, marker) in _TABLES.items():
        if any(marker.search(file.path, len(root)) for file in everything):
            return kind
        if everything and any(marker.search(file.path) for file in files.filesystem(root).walk(f"{top}/{folder}")):
            return kind
    return None


def _without_caches(everything: list[FileStat], notes: list[str]) -> list[FileStat]:
    """A saved Hugging Face data set lists its files in `state.json`. Others beside them are caches of `map`."""
    listed: dict[str, set[str]] = {}
    for file in everything:
        folder, _, name = file.path.rpartition("/")
        if name == "dataset_dict.json":
            notes.append(f"{folder} holds several splits, and all are read. For one, give its folder as --input.")
        elif name == "state.json" and file.size < 2**26 and b'"_data_files"' in (state := files.read_bytes(file.path)):
            try:
                listed[folder] = {f"{folder}/{entry['filename']}" for entry in json.loads(state)["_data_files"]}
            except (ValueError, LookupError, TypeError) as error:
                raise DataError(f"{file.path} is damaged ({error!r}). Save the data set again.") from None
    if not listed:
        return everything
    if absent := set().union(*listed.values()) - {file.path for file in everything}:
        raise DataError(f"{min(absent)} is absent, but the data set's state.json lists it. Save the data set again.")
    return [
        file
        for file in everything
        if not file.path.endswith(".arrow") or file.path in listed.get(file.path.rpartition("/")[0], [file.path])
    ]


def _input_file(file: FileStat, root: str, found_in: str | None) -> InputFile:
    """Partition folders count below the root, and where the root itself ends in some."""
    details: dict[str, object] = {"found_in": found_in} if found_in else {}
    if "=" in file.path:
        above = len(re.sub(r"(/[^/=]+=[^/]*)*$", "", root, count=1))
        pairs = [folder.split("=", 1) for folder in file.path[above:].split("/")[:-1] if "=" in folder[1:]]
        if pairs:
            values = {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
            details["partition"] = values
    return InputFile(file.path, file.size, file.version, details=details)
