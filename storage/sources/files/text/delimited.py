"""CSV and TSV input. `table` splits the lines into cells, and `cells` gives them their types."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import numpy as np
import pyarrow as pa

from .....quantization.errors import BadValueError, DataError, listing
from ....base.batches import record_batch, shown
from ...options import InputOptions, Patterns, Roles
from ...source import Batch
from ...unify import absence_notes, check_distinct
from ..format import FormatSurvey, each_file
from ..input_file import FilePiece, InputFile
from ..sampled import Budget, record_columns, recorded_columns, stop_of
from .cells import CellKind, Cells, column_type, is_undecided
from .header import HeaderError, check_header, check_spaced_rows, delimiter_without_header
from .lines import BLOCK_BYTES, TAIL_BYTES, Lines, Names, TextFormat, check_skipped_line, open_lines
from .quoting import ESCAPE_ADVICE, NO_QUOTE_ADVICE
from .table import Table, stated_delimiter

_LAYOUT_ADVICE = (
    "If a title stands above the header, skip its lines with --skip-rows. Otherwise give the separator with "
    "--delimiter, and quote any value that holds it, such as a vector or a number with a decimal comma (--decimal)."
)
_HEAD_BYTES, _HEAD_LINES = 2**15, 64


class _Sample:
    """How many cells of each kind a file's columns have, and the warnings about its header and its quotes."""

    def __init__(self, file: InputFile, options: InputOptions, roles: Roles, budget: Budget) -> None:
        self._cells, self._budget, self.rows, self.pieces = Cells(options), budget, 0, list[FilePiece]()
        self.notes: dict[str, str] = {}
        file.details.delimiter, file.details.width = None, 0
        with open_lines(file, options) as lines:
            head = lines.peek(_HEAD_BYTES)[:_HEAD_LINES]
            check_spaced_rows([line for line in head if line], options)
            if options.no_header and not stated_delimiter(options):
                file.details.delimiter = delimiter_without_header(head, options)
            table = Table(file, lines, options)
            self.names, self.counts = tuple(table.names), np.zeros((len(table.names), len(CellKind)), np.int64)
            if not self.names:
                return
            keys = {name.casefold() for name in roles.keys}
            self._is_key = np.array([name.casefold() in keys for name in self.names])
            if 2 * self._add_head(file, table) > self.rows:
                raise DataError(_ragged_message(table, head, options))
            if not options.no_header and not options.has_header:
                self.notes["header"] = check_header(table.header, self.counts, self._cells, roles, file.path)
            check_distinct(self.names, "the header")
            if options.no_header:
                self._check_inherited(file, table, options, roles)
            else:
                levels = len(list(takewhile(lambda name: not name, table.header)))
                file.details.index = dict.fromkeys(self.names[:levels])
            if self.rows or table.empty_rows or not lines.at_end:
                self.pieces = lines.stream.pieces(lines.position, lines.at_end, not file.details.multiline)
            if lines.stream.plain and not file.details.multiline and not lines.at_end and self._undecided().any():
                with suppress(DataError):  # The tail may start inside a quote. Real faults are met when it is read.
                    tail = max(file.size - min(budget.bytes, TAIL_BYTES), lines.position)
                    for _, block in table.blocks(tail, math.inf, TAIL_BYTES):
                        self._add(table, block)
            if options.no_header:
                width = file.details.width = table.filled_width
                self.names, self.counts = self.names[:width], self.counts[:width]

    def _check_inherited(self, file: InputFile, table: Table, options: InputOptions, roles: Roles) -> None:
        """Without a header, no name tells an append that a file's rows start on another line than the last run's."""
        if not roles.inherited:
            return
        first = table.header + [""] * (len(self.names) - len(table.header))
        below = self.counts.copy()
        below[range(len(first)), self._cells.classify(pa.array(first, pa.string()))] -= self.rows > 0

        def doubt(fields: list[str]) -> str | None:
            """None if the fields are a row, "" if they are surely a header, and otherwise the warning."""
            with suppress(HeaderError):
                return check_header(fields, below, self._cells, Roles(), file.path)
            return None

        def is_row(line: bytes) -> bool:
            fields = [field.strip() for _, row in table.rows(line) for field in row[: len(first)]]
            return len(fields) == len(first) and 2 * fields.count("") < len(first) and doubt(fields) is None

        check_skipped_line(file, options, roles, is_row)
        if "no_header" in roles.inherited and self.rows > 1 and doubt(first) == "":
            raise DataError(
                f"the last run had --no-header, but {shown(first)} reads as a header. If it is one, pass --skip-rows "
                f"{options.skip_rows + 1}. If it is data, pass --no-header."
            )

    def _undecided(self) -> np.ndarray:
        return is_undecided(self.counts, self._is_key)

    def _add_head(self, file: InputFile, table: Table) -> int:
        """Count the first rows' cells, and return the rows of the wrong length."""
        ragged = 0
        for position, block in table.blocks(0, math.inf, min(self._budget.bytes, 2**20)):
            ragged += self._add(table, block)
            file.details.multiline |= table.quoting.spans_lines(block)
            if "quotes" not in self.notes and (at := table.quoting.partly_quoted(block)) is not None:
                self.notes["quotes"] = (
                    f"In {file.path}, a value on line {table.lines.line_at(position + at)} goes on after its closing "
                    f"quote, and is read without its quotes. {NO_QUOTE_ADVICE}"
                )
            settled = self.rows >= self._budget.rows and not self._undecided().any()
            if settled or position + len(block) >= self._budget.bytes:
                break
        return ragged

    def _add(self, table: Table, block: bytes) -> int:
        """Count a block's cells, and return its rows of the wrong length. Past the head, only some columns matter."""
        cells, rows, problems = table.cells(block)
        columns = np.flatnonzero(self._undecided() | (self.rows < self._budget.rows))
        if rows and len(columns):
            if len(columns) < len(self.names):
                cells = pa.concat_arrays([cells[rows * column : rows * (column + 1)] for column in columns])
            places = np.repeat(columns * len(CellKind), rows) + self._cells.classify(cells)
            self.counts += np.bincount(places, minlength=self.counts.size).reshape(self.counts.shape)
        self.rows += rows
        return len(problems)


