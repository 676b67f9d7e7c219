"""From the user's paths to the ordered list of input files."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from ....quantization.errors import ConfigError, DataError, listing
from ...errors import AccessDeniedError
from ...filesystems import files
from ...filesystems.files import FileStat
from .input_file import FileDetails, InputFile
from .recognition import named_format

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(r"/(\.|_[^/=]*(/|$))")
# These two never hold the user's rows, so they are skipped without a warning.
_LEFTOVER = re.compile(
    r"/(_temporary|_spark_metadata|_delta_log|__MACOSX|__pycache__|\.(git|hoodie|cache|ipynb_checkpoints))/"
    r"|/(_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|\.(DS_Store|git\w+)|\._[^/]*)$"
)
_SIDECAR = re.compile(
    r"(readme|license|licence|notice|sha\d+sums|md5sums)(\.(txt|rst))?|.*\.(md|pbtxt|crc|py|ipynb|sh|sql|ya?ml|html)"
    r"|.*_\$folder\$|thumbs\.db|desktop\.ini|(feature_quantization_metadata|preprocessed_metadata_entry)\.json",
    re.IGNORECASE,
)
# Usually a log or statistics, but JSON Lines and TFRecord files get such names too.
_DOUBTFUL = re.compile(r".*\.(log|pb)|stats[._]tfrecord", re.IGNORECASE)
_WRITTEN_BY_JOB = re.compile(r"/(jobs/|manifest\.json$|([^/]+/)?part-[0-9a-f]{12}-)")
# What Hugging Face and TensorFlow Datasets write beside their data.
_METADATA_NAMES = ("state.json", "dataset_dict.json", "dataset_info.json", "features.json")
_MAX_METADATA_BYTES = 2**26
_TABLES = {
    "Delta": ("_delta_log", re.compile(r"/_delta_log/")),
    "Hudi": (".hoodie", re.compile(r"/\.hoodie/")),
    "Iceberg": ("metadata", re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")),
    "Lance": ("_versions", re.compile(r"/_versions/[^/]*\.manifest$")),
}
_LIST_FILES = "list its current files in a text file and pass --input @FILE"
_READ_AS_TABLE = f"Give the table's own folder as the only --input, and pick rows with --where. Or {_LIST_FILES}."
_TABLE_ADVICE = {
    "Hudi": f"Export the table as plain Parquet, or {_LIST_FILES}.",
    "Lance": "Give the table's own folder as the only --input, and pick rows with --where.",
}


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Orders paths folder by folder, with numbers in names compared as numbers."""
    return [
        ([int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,99})", name))], name)
        for name in path.split("/")
    ]


def find_files(paths: Sequence[str], output: str | None = None) -> list[InputFile]:
    """Each path is a file, a folder, a glob, or `@` and a text file of such paths. Files below `output` are left out.

    Raises `ConfigError` if a path gives no data file.
    """
    found: dict[str, InputFile] = {}
    for matched in files.parallel_map(lambda entry: _files_of(*entry, output), list(_unlisted(paths))):
        for file in matched:
            first = found.setdefault(file.path, file)
            first.notes = list(dict.fromkeys([*first.notes, *file.notes]))
    return [found[path] for path in sorted(found, key=natural_key)]


def _unlisted(paths: Sequence[str]) -> Iterable[tuple[str, str]]:
    """Each path, and the end of it that the user wrote. Only that part can be a glob."""
    for entry in paths:
        if not entry.startswith("@"):
            yield entry, entry
            continue
        path = files.absolute(entry[1:])
        content = files.read_if_present(path) if files.filesystem(path).stat(path) else None
        lines = [line.strip() for line in (content or b"").decode("utf-8-sig", "replace").splitlines() if line.strip()]
        if not lines or "\0" in lines[0]:
            raise ConfigError(f"--input {entry}: there is no text file {path} that lists paths, one on each line.")
        for line in lines:
            line = re.sub(r"^file:/+", "/", line)
            yield line if line.startswith("/") or files.is_remote(line) else f"{path.rpartition('/')[0]}/{line}", line


