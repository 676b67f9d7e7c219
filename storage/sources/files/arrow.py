"""Arrow IPC files and streams. A piece counts record batches in fractions, so that a large one can be shared."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice

import pyarrow as pa

from ....quantization.errors import DataError
from ...filesystems import files
from ..options import InputOptions, Roles
from ..source import Batch, Piece
from .format import TypedFormat, row_place, stored_names
from .input_file import FilePiece, InputFile

_STEPS = 2**16
_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"  # Streams from before Arrow 0.15 have only its second half.
_RESIDENT_BYTES = 2**25
_CHECKED_BYTES = 2**26  # Checking a slice brings all its pages into memory.


@contextmanager
def _mapped(file: InputFile) -> Iterator[tuple[pa.NativeFile, Callable[[], None]]]:
    """The file, and a call that lets go of the pages read so far. One batch may be larger than memory."""
    with file.open() as opened:
        if files.is_remote(file.path):
            yield opened, lambda: None
            return
        mapping = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    yield pa.BufferReader(mapping), lambda: mapping.madvise(mmap.MADV_DONTNEED)


def _reader(opened: pa.NativeFile, fields: list[int] | None = None) -> pa.RecordBatchReader:
    magic, options = opened.read_at(6, 0), pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    if magic.startswith(b"FEA1"):
        raise DataError("it is a Feather file of version 1. Write it again as version 2, the default since 2020.")
    opened.seek(0)
    return (pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream)(opened, options=options)


def _batches(reader: pa.RecordBatchReader, first: int, stop: int) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(first, stop))
    return islice(reader, first, stop)


class Arrow(TypedFormat):
    """Arrow IPC files and streams."""

    def probe(self, file: InputFile, options: InputOptions, roles: Roles) -> tuple[pa.Schema, list[FilePiece]]:
        with _mapped(file) as (opened, release):
            reader = _reader(opened)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                count = reader.num_record_batches
                whole = Piece(file, 0, count * _STEPS, file.size, None)
                if count > 1:
                    parts = min(len(whole.split_evenly()), count)
                    bounds = [count * part // parts * _STEPS for part in range(parts + 1)]
                    return reader.schema, [
                        Piece(file, bounds[part], bounds[part + 1], file.size // parts, None) for part in range(parts)
                    ]
                return reader.schema, [whole] * count
            marker = _END_MARKER if opened.read_at(4, 0) == _END_MARKER[:4] else _END_MARKER[4:]
            if opened.read_at(len(marker), file.size - len(marker)) != marker:
                raise DataError("the Arrow stream is cut short: it has no end marker. Write it again and close it.")
            if files.is_remote(file.path):  # Counting its batches would be a pass of its own.
                file.details.uncounted = True
                return reader.schema, [Piece(file, 0, file.size * _STEPS, file.size, None)]
            count = 0
            for message in pa.ipc.MessageReader.open_stream(opened):
                count += message.type == "record batch"
                if count % 256 == 0:
                    release()
            return reader.schema, [Piece(file, 0, count * _STEPS, file.size, None)] * bool(count)

    def cut(self, piece: FilePiece, parts: int) -> list[FilePiece]:
        return [piece] if piece.fragment.details.uncounted else piece.split(parts)

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        with _mapped(piece.fragment) as (opened, release):
            names = _reader(opened).schema.names
            wanted = set(stored_names(columns, names))
            reader = _reader(opened, [index for index, name in enumerate(names) if name in wanted] or [0])
            first, resident = piece.start // _STEPS, 0
            for index, batch in enumerate(_batches(reader, first, -(-piece.stop // _STEPS)), first):
                batch.validate()
                start = len(batch) * max(piece.start - index * _STEPS, 0) // _STEPS
                stop = len(batch) * min(piece.stop - index * _STEPS, _STEPS) // _STEPS
                row_bytes = batch.get_total_buffer_size() / max(len(batch), 1)
                step = max(min(batch_rows, round(_CHECKED_BYTES / max(row_bytes, 1))), 1)
                for row in range(start, stop, step):
                    part = batch.slice(row, min(step, stop - row))
                    part.validate(full=True)  # Offsets come straight from the file.
                    yield Batch(part)
                    resident += int(row_bytes * len(part))
                    if resident > _RESIDENT_BYTES:
                        release()
                        resident = 0

    def row_location(self, piece: FilePiece, row: int, options: InputOptions) -> str:
        return row_place(_rows_before(piece.fragment.path, piece.fragment.version, piece.start) + row)


@lru_cache(64)
def _rows_before(path: str, version: str, start: int) -> int:
    if not start:
        return 0
    with _mapped(InputFile(path, 0, version)) as (opened, _):
        *whole, last = map(len, _batches(_reader(opened, [0]), 0, start // _STEPS + 1))
    return sum(whole) + last * (start % _STEPS) // _STEPS
