"""NumPy's `.npy` and `.npz`, and headerless binary. The matrix is the vector column `x`; a piece is a range of rows."""

import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ....quantization.base.serialization import NPY_HEADER_LOCK
from ....quantization.errors import ConfigError, DataError, did_you_mean, listing
from ...base.batches import MAX_RECORD_BYTES, pooled, record_batch
from ..options import MATRIX, InputOptions, Roles
from ..source import Batch, Piece
from .format import FormatSurvey, TypedFormat
from .input_file import FilePiece, InputFile

_HEADER_BYTES = 2**14
_BATCH_BYTES = 2**27  # A full batch of float64 features.
# An array in column order takes one read per column, or one pass if compressed, for each block of this size.
_BLOCK_BYTES, _COMPRESSED_BLOCK_BYTES = 2**25, 2**27


@dataclass
class _Array:
    """An array whose values start at `offset` in a file that can seek."""

    source: Any
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool = False

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def _fill(self, target: np.ndarray, offset: int) -> None:
        self.source.seek(self.offset + offset)
        if self.source.readinto(target.view(np.uint8)) != target.nbytes:
            raise DataError("the array is cut short. Write it again.")

    def rows(self, start: int, stop: int, batch_rows: int) -> Iterator[np.ndarray]:
        width, size, step = math.prod(self.shape[1:]), self.dtype.itemsize, batch_rows
        if self.fortran:
            block = _COMPRESSED_BLOCK_BYTES if isinstance(self.source, zipfile.ZipExtFile) else _BLOCK_BYTES
            step *= max(block // (batch_rows * self.row_bytes), 1)
        for first in range(start, stop, step):
            count = min(step, stop - first)
            values = pooled(self.dtype, count * width)
            if self.fortran:
                for column, target in enumerate(values.reshape(width, count)):
                    self._fill(target, (column * self.shape[0] + first) * size)
            else:
                self._fill(values, first * self.row_bytes)
            values = values.reshape((count, *self.shape[1:]), order="F" if self.fortran else "C")
            yield from (values[row : row + batch_rows] for row in range(0, count, batch_rows))


def _npy(source: Any, offset: int, size: int) -> _Array:
    """The array saved in the `size` bytes from `offset`."""
    source.seek(offset)
    head = io.BytesIO(source.read(min(size, _HEADER_BYTES)))
    if not head.getvalue().startswith(b"\x93NUMPY"):
        raise DataError(
            "it has no NumPy header. If it is headerless binary, give the values' type and the values in a row, "
            "such as --dtype float32 --width 128."
        )
    try:
        first_version = np.lib.format.read_magic(head) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        with NPY_HEADER_LOCK:
            shape, fortran, dtype = read(head)
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise DataError(f"its NumPy header is damaged ({str(error)[:200]}). Write it again.") from None
    array = _Array(source, offset + head.tell(), dtype, shape, fortran and len(shape) > 1)
    held, stated = size - head.tell(), math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and (held != stated or min(shape, default=0) < 0):
        problem = "is cut short" if held < stated else "has more after the array (save one array to a file)"
        raise DataError(f"it {problem}: the shape {shape} of {dtype} takes {stated:,} bytes, and it has {held:,}.")
    return array


def _headerless(source: pa.NativeFile, size: int, options: InputOptions) -> _Array:
    if not options.dtype or not options.width:
        raise ConfigError("headerless binary input needs --dtype and --width, such as --dtype float32 --width 128.")
    try:
        dtype = np.dtype("<u2" if options.dtype == "bfloat16" else options.dtype)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "fiu" or options.dtype in ("float", "int"):
        raise ConfigError(f"--dtype {options.dtype} is not a type of number such as float16, float32, bfloat16 or >f8.")
    rows, rest = divmod(size, options.width * dtype.itemsize)
    if rest:
        raise DataError(
            f"its {size:,} bytes are not a whole number of rows of {options.width:,} {options.dtype} values "
            f"({rest:,} are left over). Check --dtype and --width, and that the file is complete and has no header."
        )
    return _Array(source, 0, dtype, (rows, options.width))


def _members(opened: pa.NativeFile, stack: ExitStack) -> dict[str, _Array]:
    archive, arrays = stack.enter_context(zipfile.ZipFile(opened)), {}
    for info in archive.infolist():
        if info.filename.endswith(".npy"):
            source, offset = stack.enter_context(archive.open(info)), 0
            if info.compress_type == zipfile.ZIP_STORED:  # zipfile would read up to a place instead of seeking to it.
                lengths = struct.unpack("<HH", opened.read_at(4, info.header_offset + 26))
                source, offset = opened, info.header_offset + 30 + sum(lengths)
            arrays[info.filename.removesuffix(".npy")] = _npy(source, offset, info.file_size)
    if not arrays:
        raise DataError("it is a zip archive with no NumPy array in it. Unpack it, or save the table as CSV.")
    return arrays


@contextmanager
def _arrays(file: InputFile, options: InputOptions) -> Iterator[dict[str, _Array]]:
    with file.open() as opened, ExitStack() as stack:
        try:
            if file.format == "binary":
                yield {MATRIX: _headerless(opened, file.size, options)}
            elif file.format == "npz" or opened.read_at(2, 0) == b"PK":
                file.format = "npz"
                yield _members(opened, stack)
            else:
                yield {MATRIX: _npy(opened, 0, file.size)}
        except (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError) as error:
            raise pa.ArrowInvalid(str(error)) from None


def _chosen_members(arrays: dict[str, _Array], options: InputOptions, roles: Roles) -> dict[str, str]:
    """The member behind each column: those that the user names as columns, and the matrix."""
    chosen = {name: name for name in arrays if name in roles.as_used and name != options.member}
    if options.member:
        if options.member not in arrays:
            close = did_you_mean(options.member, arrays)
            raise ConfigError(f"--member: it has no array {options.member!r}.{close} It has {listing(arrays)}.")
        return chosen | {options.member if options.member in roles.as_feature.names else MATRIX: options.member}
    if any(map(roles.names_feature, chosen)):
        return chosen
    others = [name for name in arrays if name not in chosen]
    matrices = [name for name in others if len(arrays[name].shape) > 1] or others
    if len(matrices) != 1:
        raise ConfigError(f"it holds the arrays {listing(arrays)}. Name the one with the features with --member.")
    return {MATRIX: matrices[0]} | chosen


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim > 1:
        width = math.prod(values.shape[1:])
        return pa.FixedSizeListArray.from_arrays(_to_arrow(values.reshape(-1)), width)
    if values.dtype.kind == "V" and values.dtype.itemsize == 2:  # How NumPy saves a bfloat16.
        values = values.view(np.uint16)
    return pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))