def _files_of(entry: str, typed: str, output: str | None) -> list[InputFile]:
    path = files.absolute(entry)
    system, denials = files.filesystem(path), list[AccessDeniedError]()
    # Rights may cover only what is below a folder, or only what a glob picks.
    with _noting_denial(denials):
        if single := system.stat(path):
            return [_input_file(single, path.rpartition("/")[0], None)]
    root, everything, notes = path, [], list[str]()
    with _noting_denial(denials):
        everything = list(system.walk(path))
    if not everything and (root := _glob_root(path, typed)) != path:
        everything = _matches(root, path[len(root) + 1 :])
    elif not everything and denials:
        raise denials[0]
    elif not everything:
        files.check_link(path)
    if everything and not (everything := _without_output(everything, output, notes)):
        raise ConfigError(
            f"--input {entry}: its files are in the output's folder, {output}, where nothing is read as input. "
            "Give --output a folder of its own."
        )
    if kind := _table_kind(root, everything, notes):
        problem = f"--input {entry} is in a {kind} table, whose folders still hold deleted and superseded files."
        if root == path:
            raise ConfigError(f"{problem} {_TABLE_ADVICE.get(kind, _READ_AS_TABLE)}")
        notes.append(f"{problem} Make sure that the glob picks only current ones.")
    data = _data_files(_without_metadata(everything, notes), root, path, notes)
    if not data:
        others = f" It has only {listing(sorted(file.path[len(root) + 1 :] for file in everything), 3)}."
        raise ConfigError(
            f"--input {entry}: there are no files there{' that hold data.' + others if everything else '.'}"
        )
    chosen = [_input_file(file, root, entry) for file in data]
    chosen[0].notes = notes
    return chosen


@contextmanager
def _noting_denial(denials: list[AccessDeniedError]) -> Iterator[None]:
    try:
        yield
    except AccessDeniedError as error:
        denials.append(error)


def _glob_root(path: str, typed: str) -> str:
    """The folders of `path` before its first wildcard, or all of it.

    The working directory, the home folder and a list's folder are never patterns. Nor is a folder such as `exp[1]`
    that exists, since as a pattern it would match its sibling `exp1` and not itself.
    """
    steps = path.split("/")
    written = [step for step in os.path.normpath(re.sub(r"^~[^/]*", ".", typed)).split("/") if step not in (".", "..")]
    first = 3 if files.is_remote(path) else 0  # A bucket's name is no pattern either.
    if not files.is_remote(typed):
        first = max(first, len(steps) - len(written))
    for index in range(first, len(steps)):
        if _WILDCARD.search(steps[index]) and not ("[" in steps[index] and _is_folder("/".join(steps[: index + 1]))):
            return "/".join(steps[:index])
    return path


def _is_folder(path: str) -> bool:
    if not files.is_remote(path):
        return os.path.isdir(path)
    with suppress(AccessDeniedError):
        return any(True for _ in files.filesystem(path).walk(path))
    return False


def _matches(root: str, pattern: str) -> list[FileStat]:
    """The files that a glob picks below `root`, and those below the folders that it picks."""
    system = files.filesystem(root)
    if files.is_remote(root):
        candidates = system.starting_with(f"{root}/{_WILDCARD.split(pattern)[0]}")
        return [file for file in candidates if _picks(pattern.split("/"), file.path[len(root) + 1 :].split("/"))]
    found: dict[str, FileStat] = {}  # A disk can be searched level by level, which spares the rest of the tree.
    for match in glob.glob(f"{glob.escape(root)}/{pattern}", recursive=True):
        match = match.rstrip("/")
        if not (single := system.stat(match)):
            files.check_link(match)
        found.update((file.path, file) for file in ([single] if single else system.walk(match)))
    return list(found.values())


def _picks(steps: list[str], names: list[str]) -> bool:
    if not steps or not names:
        return not steps
    if steps[0] == "**":
        return _picks(steps[1:], names) or _picks(steps, names[1:])
    return fnmatchcase(names[0], steps[0]) and _picks(steps[1:], names[1:])


def _note_skipped(notes: list[str], reason: str, paths: list[str]) -> None:
    if paths:
        notes.append(f"Skipped, {reason}: {listing(sorted(paths), 3)}.")


def _without_output(everything: list[FileStat], output: str | None, notes: list[str]) -> list[FileStat]:
    if not output:
        return everything
    inside = [file.path[len(output) :] for file in everything if file.path.startswith(f"{output}/")]
    foreign = [
        output + below
        for below in inside
        if named_format(below) and not _WRITTEN_BY_JOB.match(below) and not _is_companion(below)
    ]
    _note_skipped(notes, "as they are in the output's folder", foreign)
    return [file for file in everything if not file.path.startswith(f"{output}/")]


def _is_companion(below: str) -> bool:
    return bool(_LEFTOVER.search(below) or _SIDECAR.fullmatch(below.rpartition("/")[2]))


