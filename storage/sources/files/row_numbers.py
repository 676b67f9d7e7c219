"""Row numbers within a file whose pieces count bytes or record batches, for values that go by position."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ...filesystems import files
from ..options import InputOptions
from .format import file_errors
from .formats import format_reader
from .input_file import FilePiece

_BATCH_ROWS = 2**16


def count_rows(piece: FilePiece, options: InputOptions) -> int:
    """A piece's rows, the bad ones included. Unless its file states them, this reads the piece."""
    if piece.rows is not None:
        return piece.rows
    with file_errors(piece.fragment):
        batches = format_reader(piece.fragment.format).read(piece, [], options, _BATCH_ROWS)
        return sum(len(batch.data) for batch in batches)


def number_rows(pieces: Sequence[FilePiece], options: InputOptions) -> dict[str, int]:
    """Each file's rows, by its path. Records in the file's details what `first_row` needs."""
    counts, totals = files.parallel_map(lambda piece: count_rows(piece, options), pieces), {}
    for path, pairs in groupby(zip(pieces, counts, strict=True), lambda pair: pair[0].fragment.path):
        starts, row = [], 0
        for piece, count in pairs:
            starts += [(piece.start, row)] * (piece.rows is None)
            row += count
        piece.fragment.details.row_starts, totals[path] = starts, row
    return totals


def first_row(piece: FilePiece, options: InputOptions) -> int:
    """The number of a piece's first row. The piece may have been cut or joined since `number_rows`."""
    starts = piece.fragment.details.row_starts
    if not starts:
        return piece.start
    start, row = starts[bisect_right(starts, piece.start, key=lambda pair: pair[0]) - 1]
    return row + (count_rows(replace(piece, start=start, stop=piece.start), options) if start < piece.start else 0)
