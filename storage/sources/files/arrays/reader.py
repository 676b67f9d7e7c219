"""The reader of array files. The matrix is the vector column `x`, and a piece is a range of rows."""

import math
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from .....quantization.errors import ConfigError, DataError, did_you_mean, listing
from ....base.batches import MAX_RECORD_BYTES, record_batch
from ...matrices import with_shape
from ...options import MATRIX, InputOptions, Roles
from ...source import Batch, Piece
from ..format import FormatSurvey, TypedFormat, each_file
from ..input_file import FilePiece, InputFile
from .dense import Array, headerless_array, npy_array, npz_arrays
from .safetensors import UnsupportedTensor, safetensors_arrays
from .sparse import SparseMatrix, join_sparse_parts
from .vectors import VECTOR_TYPES, vector_file

_BATCH_BYTES = 2**27  # A full batch of float64 features.
_Member = Array | SparseMatrix


@contextmanager
def _arrays(file: InputFile, options: InputOptions) -> Iterator[Mapping[str, _Member]]:
    with file.open() as opened, ExitStack() as stack:
        try:
            if file.format == "binary":
                yield {MATRIX: headerless_array(opened, file.size, options)}
            elif file.format in VECTOR_TYPES:
                yield {MATRIX: vector_file(opened, file.size, file.format, options)}
            elif file.format == "safetensors":
                yield safetensors_arrays(opened, file.size)
            elif file.format == "npz" or opened.read_at(2, 0) == b"PK":
                file.format = "npz"
                yield join_sparse_parts(npz_arrays(opened, stack))
            else:
                yield {MATRIX: npy_array(opened, 0, file.size)}
        except (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError) as error:
            raise pa.ArrowInvalid(str(error)) from None


def _chosen_members(arrays: Mapping[str, _Member], options: InputOptions, roles: Roles) -> dict[str, str]:
    """The member behind each column: those that the user names as columns, and the matrix."""
    chosen = {name: name for name in arrays if name in roles.as_used and name != options.member}
    if options.member:
        if options.member not in arrays:
            close = did_you_mean(options.member, arrays)
            raise ConfigError(f"--member: it has no array {options.member!r}.{close} It has {listing(arrays)}.")
        is_named = options.member in roles.as_feature.names or options.member in roles.sparse
        return chosen | {options.member if is_named else MATRIX: options.member}
    if len(chosen) == len(arrays) or any(roles.names_feature(name) or name in roles.sparse for name in chosen):
        return chosen
    others = [name for name in arrays if name not in chosen]
    matrices = [name for name in others if len(arrays[name].shape) > 1]
    if len(others) > 1 and not matrices:
        raise ConfigError(
            f"its arrays, {listing(arrays)}, have one dimension each. If each is one row's vector, save them as one "
            "matrix with numpy.stack. If each is a column, name the features among them with --features."
        )
    if len(matrices or others) != 1:
        choice = listing(matrices or arrays)
        raise ConfigError(f"it holds the arrays {choice}. Name the one with the features with --member.")
    return {MATRIX: (matrices or others)[0]} | chosen


def _other_checkpoint_shards(inputs: list[InputFile], options: InputOptions) -> list[InputFile]:
    """The safetensors files that lack `--member`, if the files are a model's shards, which share no tensor's name.

    Files that do share one are shards of rows. One that lacks the member is then an error, and is not left out.
    """
    shards = [file for file in inputs if file.format == "safetensors"]
    if not options.member or len(shards) < 2:
        return []

    def tensor_names(file: InputFile) -> set[str]:
        with _arrays(file, options) as arrays:
            return set(arrays)

    held = list(each_file(shards, tensor_names))
    counts = Counter(name for _, names in held for name in names)
    if max(counts.values()) > 1:
        return []
    if options.member not in counts:
        close = did_you_mean(options.member, counts)
        raise ConfigError(f"--member: no file has the tensor {options.member!r}.{close} They have {listing(counts)}.")
    return [file for file, names in held if options.member not in names]


def _member_notes(inputs: list[InputFile]) -> list[str]:
    """Of the arrays that are not read, and of tensors that may be the layers of a model rather than rows."""
    notes = []
    if unread := dict.fromkeys(name for file in inputs for name in file.details.unread):
        notes.append(f"The arrays {listing(unread)} are not read. Name one with --id, --label or --keep.")
    matrices = {file.details.members.get(MATRIX) for file in inputs if file.format == "safetensors"} - {None}
    if len(matrices) > 1:
        names = listing(sorted(map(str, matrices)), 3)
        notes.append(f"The tensors {names} are read as the rows of one matrix. For only one, name it with --member.")
    return notes


def _is_flat(array: _Member) -> bool:
    return isinstance(array, Array) and len(array.shape) == 1 and not array.dtype.names


def _flat_matrix(used: Mapping[str, _Member]) -> str | None:
    """The column of the matrix, or of the only array, if that has one dimension."""
    name = next(iter(used)) if len(used) == 1 else MATRIX
    return name if name in used and _is_flat(used[name]) else None


def _used(arrays: Mapping[str, _Member], members: dict[str, str], options: InputOptions) -> dict[str, _Member]:
    """The array of each column. `--width` cuts a matrix of one dimension into rows."""
    used = {name: arrays[member] for name, member in members.items()}
    name = _flat_matrix(used)
    if name and isinstance(flat := used[name], Array) and options.width and options.width > 1:
        rows, rest = divmod(flat.shape[0], options.width)
        if rest:
            raise DataError(f"its {flat.shape[0]:,} values do not make rows of {options.width:,}. Check --width.")
        used[name] = replace(flat, shape=(rows, options.width))
    return used