def _columns(name: str, values: np.ndarray) -> dict[str, pa.Array]:
    if values.dtype.names and values.ndim == 1:
        return {field: _to_arrow(values[field]) for field in values.dtype.names}
    return {name: _to_arrow(values[:, 0] if name != MATRIX and values.shape[1:] == (1,) else values)}


def _fields(name: str, array: _Array) -> list[pa.Field]:
    if array.dtype.hasobject:
        raise DataError("it holds pickled Python objects, which featpack never loads. Save an array of numbers.")
    if not array.shape or not 0 < array.row_bytes <= MAX_RECORD_BYTES:
        raise DataError(f"its shape {array.shape} has no rows of 1 byte to {MAX_RECORD_BYTES >> 20} MiB.")
    try:
        empty = _columns(name, np.empty((0, *array.shape[1:]), array.dtype))
    except pa.ArrowException:
        raise DataError(f"it holds {array.dtype}. Save the array as float16, float32 or float64.") from None
    return [pa.field(column, values.type) for column, values in empty.items()]


class NumPy(TypedFormat):
    """`.npy`, `.npz` and headerless binary files."""

    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        found = super().survey(inputs, options, roles)
        if unread := dict.fromkeys(name for file in inputs for name in file.details.unread):
            found.notes.append(f"The arrays {listing(unread)} are not read. Name one with --id, --label or --keep.")
        return found

    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[FilePiece]]:
        with _arrays(file, options) as arrays:
            members = {MATRIX: MATRIX}
            if file.format == "npz":
                members = file.details.members = _chosen_members(arrays, options, roles)
                file.details.unread = [name for name in arrays if name not in members.values()]
            schema = pa.schema([field for name, member in members.items() for field in _fields(name, arrays[member])])
            used = {member: arrays[member] for member in members.values()}
            if len({array.shape[0] for array in used.values()}) > 1:
                counts = listing(f"{member} has {array.shape[0]:,}" for member, array in used.items())
                raise DataError(f"its arrays differ in their rows: {counts}.")
            rows = next(iter(used.values())).shape[0]
            whole = Piece(file, 0, rows, rows * sum(array.row_bytes for array in used.values()), rows)
            compressed = any(isinstance(array.source, zipfile.ZipExtFile) for array in used.values())
            return schema, [whole] if compressed and rows else whole.split_evenly()

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        with _arrays(piece.fragment, options) as arrays:
            members = piece.fragment.details.members or {MATRIX: MATRIX}
            used = {name: arrays[key] for name, key in members.items() if name in columns or arrays[key].dtype.names}
            batch_rows = min(batch_rows, max(_BATCH_BYTES // max(sum(a.row_bytes for a in used.values()), 1), 1))
            readers = {name: array.rows(piece.start, piece.stop, batch_rows) for name, array in used.items()}
            for row in range(piece.start, piece.stop, batch_rows):
                data = {
                    key: array for name, rows in readers.items() for key, array in _columns(name, next(rows)).items()
                }
                schema = pa.schema([(name, array.type) for name, array in data.items()])
                yield Batch(record_batch(list(data.values()), schema, min(batch_rows, piece.stop - row)))
