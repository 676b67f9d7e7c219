"""A table's fit: its codec with the names of its columns, saved as `fit.json` and `fit.npz`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..quantization.codec import Codec, digest
from ..quantization.errors import BadValueError, DataError, did_you_mean
from ..quantization.layout import Column, Layout
from ..quantization.plain import checked_array, join_arrays, pack_arrays, split_arrays, unpack_arrays
from .columns import to_matrix
from .manifest import FORMAT_VERSION
from .sparse import SparseFit


@dataclass(eq=False)
class Fit:
    layout: Layout
    codec: Codec
    means: np.ndarray
    """float32, one per feature, for readers that fill missing values."""
    options: dict[str, Any] = field(default_factory=dict)
    """The fit options that were set."""
    sparse: list[SparseFit] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.means = checked_array("means", self.means, np.float32, self.codec.width)
        if self.layout.width != self.codec.width:
            raise ValueError(f"{self.layout.width} features for a codec of {self.codec.width}")

    @cached_property
    def fit_id(self) -> str:
        """The codec's hash, or that of all codecs if there are sparse features."""
        if not self.sparse:
            return self.codec.fit_id
        return digest({"codec": self.codec.to_plain(), "sparse": [feature.to_plain() for feature in self.sparse]})

    @property
    def feature_names(self) -> list[str]:
        return self.layout.feature_names

    def matrix(self, columns: pa.Table | pa.RecordBatch | Mapping[str, Any]) -> np.ndarray:
        """float32 `[rows, features]` from columns found by name. Other columns are ignored."""
        columns = self._flattened(columns)
        is_arrow = isinstance(columns, pa.Table | pa.RecordBatch)
        names = columns.schema.names if is_arrow else [str(name) for name in columns]
        for name in self.layout.spans.keys() - set(names):
            unused = set(names) - self.layout.spans.keys()
            raise DataError(f"the fit needs the column {name!r}, which is absent.{did_you_mean(name, unused)}")
        arrays = [_as_arrow(columns[column.name], column) for column in self.layout.columns]
        rows = len(arrays[0]) if arrays else 0
        for array, column in zip(arrays, self.layout.columns, strict=True):
            if len(array) != rows:
                first = self.layout.columns[0].name
                raise DataError(f"the column {column.name!r} has {len(array)} rows, but {first!r} has {rows}.")
        x, problems = to_matrix(arrays, self.layout, rows)
        if problems:
            raise min(problems, key=lambda problem: problem.row)
        return x

    def _flattened(self, columns: Any) -> Any:
        """With the features that lie in structs or Spark vectors brought out, as the job's readers do."""
        wanted = self.layout.spans
        if isinstance(columns, pa.Table | pa.RecordBatch):
            structs = {field.name: columns[field.name] for field in columns.schema if pa.types.is_struct(field.type)}
        else:
            structs = {name: columns[name] for name in columns if _holds_structs(columns[name])}
        structs = {name: own for name, own in structs.items() if any(f"{w}.".startswith(f"{name}.") for w in wanted)}
        if not structs:
            return columns
        from .inputs import Roles
        from .inputs.in_memory import as_job_sees

        arrays = {
            name: _as_arrow([own] if isinstance(own, Mapping) else own, Column(name)) for name, own in structs.items()
        }
        widths = {column.name: column.width for column in self.layout.columns}
        seen = as_job_sees(pa.record_batch(arrays), Roles(features=tuple(wanted)), widths)
        names = columns.schema.names if isinstance(columns, pa.Table | pa.RecordBatch) else columns
        return {name: columns[name] for name in names} | dict(zip(seen.schema.names, seen.columns, strict=True))

    def encode(self, columns: pa.Table | pa.RecordBatch | Mapping[str, Any]) -> np.ndarray:
        """uint8 `[rows, bytes]`: the bytes that the job gives these rows. A dict may also hold one row's values."""
        x = self.matrix(columns)
        try:
            return self.codec.encode(x)
        except BadValueError as bad:
            raise self.named(bad) from None

    def named(self, bad: BadValueError) -> BadValueError:
        """A codec's error with the feature's name in place of its index."""
        return BadValueError(bad.row, self.feature_names[int(bad.column)], bad.problem)

    def to_files(self) -> tuple[bytes, bytes]:
        """The content of `fit.json` and of `fit.npz`."""
        tree, arrays = split_arrays(
            {"codec": self.codec.to_plain(), "means": self.means, "sparse": [part.to_plain() for part in self.sparse]}
        )
        columns = [asdict(column) for column in self.layout.columns]
        head = {"format_version": FORMAT_VERSION, "fit_id": self.fit_id, "options": self.options, "columns": columns}
        return json.dumps(head | tree, indent=1).encode(), pack_arrays(arrays)

    @classmethod
    def from_files(cls, text: bytes, arrays: bytes) -> "Fit":
        tree = json.loads(text)
        plain = join_arrays({key: tree[key] for key in ("codec", "means", "sparse")}, unpack_arrays(arrays))
        layout = Layout(tuple(Column(**column) for column in tree["columns"]))
        sparse = [SparseFit.from_plain(part) for part in plain["sparse"]]
        fit = cls(layout, Codec.from_plain(plain["codec"]), plain["means"], tree["options"], sparse)
        # The id is that of the data as written, which a later release's added fields must not change.
        stored = digest({key: plain[key] for key in ("codec", "sparse")}) if sparse else digest(plain["codec"])
        if stored != tree["fit_id"]:
            raise ValueError("the codec does not match its fit_id")
        fit.fit_id = stored
        return fit


def _holds_structs(values: Any) -> bool:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return bool(pa.types.is_struct(values.type))
    first = next((value for value in values if value is not None), None) if isinstance(values, list) else values
    return isinstance(first, Mapping)


def _as_arrow(values: Any, column: Column) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if hasattr(values, "__array__") and not isinstance(values, np.ndarray):
        values = np.asarray(values)
    try:
        if _is_one_value(values, column):
            values = values[None] if isinstance(values, np.ndarray) else [values]
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1]:
            return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])
        return pa.array(values)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise DataError(f"the column {column.name!r} does not hold numbers: {error}") from None


def _is_one_value(values: Any, column: Column) -> bool:
    """Whether this is one row's number or vector, rather than a column of them."""
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        return True
    first = next((value for value in values if value is not None), None)
    return column.vector and column.width > 1 and first is not None and not hasattr(first, "__len__")