def _flat_notes(inputs: list[InputFile]) -> list[str]:
    """Of matrices with one dimension. Raises `DataError` if they look like a file for each vector.

    An array that the user named as a feature may well be a column, so it gets at most a warning.
    """
    flat = [file for file in inputs if file.details.flat_length > 1]
    for length, count in Counter(file.details.flat_length for file in flat).most_common(1):
        first = next(file for file in flat if file.details.flat_length == length)
        is_named = MATRIX not in (first.details.members or [MATRIX])
        if is_named and count == 1:
            return []
        if count > 1 and not is_named:
            raise DataError(
                f"{count:,} files, such as {first.path}, hold a one-dimensional array of the shape ({length},). "
                f"If each is one row's vector, pass --width {length}. If they hold a single feature, give a width of 1."
            )
        return [
            f"{first.path} holds a one-dimensional array, read as {length:,} rows of one feature. If it is one or "
            "more vectors, give their length with --width."
        ]
    return []


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim > 1:
        width = math.prod(values.shape[1:])
        return pa.FixedSizeListArray.from_arrays(_to_arrow(values.reshape(-1)), width)
    if values.dtype.kind == "V" and values.dtype.itemsize == 2:  # How NumPy saves a bfloat16.
        values = values.view(np.uint16)
    return pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))


def _columns(name: str, values: np.ndarray | pa.Array) -> dict[str, pa.Array]:
    if not isinstance(values, np.ndarray):
        return {name: values}
    if values.dtype.names and values.ndim == 1:
        return {field: _to_arrow(values[field]) for field in values.dtype.names}
    return {name: _to_arrow(values[:, 0] if name != MATRIX and values.shape[1:] == (1,) else values)}


def _fields(name: str, array: _Member) -> list[pa.Field]:
    if isinstance(array, SparseMatrix):
        return [pa.field(name, array.type)]
    if isinstance(array, UnsupportedTensor):
        raise DataError(f"its tensor holds {array.type_name}. Save it as bfloat16, float16, float32 or float64.")
    if array.dtype.hasobject:
        raise DataError("it holds pickled Python objects, which featpack never loads. Save an array of numbers.")
    if not array.shape or not 0 < array.row_bytes <= MAX_RECORD_BYTES:
        raise DataError(f"its shape {array.shape} has no rows of 1 byte to {MAX_RECORD_BYTES >> 20} MiB.")
    try:
        empty = _columns(name, np.empty((0, *array.shape[1:]), array.dtype))
    except pa.ArrowException:
        raise DataError(f"it holds {array.dtype}. Save the array as float16, float32 or float64.") from None
    is_record = bool(array.dtype.names) and len(array.shape) == 1
    shapes = {column: array.dtype[column].shape if is_record else array.shape[1:] for column in empty}
    return [with_shape(pa.field(column, values.type), shapes[column]) for column, values in empty.items()]


def _is_compressed(member: _Member) -> bool:
    array = member.parts["data"] if isinstance(member, SparseMatrix) else member
    return isinstance(array.source, zipfile.ZipExtFile)


class Arrays(TypedFormat):
    """`.npy`, `.npz`, safetensors, the benchmarks' vector files and headerless binary."""

    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        skipped = dict.fromkeys(file.path for file in _other_checkpoint_shards(inputs, options))
        found = super().survey([file for file in inputs if file.path not in skipped], options, roles)
        if skipped:
            found.notes.append(f"Skipped, as they do not hold {options.member!r}: {listing(skipped, 3)}.")
        found.notes += _member_notes(inputs)
        if not options.width and roles.stored is None:
            found.notes += _flat_notes(inputs)
        return found

    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[FilePiece]]:
        named = file.path.rpartition(".")[2].lower()
        if "input_format" in roles.inherited and named in VECTOR_TYPES and named != file.format:
            raise ConfigError(
                f"its name says {named}, but the last run had --input-format {file.format}. Pass the right one."
            )
        with _arrays(file, options) as arrays:
            members = {MATRIX: MATRIX}
            if file.format in ("npz", "safetensors"):
                members = file.details.members = _chosen_members(arrays, options, roles)
                file.details.unread = [name for name in arrays if name not in members.values()]
            used = _used(arrays, members, options)
            schema = pa.schema([field for name, array in used.items() for field in _fields(name, array)])
            if len({array.shape[0] for array in used.values()}) > 1:
                counts = listing(f"{members[name]} has {array.shape[0]:,}" for name, array in used.items())
                raise DataError(f"its arrays differ in their rows: {counts}.")
            rows = next(iter(used.values())).shape[0]
            file.details.flat_length = rows if (flat := _flat_matrix(used)) and roles.allows_feature(flat) else 0
            whole = Piece(file, 0, rows, rows * sum(array.row_bytes for array in used.values()), rows)
            return schema, [whole] if rows and any(map(_is_compressed, used.values())) else whole.split_evenly()

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        with _arrays(piece.fragment, options) as arrays:
            used = {
                name: array
                for name, array in _used(arrays, piece.fragment.details.members or {MATRIX: MATRIX}, options).items()
                if name in columns or (isinstance(array, Array) and array.dtype.names)
            }
            batch_rows = min(
                batch_rows,
                max(_BATCH_BYTES // max(sum(array.row_bytes for array in used.values()), 1), 1),
                *(a.batch_rows(piece.start, piece.stop) for a in used.values() if isinstance(a, SparseMatrix)),
            )
            readers = {name: array.rows(piece.start, piece.stop, batch_rows) for name, array in used.items()}
            for row in range(piece.start, piece.stop, batch_rows):
                data = {
                    key: array for name, rows in readers.items() for key, array in _columns(name, next(rows)).items()
                }
                schema = pa.schema([(name, array.type) for name, array in data.items()])
                yield Batch(record_batch(list(data.values()), schema, min(batch_rows, piece.stop - row)))