def _ragged_message(table: Table, head: list[str], options: InputOptions) -> str:
    advice = _LAYOUT_ADVICE
    if not options.escape and any('\\"' in line for line in head):
        advice = f"{ESCAPE_ADVICE} {advice}"
    if options.no_header:
        return f"most rows do not have as many fields as the first, {shown(table.header)}. {advice}"
    if table.has_empty_tail:
        advice = f"If that line is data, pass --no-header. {advice}"
    return f"most rows do not fit the header, read as {shown(table.names)}. {advice}"


class Delimited(TextFormat):
    """CSV and TSV files, with column types inferred from a sample."""

    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        found, budget = FormatSurvey(), Budget.shared_by(len(inputs), options)
        headers: dict[tuple[str, ...], tuple[np.ndarray, list[InputFile]]] = {}
        blank_files, notes, lengths = list[str](), dict[str, str](), list[int]()
        for file, sample in each_file(inputs, lambda file: _Sample(file, options, roles, budget)):
            found.pieces += sample.pieces
            if not sample.names:
                blank_files.append(file.path)
            notes = {topic: note for topic, note in sample.notes.items() if note} | notes
            lengths.append(sample.rows if sample.rows < budget.rows else 0)
            total, members = headers.setdefault(sample.names, (np.zeros_like(sample.counts), []))
            total += sample.counts
            members += [file] * bool(sample.pieces)
        namer, counts, groups = Names.of_user(roles, options), dict[str, np.ndarray](), []
        for header, (total, members) in headers.items():
            if members or not found.pieces:
                groups.append((namer.resolve(header), members))
                for name, column_counts in zip(groups[-1][0], total, strict=True):
                    counts[name] = counts.get(name, 0) + column_counts
        texts = Patterns(*options.text_columns)
        types = {
            name: pa.string() if name in texts else column_type(name, column_counts, roles, found.notes)
            for name, column_counts in counts.items()
        }
        for names, members in groups:
            is_text = len(names) == 1 and types[names[0]] == pa.string() and names[0] not in roles.as_used
            if members and is_text and not (names[0].isidentifier() and counts[names[0]][CellKind.VECTOR_TEXT]):
                raise DataError(f"{members[0].path} reads as one column of text, {shown(names[0])}. {_LAYOUT_ADVICE}")
        if found.pieces and (empty := [name for name, kind in types.items() if kind == pa.null()]):
            found.notes.append(f"The sample has no value in {listing(map(repr, empty))}, so that is not a feature.")
        if blank_files:
            found.notes.append(f"Skipped as having only empty rows: {listing(blank_files, 3)}.")
        found.notes += notes.values()
        columns = types.keys() - {name for file in inputs for name in file.details.index}
        is_one_feature = [types[name] == pa.float64() and roles.allows_feature(name) for name in columns] == [True]
        if is_one_feature and len(lengths) > 1 == len(set(lengths)) < lengths[0]:
            found.notes.append(
                f"Each file is one column of {lengths[0]:,} values, read as that many rows. If it is one row's vector, "
                "write its values on one line."
            )
        found.notes += absence_notes(group for group in groups if group[1])
        return record_columns(found, inputs, types, roles)

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        types, ignored = recorded_columns(piece.fragment.details.columns)
        reader, wanted = Cells(options), set(columns)
        with open_lines(piece.fragment, options) as lines:
            table = Table(piece.fragment, lines, options)
            names, groups = Names(types).resolve(table.names), dict[pa.DataType, list[int]]()
            for index, name in enumerate(names):
                if name not in ignored and (name in wanted or types[name] != pa.string()):
                    groups.setdefault(types[name], []).append(index)
            for _, block in table.blocks(piece.start, stop_of(piece), BLOCK_BYTES):
                cells, rows, problems = table.cells(block)
                arrays: dict[str, pa.Array] = {}
                for kind, indices in groups.items() if rows else ():
                    joined = pa.concat_arrays([cells[rows * index : rows * (index + 1)] for index in indices])
                    values, faults = reader.convert(joined, kind)
                    problems += [BadValueError(at % rows, names[indices[at // rows]], fault) for at, fault in faults]
                    arrays |= {names[index]: values[rows * at : rows * (at + 1)] for at, index in enumerate(indices)}
                schema = pa.schema([(name, types[name]) for name in columns if name in arrays])
                data = record_batch([arrays[name] for name in schema.names], schema, rows)
                yield from Batch(data, problems).slices(batch_rows)
            if table.empty_rows:
                yield Batch(record_batch([], pa.schema([]), 0), empty_rows=table.empty_rows)

    def row_lines(self, piece: FilePiece, options: InputOptions) -> Iterator[tuple[Lines, int, bytes, list[int]]]:
        with open_lines(piece.fragment, options) as lines:
            table = Table(piece.fragment, lines, options)
            for position, block in table.blocks(piece.start, stop_of(piece), TAIL_BYTES):
                yield lines, position, block, [line for line, _ in table.rows(block)]
