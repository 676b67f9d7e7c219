"""JSON Lines input. pyarrow reads every block that fits the columns; in any other, each line is judged alone."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .....quantization.errors import BadValueError, DataError
from ....base.batches import WHOLE_ROW, record_batch, shown
from ...options import InputOptions, Patterns, Roles
from ...source import Batch
from ...unify import absence_notes
from ..format import FormatSurvey, each_file, stored_names
from ..input_file import FilePiece, InputFile
from ..sampled import Budget, record_columns, recorded_columns, stop_of
from .json_documents import AS_LINES, check_document
from .json_values import UNKNOWN_KEY, Shape, coerce
from .lines import BLOCK_BYTES, TAIL_BYTES, Lines, Names, TextFormat, check_skipped_line, open_lines

_FEW_LINES, _PART_LINES = 16, 512
_LINES_SUFFIX = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


def _blocks(lines: Lines, start: int, stop: float, size: int) -> Iterator[tuple[int, bytes]]:
    lines.skip_to(start)
    while (position := lines.position) < stop and (block := lines.take(int(min(size, stop - position)))):
        yield position, block


def _filled_lines(block: bytes) -> list[bytes]:
    return [line for line in map(bytes.strip, block.splitlines()) if line]


def _parts(rows: list[bytes]) -> Iterator[list[bytes]]:
    """Short runs of a block that pyarrow refused, most of which it will take."""
    return (rows[start : start + _PART_LINES] for start in range(0, len(rows), _PART_LINES))


def _whole_floats(shape: Shape, types: dict[str, pa.DataType]) -> list[str]:
    return [name for name, kind in types.items() if kind == pa.int64() and "whole" in shape.fields[name].kinds]


def _by_arrow(block: bytes, rows: list[bytes], schema: pa.Schema, whole_floats: Sequence[str]) -> pa.RecordBatch | None:
    """None unless each line is one object that fits the schema. `whole_floats` are integers written as floats."""
    written = schema
    for name in whole_floats:
        written = written.set(schema.get_field_index(name), pa.field(name, pa.float64()))
    if all(row.startswith(b"{") and row.endswith(b"}") for row in rows):
        with suppress(pa.ArrowInvalid):
            table = pyarrow.json.read_json(
                pa.BufferReader(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                pyarrow.json.ParseOptions(explicit_schema=written, unexpected_field_behavior="error"),
            )
            if len(table) == len(rows) and all((pc.max(pc.abs(table[n])).as_py() or 0) < 2**53 for n in whole_floats):
                return (table.cast(schema) if whole_floats else table).combine_chunks().to_batches()[0]
    return None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"it has the key {shown(next(a for a, b in pairwise(keys) if a == b))} twice")
    return values


def _record(line: bytes, namer: Names) -> dict[str, Any]:
    """Raises a `ValueError` that says what is wrong."""
    try:
        value = json.loads(line.decode(), object_pairs_hook=_distinct_keys)
        if not isinstance(value, dict):
            raise ValueError(f"it is {shown(value)}")
        return _distinct_keys(list(zip(namer.resolve(value), value.values(), strict=True)))
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"the line is not one JSON object ({reason}). Skip a title with --skip-rows.") from None


class _Sample:
    """The shape of a file's records. A block that pyarrow reads with the types so far has nothing new."""

    def __init__(self, file: InputFile, options: InputOptions, roles: Roles, budget: Budget, is_alone: bool) -> None:
        self.shape, self.pieces, self._namer = Shape(), list[FilePiece](), Names()
        self._roles, self._rows, self._bad, self._first_fault = roles, 0, 0, ""
        with open_lines(file, options) as lines:
            for position, block in _blocks(lines, 0, math.inf, min(budget.bytes, 2**20)):
                if not self._rows and lines.at_end and len(rows := _filled_lines(block)) == 1:
                    check_document(rows[0], bool(_LINES_SUFFIX.search(file.path)), is_alone, bool(roles.features))
                self._add(block)
                if position + len(block) >= budget.bytes:
                    break
            if 2 * self._bad > self._rows:
                raise DataError(f"it is not JSON Lines: for most lines, {self._first_fault} {AS_LINES}")
            if self._rows or not lines.at_end:
                self.pieces = lines.stream.pieces(lines.position, lines.at_end)
            if lines.stream.plain:
                for _, block in _blocks(lines, file.size - min(budget.bytes, TAIL_BYTES), math.inf, TAIL_BYTES):
                    self._add(block)
        check_skipped_line(file, options, roles, self._is_row)

    def _is_row(self, line: bytes) -> bool:
        with suppress(ValueError):
            return _record(line, self._namer).keys() <= self.shape.fields.keys()
        return False

    def _add(self, block: bytes) -> None:
        rows = _filled_lines(block)
        self._rows += len(rows)
        if len(rows) <= _FEW_LINES:
            self._learn(rows)
        elif not self._fits(block, rows):
            self._learn(rows[:_FEW_LINES])
            for part in _parts(rows[_FEW_LINES:]):
                if not self._fits(b"\n".join(part), part):
                    self._learn(part)

    def _fits(self, block: bytes, rows: list[bytes]) -> bool:
        types = {name: shape.type(name, self._roles, Patterns(), []) for name, shape in self.shape.fields.items()}
        return bool(types) and _by_arrow(block, rows, pa.schema(types), _whole_floats(self.shape, types)) is not None

    def _learn(self, rows: list[bytes]) -> None:
        for row in rows:
            try:
                record = _record(row, self._namer)
            except ValueError as error:
                self._bad, self._first_fault = self._bad + 1, self._first_fault or str(error)
            else:
                self.shape.learn(record)


