"""A CSV file's names and cells. pyarrow splits the lines."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .....quantization.errors import BadValueError
from ....base.batches import MAX_RECORD_BYTES, WHOLE_ROW
from ...options import InputOptions
from ..input_file import InputFile
from ..sampled import LARGER_SAMPLE, check_column_count
from .lines import BLOCK_BYTES, Lines
from .quoting import ESCAPE_ADVICE, Quoting

DELIMITERS = "\t;,|"


@lru_cache(64)
def _sniffed(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    try:
        return sniffer.sniff(header, DELIMITERS).delimiter
    except csv.Error:  # A single column.
        return ","


def stated_delimiter(options: InputOptions) -> str | None:
    """The delimiter that the options give, if any."""
    return options.delimiter or ("\t" if options.input_format == "tsv" else None)


class Table:
    """A file, read from its header on.

    An empty row is skipped, since spreadsheets leave them. If it has a field for every column it could also be a row
    of missing values: that is kept under --keep-empty-rows, and else counted in `empty_rows`. In a file of one column,
    an empty line is such a row.

    Attributes:
        header: The fields of the first line, without the empty ones at its end.
        filled_width: The columns up to the last that has had a value. Without a header, only the sample tells whether
            an empty last field is a column or follows a trailing separator.
    """

    def __init__(self, file: InputFile, lines: Lines, options: InputOptions) -> None:
        csv.field_size_limit(MAX_RECORD_BYTES)
        self.lines, self._first_row, self._multiline = lines, b"", file.details.multiline
        self.start, self.empty_rows, leading = lines.position, 0, bytearray()
        self._keep_empty, self._no_header = options.keep_empty_rows, options.no_header
        stated = stated_delimiter(options) or file.details.delimiter
        quote = "" if options.quote == "none" or options.no_header else options.quote or '"'
        blank = f" \r\n{quote}{stated or ''}{'' if stated and options.no_header else DELIMITERS}".encode()
        while not (line := lines.take()).strip(blank) and not lines.at_end:
            if options.no_header:
                leading += line
        self.delimiter = stated or _sniffed(line[:1024].decode(errors="ignore").strip("\r\n"))
        self.quoting = Quoting(options, self.delimiter)
        # Where spaces separate the fields, a no-break space is a value: word vectors have one for it.
        self._trim = pc.ascii_trim_whitespace if self.delimiter == " " else pc.utf8_trim_whitespace
        line = self.quoting.closed(lines, line)
        if line.count(self.delimiter.encode()) > 2**20:
            check_column_count(2**20)
        self.header = [name.strip() for name in next(self._reader(line), [])]
        fields = len(self.header)
        has_row = bool(line.strip(blank))
        while self.header and not self.header[-1]:
            self.header.pop()
        self.has_empty_tail = fields > len(self.header)
        check_column_count(len(self.header))
        self.names = [name or f"column_{index}" for index, name in enumerate(self.header)]
        self.filled_width = self._fewest_fields = file.details.width or max(len(self.header), 1)
        if options.no_header and has_row:
            self.names = [f"f{index}" for index in range(file.details.width or fields)]
            self._first_row = bytes(leading) + line

    def _reader(self, block: bytes) -> Any:
        text = io.StringIO(block.decode(), newline="")
        return csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, **self.quoting.for_csv())

    def blocks(self, start: int, stop: float, size: int) -> Iterator[tuple[int, bytes]]:
        """The position and text of the rows that begin in a range."""
        lines = self.lines
        if self._first_row and start <= self.start < stop:
            yield self.start, self._first_row
        while self._multiline and (ahead := start - lines.position) > 0 and not lines.at_end:
            self.quoting.closed(lines, lines.take(min(ahead, BLOCK_BYTES)))  # Only this tells where a row begins.
        lines.skip_to(start)
        while (position := lines.position) < stop and (block := lines.take(int(min(size, stop - position)))):
            whole = self.quoting.closed(lines, block)
            if not self._multiline and len(whole) > len(block) and lines.position > stop:
                lines.fail(
                    position + len(block),
                    f"is inside a quoted value of several lines, and the sample had none, so the file was split there. "
                    f"To have it read in order, {LARGER_SAMPLE}.",
                )
            yield position, whole

    def rows(self, block: bytes) -> Iterator[tuple[int, list[str]]]:
        """The line and fields of each row that is not empty. In a file of one column, `""` is a missing value."""
        reader, line, width = self._reader(block), 0, len(self.names)
        texts = self.quoting.standard(block).splitlines() if width == 1 and not self.quoting.escape else []
        for fields in reader:
            if any(field.strip() for field in fields) or (len(fields) == 1 and texts and b'"' in texts[line]):
                yield line, fields
            elif max(len(fields), 1) >= width:
                if self._keep_empty:
                    yield line, [""] * width
                else:
                    self.empty_rows += 1
            line = reader.line_num

    def _split_by_arrow(self, block: bytes, width: int) -> list[pa.Array]:
        names = [str(index) for index in range(width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(self.names) > 1,
                **self.quoting.for_arrow(),
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return [chunk for column in table.columns for chunk in column.chunks]

    def cells(self, block: bytes) -> tuple[pa.Array, int, list[BadValueError]]:
        """The trimmed cells column after column, the number of rows, and the rows with the wrong number of fields."""
        cells, rows, problems = self._cells(block)
        if self.filled_width < len(self.names):
            last = np.flatnonzero(pc.binary_length(cells).to_numpy())[-1:]
            self.filled_width = max([self.filled_width, *(last // rows + 1).tolist()])
        return cells, rows, problems

    def _cells(self, block: bytes) -> tuple[pa.Array, int, list[BadValueError]]:
        width, quote = len(self.names), self.quoting.quote
        # Arrow takes rows of one length, here with or without a last separator, and no padding before a quote.
        for fields in () if quote and f"{self.delimiter} {quote}".encode() in block else (width, width + 1):
            with suppress(pa.ArrowInvalid):
                cells = self._trim(pa.concat_arrays(self._split_by_arrow(block, fields)))
                filled = pc.binary_length(cells).to_numpy().reshape(fields, -1) > 0
                kept = filled.any(axis=0) | self._keep_empty
                if not filled[width:].any() and (width > 1 or kept.all()):  # Arrow reads "" as it does an empty line.
                    self.empty_rows += len(kept) - int(kept.sum())
                    cells = cells[: width * len(kept)]
                    return cells if kept.all() else cells.filter(np.tile(kept, width)), int(kept.sum()), []
        rows, problems = list[list[str]](), []
        for _, row in self.rows(block):
            if len(row) < self._fewest_fields or any(field.strip() for field in row[width:]):
                problems.append(BadValueError(len(rows), WHOLE_ROW, self._length_problem(row)))
                row = []
            rows.append(row[:width] + [""] * (width - len(row)))
        cells = pa.array([cell for column in zip(*rows, strict=True) for cell in column], pa.string())
        return self._trim(cells), len(rows), problems

    def _length_problem(self, row: list[str]) -> str:
        expected = f"the {'first rows' if self._no_header else 'header'} {len(self.names):,}"
        escaped = not self.quoting.escape and any(field.endswith("\\") for field in row)
        advice = ESCAPE_ADVICE if escaped else "Quote values that hold a separator."
        if self._no_header and len(row) > len(self.names):
            advice += f" If the last columns are empty in the first rows, {LARGER_SAMPLE}."
        return f"the row has {len(row):,} fields, and {expected}. {advice}"
