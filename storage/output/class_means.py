"""`class_means.arrow`: each label class's feature means, written and read a few classes at a time."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa

from ...quantization.statistics.classes import ClassSums

_BATCH_VALUES = 2**18

Means = list[float | None]


def class_batches(classes: ClassSums) -> Iterator[pa.RecordBatch]:
    """Batches with `label`, `rows` and `means`. A class that has no value of a feature has NaN there."""
    last, width = classes.labels[-1], classes.sums.shape[1]
    labels = pa.array(classes.labels, pa.uint64() if isinstance(last, int) and last >= 2**63 else None)
    step = max(_BATCH_VALUES // max(width, 1), 1)
    for start in range(0, len(labels), step):
        sums, counts = classes.sums[start : start + step], classes.counts[start : start + step]
        values = np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0).reshape(-1)
        means = pa.LargeListArray.from_arrays(np.arange(len(sums) + 1) * width, values)
        rows = classes.rows[start : start + step]
        yield pa.record_batch({"label": labels[start : start + step], "rows": rows, "means": means})


def write_class_means(sink: IO[bytes], classes: ClassSums, removed_rows: int = 0) -> None:
    """Write the Arrow IPC file of one class or more. `removed_rows` are still counted, and the file says so."""
    batches = class_batches(classes)
    first = next(batches)
    schema = first.schema.with_metadata({"featpack.removed_rows": str(removed_rows)}) if removed_rows else first.schema
    with pa.ipc.new_file(sink, schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


class ClassMeans(Mapping[str, Means]):
    """The file's table as JSON has it: means by label, with None for NaN. They become Python objects only on demand."""

    def __init__(self, table: pa.Table | None) -> None:
        self._table = pa.table({"label": [], "means": []}) if table is None else table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[str]:
        return (label for part in self._parts() for label in _labels(part))

    def __getitem__(self, label: str) -> Means:
        return _means(self._table.slice(self._rows[label], 1))[0]

    def chunks(self) -> Iterator[dict[str, Means]]:
        """All the items in order, in dicts of bounded size."""
        return (dict(zip(_labels(part), _means(part), strict=True)) for part in self._parts())

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {label: row for row, label in enumerate(self)}

    def _parts(self) -> Iterator[pa.Table]:
        step = max(_BATCH_VALUES // max(len(self._table["means"][0]), 1), 1) if len(self) else 1
        return (self._table.slice(start, step) for start in range(0, len(self), step))


def _labels(table: pa.Table) -> list[str]:
    return [label if isinstance(label, str) else json.dumps(label) for label in table["label"].to_pylist()]


def _means(table: pa.Table) -> list[Means]:
    values = table["means"].combine_chunks().flatten().to_numpy()
    values = values.reshape(len(table), len(values) // len(table))
    means: list[Means] = np.ma.masked_array(values, np.isnan(values)).tolist()  # A masked value becomes None.
    return means
