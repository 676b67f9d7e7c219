"""From what a caller holds in memory to chunks of Arrow rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ....quantization.errors import ConfigError, DataError, FeatpackError, listing
from ....quantization.kernels.frames import as_numpy, hugging_face_view, is_hugging_face
from ...base.columns import with_index_columns
from ..files.format import stated_index
from ..matrices import Shape, shapes_of, with_shapes
from ..options import MATRIX, InputOptions
from ..reshape import Conformer
from ..source import Batch
from ..unify import check_distinct, simple_type
from .rows import ARROW_ERRORS, Ignores, cells_array, cells_shape, copy_row, row_fields, rows_batch

_SLICE_BYTES = 2**24
_PROBED_ROWS = 64


@dataclass
class MemoryChunk:
    """Rows of one schema. They are converted a slice at a time, so a bfloat16 tensor is never whole as float32."""

    path: str
    """How messages name it."""
    rows: int
    convert: Callable[[int, int], pa.Table]
    """Takes the first row and the one after the last."""

    @classmethod
    def of(cls, path: str, data: pa.Table | pa.RecordBatch) -> "MemoryChunk":
        """A chunk of rows that are Arrow already."""
        table = data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
        return cls(path, len(data), lambda start, stop: table.slice(start, stop - start))

    @cached_property
    def _start(self) -> pa.Table:
        return self.convert(0, min(self.rows, _PROBED_ROWS))

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns, in the types of `simple_type`."""
        stored = self._start.schema
        check_distinct(stored.names, self.path)
        simple = pa.schema(((field.name, simple_type(field.type)) for field in stored), stored.metadata)
        return with_shapes(simple, shapes_of(stored))

    @cached_property
    def weight(self) -> int:
        """Roughly its bytes."""
        return int(self._start.nbytes * self.rows // max(len(self._start), 1))

    def read(self, start: int, stop: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """These rows, with those of `columns` that the chunk has."""
        present = set(self.schema.names)
        schema = pa.schema(self.schema.field(name) for name in columns if name in present)
        simplify = Conformer(schema, InputOptions(), {})
        step = max(_SLICE_BYTES * self.rows // max(self.weight, 1), 1)
        for first in range(start, stop, step):
            for batch in self.convert(first, min(first + step, stop)).select(schema.names).to_batches():
                yield simplify(Batch(batch)).data


def is_stream(data: Any) -> bool:
    """Whether this may give its rows only once, or has no known end."""
    return not isinstance(data, Sized) and (isinstance(data, Iterable) or hasattr(data, "__arrow_c_stream__"))


def stream_items(data: Any) -> Iterable[Any]:
    """The batches or rows of a stream, or of a collection of them."""
    if is_hugging_face(data):
        return hugging_face_view(data).iter(1024)
    return pa.RecordBatchReader.from_stream(data) if hasattr(data, "__arrow_c_stream__") else data


def is_column(value: Any) -> bool:
    """Whether the value has a cell for each of several rows, or else is one row's vector."""
    if isinstance(value, str | bytes) or row_fields(value) is not None:
        return False
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0


def table_chunk(path: str, data: Any, ignores: Ignores) -> MemoryChunk | None:
    """A matrix, a data frame, an Arrow table, a data set or a dict of columns as a chunk. None for anything else."""
    if is_hugging_face(data) and isinstance(data, Sized):
        view = hugging_face_view(data)
        return MemoryChunk(path, len(data), lambda start, stop: view[start:stop])
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        return MemoryChunk.of(path, _arrow_table(path, data, ignores))
    if isinstance(data, Mapping):
        return columns_chunk(path, data, ignores)
    if hasattr(data, "toarray") or getattr(data, "is_sparse", False) is True:
        raise ConfigError(f"{path} is a sparse matrix. Save it with scipy.sparse.save_npz for `featpack run`.")
    if not hasattr(data, "__array__"):
        return None
    if names := getattr(getattr(data, "dtype", None), "names", None):
        return columns_chunk(path, {name: data[name] for name in names}, ignores)
    if len(shape := list(np.shape(data))) < 2:
        raise ConfigError(
            f"{path} has the shape {shape}, which could be one row or one feature. Reshape it to [rows, features]."
        )
    return columns_chunk(path, {MATRIX: data}, ignores)


def _frame_table(frame: Any, ignores: Ignores) -> pa.Table:
    """Python objects are converted as cells where Arrow fails, and where Polars would give their addresses."""
    dtypes = list(map(str, getattr(frame, "dtypes", ())))
    if "Object" not in dtypes:
        try:
            return pa.table(frame)
        except ARROW_ERRORS:
            if "object" not in dtypes:
                raise
    names = list(frame.columns)
    objects = {at: name for at, name in enumerate(names) if dtypes[at].lower() == "object"}
    table = pa.table(frame[[name for at, name in enumerate(names) if at not in objects]])
    columns, labels, shapes = table.columns, table.column_names, shapes_of(table.schema)
    for at, name in objects.items():
        array, shapes[str(name)] = _cells(str(name), frame[name], ignores)
        columns.insert(at, array)
        labels.insert(at, str(name))
    return _shaped(pa.Table.from_arrays(columns, labels, metadata=table.schema.metadata), shapes)


def _shaped(table: pa.Table, shapes: Mapping[str, Shape]) -> pa.Table:
    if not any(len(shape) > 1 for shape in shapes.values()):
        return table
    return pa.Table.from_arrays(table.columns, schema=with_shapes(table.schema, shapes))


def _arrow_table(path: str, data: Any, ignores: Ignores) -> pa.Table:
    """A data frame's index becomes columns, which the schema marks as an index."""
    try:
        table = data if isinstance(data, pa.Table) else _frame_table(data, ignores)
    except FeatpackError:
        raise
    except ARROW_ERRORS as error:
        detail = "; ".join(map(str, error.args))
        raise DataError(
            f"{path}, a {type(data).__name__}, is not a table that Arrow can hold ({detail}). "
            "Give each column a name and one type, or pass a dict of arrays."
        ) from None
    index = stated_index(table.schema)
    for name, ends in list(index.items()):
        if ends and hasattr(data, "index"):
            table = table.append_column(name, pa.array(np.arange(*ends)))
        elif ends:  # An Arrow table keeps pandas' metadata through a sort or a filter, which makes it untrue.
            del index[name]
    return table.replace_schema_metadata(with_index_columns(pa.schema([]), list(index)).metadata)


def columns_chunk(path: str, columns: Mapping[Any, Any], ignores: Ignores) -> MemoryChunk:
    """Arrays, tensors, series or lists by name as a chunk."""
    for name, values in columns.items():
        if not is_column(values) or is_hugging_face(values) or hasattr(values, "columns"):
            raise ConfigError(
                f"{path} is a dict, and its {name!r} is a {type(values).__name__} rather than a column. "
                "Pass a dict of arrays, a list of rows, or with `tables` a dict of tables."
            )
    if len(lengths := {len(values) for values in columns.values()}) > 1:
        counts = listing(f"{name!r} has {len(values):,}" for name, values in columns.items())
        raise DataError(f"the columns of {path} differ in their number of rows: {counts}.")
    indexes = {name: values.index for name, values in columns.items() if hasattr(values, "iloc")}
    for first, second in pairwise(indexes):
        if not indexes[first].equals(indexes[second]):
            raise DataError(
                f"the series {first!r} and {second!r} of {path} have different indexes. Pass a data frame of them to "
                "pair their values by index, or their .to_numpy() to pair them by position."
            )
    held = [(str(name), *_sliceable(str(name), values, ignores)) for name, values in columns.items()]
    shapes = {name: shape for name, _, shape in held}

    def convert(start: int, stop: int) -> pa.Table:
        arrays = [_column_array(name, values[start:stop]) for name, values, _ in held]
        return _shaped(pa.Table.from_arrays(arrays, [name for name, *_ in held]), shapes)

    return MemoryChunk(path, max(lengths, default=0), convert)


def _sliceable(name: str, values: Any, ignores: Ignores) -> tuple[Any, Shape]:
    """A column whose every slice has one type, as an array's do. And the shape of its cells, if Arrow will lose it."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values, ()
    if str(getattr(values, "dtype", "")).lower() != "object":
        with suppress(*ARROW_ERRORS):
            if hasattr(values, "__arrow_c_stream__"):
                return pa.chunked_array(values), ()
            if hasattr(values, "__arrow_array__"):
                return pa.array(values), ()
        if hasattr(values, "shape") and hasattr(values, "dtype"):
            return values, tuple(values.shape[1:])
    return _cells(name, values, ignores)


def _cells(name: str, values: Iterable[Any], ignores: Ignores) -> tuple[pa.Array, Shape]:
    cells = list(copy_row(dict(enumerate(values))).values())
    array = cells_array(name, cells, ignores)
    return array, cells_shape(name, cells, array.type, ignores)


def _column_array(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        array = as_numpy(values)
        cells = array.reshape(-1)
        flat = pa.array(cells.tolist() if array.dtype.kind in "SU" else cells)  # Arrow would stop at a NUL.
        # As in an .npz file, a named column of the shape [rows, 1] holds scalars.
        if array.ndim == 1 or (name != MATRIX and array.shape[1:] == (1,)):
            return flat
        if not (width := math.prod(array.shape[1:])):
            raise ValueError("its rows are empty")
        return pa.FixedSizeListArray.from_arrays(flat, width)
    except (*ARROW_ERRORS, RuntimeError) as error:
        raise DataError(f"the column {name!r} cannot be read as an array: {error}") from None


class Batcher:
    """Gathers rows and small batches into chunks of a useful size. It copies what it holds back."""

    _ROWS, _BYTES = 4096, 2**23

    def __init__(self, ignores: Ignores) -> None:
        self.ignores = ignores
        self._rows: list[dict[Any, Any]] = []
        self._row_limit = _PROBED_ROWS
        self._batches: list[pa.RecordBatch] = []
        self._schema, self._path = pa.schema([]), ""
        self._held_rows = self._held_bytes = 0

    def add_row(self, fields: Mapping[Any, Any]) -> Iterator[MemoryChunk]:
        """Take one row, and yield any chunks that are ready."""
        self._rows.append(copy_row(fields))
        if len(self._rows) >= self._row_limit:
            yield from self._convert_rows()

    def add_chunk(self, chunk: MemoryChunk) -> Iterator[MemoryChunk]:
        """Take many rows. A chunk that is yielded may share their memory, so use it before they change."""
        yield from self._convert_rows()
        yield from self._hold(chunk)

    def flush(self) -> Iterator[MemoryChunk]:
        """Yield all that is held."""
        yield from self._convert_rows()
        yield from self._release()

    def _convert_rows(self) -> Iterator[MemoryChunk]:
        if self._rows:
            batch, self._rows = rows_batch(self._rows, self.ignores), []
            # As Python objects, values take about eight times their size in Arrow.
            self._row_limit = min(self._BYTES // 8 * len(batch) // max(batch.nbytes, 1) + 1, self._ROWS)
            yield from self._hold(MemoryChunk.of("some rows", batch))

    def _hold(self, chunk: MemoryChunk) -> Iterator[MemoryChunk]:
        if not chunk.rows:
            return
        is_large = chunk.rows >= self._ROWS or chunk.weight >= self._BYTES or not len(chunk.schema)
        if is_large or not chunk.schema.equals(self._schema, check_metadata=True):
            yield from self._release()
        if is_large:
            yield chunk
            return
        if not self._batches:
            self._schema, self._path = chunk.schema, chunk.path
        batch = pa.concat_batches(list(chunk.read(0, chunk.rows, chunk.schema.names)))  # This copies.
        self._batches.append(batch)
        self._held_rows, self._held_bytes = self._held_rows + len(batch), self._held_bytes + batch.nbytes
        if self._held_rows >= self._ROWS or self._held_bytes >= self._BYTES:
            yield from self._release()

    def _release(self) -> Iterator[MemoryChunk]:
        if self._batches:
            batch = pa.concat_batches(self._batches).replace_schema_metadata(self._schema.metadata)
            self._batches, self._held_rows, self._held_bytes = [], 0, 0
            yield MemoryChunk.of(self._path, batch)


def not_rows(path: str, value: Any) -> DataError:
    """The error for something that is neither a row nor a batch."""
    return DataError(
        f"{path} is a {type(value).__name__}, which names no columns. A row is a dict, a named tuple or a beam.Row. "
        "A batch is a matrix, a data frame or an Arrow table."
    )


def element_chunks(batcher: Batcher, path: str, element: Any) -> Iterator[MemoryChunk]:
    """Add a row, a list of rows or a batch to `batcher`. A dict is a row."""
    if (fields := row_fields(element)) is not None:
        yield from batcher.add_row(fields)
    elif (chunk := table_chunk(path, element, batcher.ignores)) is not None:
        yield from batcher.add_chunk(chunk)
    elif isinstance(element, list):
        for row in element:
            if (fields := row_fields(row)) is None:
                raise not_rows(path, element)
            yield from batcher.add_row(fields)
    else:
        raise not_rows(path, element)