def _data_files(everything: list[FileStat], root: str, path: str, notes: list[str]) -> list[FileStat]:
    """Leaves out companions and hidden files. Whatever could hold rows is named in a note."""
    glob_asks_for_doubtful = root != path and _DOUBTFUL.fullmatch(path.rpartition("/")[2])
    data, hidden, doubtful = [], [], []
    for file in everything:
        below = file.path[len(root) :]
        if _is_companion(below):
            continue
        if _HIDDEN.search(below):
            hidden += [file.path] if file.size else []
        elif _DOUBTFUL.fullmatch(below.rpartition("/")[2]) and not glob_asks_for_doubtful:
            doubtful += [file.path] if file.size else []
        else:
            data.append(file)
    _note_skipped(notes, "as Spark skips names that start with _ or a dot", hidden)
    _note_skipped(notes, "as such a name is read only if --input gives it or its suffix", doubtful)
    return data


def _table_kind(root: str, everything: list[FileStat], notes: list[str]) -> str | None:
    """The table format that keeps its log below the folder, or above its partition folders."""
    top, denied = re.sub(r"(?<![/:])(/data)?(/[^/]*=[^/]*)*$", "", root, count=1), []
    for kind, (folder, marker) in _TABLES.items():
        if any(marker.search(file.path, len(root)) for file in everything):
            return kind
        try:
            if everything and any(marker.search(file.path) for file in files.filesystem(root).walk(f"{top}/{folder}")):
                return kind
        except (AccessDeniedError, PermissionError):
            denied.append(kind)
    if denied:
        notes.append(
            f"There is no right to check whether {top} is a {' or '.join(denied)} table. "
            "If it is, the input may hold deleted and superseded rows."
        )
    return None


def _metadata(file: FileStat) -> dict[str, Any] | None:
    """The content of a data set's metadata file, or None for any other file, even one of the same name."""
    name = file.path.rpartition("/")[2]
    if name not in _METADATA_NAMES or file.size > _MAX_METADATA_BYTES:
        return None
    content = files.read_bytes(file.path)
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        if name == "state.json" and b'"_data_files"' in content:
            raise DataError(f"{file.path} is damaged ({error!r}). Save the data set again.") from None
        return None
    if not isinstance(fields, dict):
        return None
    recognized = {
        "state.json": "_data_files" in fields,
        "dataset_dict.json": isinstance(fields.get("splits"), list),
        "dataset_info.json": isinstance(fields.get("features"), dict) or bool(fields.keys() & {"citation", "splits"}),
        "features.json": "pythonClassName" in fields
        or b'"tensorflow_datasets.' in content
        or (b'"_type"' in content and all(isinstance(value, dict | list) for value in fields.values())),
    }
    return fields if recognized[name] or not fields else None


def _without_metadata(everything: list[FileStat], notes: list[str]) -> list[FileStat]:
    """A saved Hugging Face data set lists its files in `state.json`. Others beside them are caches of `map`."""
    candidates = [file for file in everything if file.path.endswith(_METADATA_NAMES)]
    listed: dict[str, set[str]] = {}
    skipped = set()
    for file, fields in zip(candidates, files.parallel_map(_metadata, candidates), strict=True):
        if fields is None:
            continue
        skipped.add(file.path)
        folder, _, name = file.path.rpartition("/")
        if name == "dataset_dict.json":
            notes.append(f"{folder} holds several splits, and all are read. For one, give its folder as --input.")
        elif name == "state.json" and fields:
            try:
                listed[folder] = {f"{folder}/{entry['filename']}" for entry in fields["_data_files"]}
            except (LookupError, TypeError) as error:
                raise DataError(f"{file.path} is damaged ({error!r}). Save the data set again.") from None
    current = set[str]().union(*listed.values())
    if absent := current - {file.path for file in everything}:
        raise DataError(f"{min(absent)} is absent, but the data set's state.json lists it. Save the data set again.")
    arrows = {file.path for file in everything if file.path.endswith(".arrow")}
    unlisted = {path for path in arrows - current if path.rpartition("/")[0] in listed}
    others = [path for path in unlisted if not path.rpartition("/")[2].startswith("cache-")]
    _note_skipped(notes, "as the data set's state.json does not list them", others)
    skipped |= unlisted
    return [file for file in everything if file.path not in skipped]


def _input_file(file: FileStat, root: str, found_in: str | None) -> InputFile:
    """Partition folders count below the root, and where the root itself ends in some."""
    if re.search(r"[\ud800-\udfff]", file.path):
        raise DataError(f"the path {os.fsencode(file.path).decode(errors='backslashreplace')} is not UTF-8. Rename it.")
    partition: dict[str, str | None] = {}
    if "=" in file.path:
        above = len(re.sub(r"(/[^/=]+=[^/]*)*$", "", root, count=1))
        pairs = [folder.split("=", 1) for folder in file.path[above:].split("/")[:-1] if "=" in folder[1:]]
        partition = {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
    return InputFile(file.path, file.size, file.version, details=FileDetails(partition), found_in=found_in)
