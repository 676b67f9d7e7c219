"""Which format a file has, from its first bytes or else its name."""

import re

import pyarrow as pa

from ....quantization.errors import ConfigError, DataError, listing
from ..options import InputOptions
from .arrays.vectors import VECTOR_TYPES, matching_formats
from .foreign import foreign_format
from .format import each_file
from .input_file import InputFile

_SUFFIXES = {
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "tfrecord": "tfrecord tfrecords tfrec tfr",
    "npy": "npy",
    "npz": "npz",
    "safetensors": "safetensors",
    "csv": "csv tsv tab txt vec",
    "jsonl": "jsonl ndjson json",
    **{name: name for name in VECTOR_TYPES},
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"FEA1\0": "arrow",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
}
_COMPRESSION = {
    "gzip": re.compile(rb"\x1f\x8b\x08|\x78[\x01\x9c\xda]|\x78\x5e(?![ -~\t\r\n]{8})"),  # Arrow's gzip reads zlib too.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
}
_SAFETENSORS = re.compile(rb'(?s)....\0\0\0\0\{\s*["}]')
_HEAD_BYTES = 64
_PACKED_SUFFIX = r"\.(gz|gzip|zlib|deflate|zz|zst|bz2)"
_ROW_FORMATS = ("tfrecord", "csv", "jsonl")
_OFTEN_NOT_DATA = (".txt", ".json")
_SAME_READER = {"tsv": "csv", **dict.fromkeys(("npy", "npz", "safetensors", "binary", *VECTOR_TYPES), "numpy")}


def named_format(path: str) -> str | None:
    """The format that a name such as `a.csv.gz` or `train.tfrecord-00000-of-00002` states."""
    name = re.sub(rf"(-\d+-of-\d+)?({_PACKED_SUFFIX})?$", "", path.lower(), count=1)
    return _BY_SUFFIX.get(name.rpartition("/")[2].partition(".")[2].rpartition(".")[2])


def reader_name(format_name: str) -> str:
    """The name of the reader for a format. Some formats share one."""
    return _SAME_READER.get(format_name, format_name)


def _is_tfrecord(head: bytes) -> bool:
    if head[4:8] != bytes(4) and head[:8].isascii():  # Spares loading the kernels for text.
        return False
    from ...tfrecord import starts_with_header

    return starts_with_header(head)


def _format_by_header(head: bytes, named: str | None) -> str | None:
    # A TFRecord file starts with a length too, and its checksum may read as the start of JSON.
    if _SAFETENSORS.match(head) and (named == "safetensors" or not _is_tfrecord(head)):
        return "safetensors"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def _is_text(head: bytes, encoding: str) -> bool:
    text = head.decode(encoding, errors="replace").removesuffix("\ufffd")  # The last character may be cut.
    return not re.search(r"[\0-\x08\x0e-\x1f\ufffd]", text)


def _compressed_error(codec: str) -> DataError:
    return DataError(f"it is compressed with {codec} as a whole, and its format needs to seek. Unpack it.")


def _refuse_header(opened: pa.NativeFile, size: int, head: bytes) -> None:
    """Raise `DataError` if a file that might pass for headerless binary has a header."""
    if problem := foreign_format(head):
        raise DataError(problem)
    if fitting := matching_formats(opened, size):
        flags = " or ".join(f"--input-format {name} for {VECTOR_TYPES[name]} values" for name in fitting)
        raise DataError(f"it starts with the header of a vector file. Pass {flags}.")


def _recognize(file: InputFile, options: InputOptions) -> str:
    """Detect the format. Sets `details.compression`."""
    stated, named = options.input_format, named_format(file.path)
    if stated and stated != "binary" and reader_name(stated) not in _ROW_FORMATS:
        return stated
    with file.open() as opened:
        head = opened.read(_HEAD_BYTES)
        known = _format_by_header(head, named)
        if stated == "binary":
            if known:
                raise DataError(
                    f"it starts with the header of {known}, so it is not headerless. Leave --input-format out."
                )
            return named if named in VECTOR_TYPES else stated
        if known and not stated:
            return known
        if not stated and head[:4] in (b"PAR1", b"PARE") and opened.read_at(4, file.size - 4) == head[:4]:
            return "parquet"  # An encrypted one, whose first page cannot tell it from text that starts with "PARENT".
        codec = next((name for name, magic in _COMPRESSION.items() if magic.match(head)), None)
        # `--width` may be meant for the arrays beside this file, or be left from the run before an append.
        has_rows = named in _ROW_FORMATS and (codec or _is_text(head, options.encoding) or _is_tfrecord(head))
        if not stated and not has_rows and (options.width or named in VECTOR_TYPES):
            if codec and re.search(f"{_PACKED_SUFFIX}$", file.path.lower()):
                raise _compressed_error(codec)
            if named in VECTOR_TYPES:
                return named
            _refuse_header(opened, file.size, head)
            return "binary"
        if _is_tfrecord(head):  # Before the compression, because a length can look like its magic bytes.
            return stated or "tfrecord"
        if codec and named != "npy":
            file.details.compression = codec
            opened.seek(0)
            head = pa.CompressedInputStream(opened, codec).read(32)
            if not stated and _format_by_header(head, named):
                raise _compressed_error(codec)
            if _is_tfrecord(head) or not head:
                return stated or "tfrecord"
        elif head.startswith(b"version https://git-lfs") or not (stated or named):
            _refuse_header(opened, file.size, head)
    if known := stated or named:
        return known
    if head.startswith(b"\xff\xff\xff\xff"):
        return "arrow"
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head):
        return "jsonl"
    advice = "Give it with --input-format, or for headerless binary give --dtype and --width."
    if re.fullmatch(rb"[ -~\t\r\n]{16,}", head):
        advice = "It is text: give --input-format csv or --input-format jsonl."
    raise DataError(
        f"neither its name nor its first bytes tell its format. {advice} "
        "If it is not data, use a glob that leaves it out."
    )


def recognize(inputs: list[InputFile], options: InputOptions, notes: list[str]) -> list[InputFile]:
    """The files that hold data, each with its `format`."""
    empty = [file.path for file in inputs if not file.size]
    if empty:
        notes.append(f"Skipped as empty (0 bytes): {listing(empty, 3)}.")
    groups: dict[str | None, list[InputFile]] = {}
    for file, name in each_file([file for file in inputs if file.size], lambda file: _recognize(file, options)):
        file.format = name
        groups.setdefault(file.found_in, []).append(file)
    strays = set()
    for given, members in groups.items():
        if given is None:
            continue
        sure = {reader_name(file.format): file for file in members if not file.path.endswith(_OFTEN_NOT_DATA)}
        kinds = sure or {reader_name(file.format): file for file in members}
        if len(kinds) > 1:
            first, second, *_ = kinds.values()
            raise ConfigError(
                f"--input {given} mixes formats: {first.path} is {first.format} and {second.path} is {second.format}. "
                "Pick the data with a glob, or give each format its own --input."
            )
        strays |= {
            file.path
            for file in members
            if reader_name(file.format) not in kinds or (sure and file.path.endswith(".txt"))
        }
    if strays:
        notes.append(f"Skipped as not in the format of the files beside them: {listing(sorted(strays), 3)}.")
    return [file for file in inputs if file.size and file.path not in strays]