class JsonLines(TextFormat):
    """Files with one JSON object per line, with column types inferred from a sample."""

    def survey(self, inputs: list[InputFile], options: InputOptions, roles: Roles) -> FormatSurvey:
        found, budget, whole = FormatSurvey(), Budget.shared_by(len(inputs), options), Shape()
        namer, groups = Names.of_user(roles, options), dict[tuple[str, ...], list[InputFile]]()
        for file, sample in each_file(inputs, lambda file: _Sample(file, options, roles, budget, len(inputs) == 1)):
            found.pieces += sample.pieces
            names = namer.resolve(sample.shape.fields)
            whole.merge(Shape(fields=dict(zip(names, sample.shape.fields.values(), strict=True))))
            if sample.pieces:
                groups.setdefault(tuple(names), []).append(file)
        texts = Patterns(*options.text_columns)
        types = {name: shape.type(name, roles, texts, found.notes) for name, shape in whole.fields.items()}
        found.notes += absence_notes(groups.items())
        whole_floats = _whole_floats(whole, types)
        for file in inputs:
            file.details.whole_floats = whole_floats
        return record_columns(found, inputs, types, roles)

    def read(self, piece: FilePiece, columns: list[str], options: InputOptions, batch_rows: int) -> Iterator[Batch]:
        types, ignored = recorded_columns(piece.fragment.details.columns)
        schema, wanted = pa.schema(types), stored_names(columns, [name for name in types if name not in ignored])
        whole_floats = piece.fragment.details.whole_floats
        with open_lines(piece.fragment, options) as lines:
            for _, block in _blocks(lines, piece.start, stop_of(piece), BLOCK_BYTES):
                rows = _filled_lines(block)
                if rows and (data := _by_arrow(block, rows, schema, whole_floats)) is not None:
                    yield from Batch(data.select(wanted)).slices(batch_rows)
                    continue
                for part in _parts(rows):
                    data = _by_arrow(b"\n".join(part), part, schema, whole_floats)
                    batch = _line_by_line(part, types, ignored, wanted) if data is None else Batch(data.select(wanted))
                    yield from batch.slices(batch_rows)

    def row_lines(self, piece: FilePiece, options: InputOptions) -> Iterator[tuple[Lines, int, bytes, list[int]]]:
        with open_lines(piece.fragment, options) as lines:
            for position, block in _blocks(lines, piece.start, stop_of(piece), TAIL_BYTES):
                yield lines, position, block, [index for index, line in enumerate(block.splitlines()) if line.strip()]


def _line_by_line(
    rows: list[bytes], types: dict[str, pa.DataType], ignored: frozenset[str], wanted: list[str]
) -> Batch:
    namer, problems = Names(types), []
    columns: dict[str, list[Any]] = {name: [None] * len(rows) for name in wanted}
    for row, line in enumerate(rows):
        name = WHOLE_ROW
        try:
            for name, value in _record(line, namer).items():
                if name not in types:
                    raise ValueError(UNKNOWN_KEY)
                if name not in ignored:
                    value = coerce(value, types[name])
                    if name in columns:
                        columns[name][row] = value
        except (ValueError, RecursionError) as error:
            problems.append(BadValueError(row, name.encode(errors="replace").decode(), str(error)))
    schema = pa.schema([(name, types[name]) for name in wanted])
    return Batch(record_batch([pa.array(columns[f.name], f.type) for f in schema], schema, len(rows)), problems)
