"""What both passes do to a batch of rows, free of Beam: parse it, gather its statistics, pack it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ...quantization.base.matrices import matrices_of
from ...quantization.base.options import FitOptions
from ...quantization.codec import Codec
from ...quantization.errors import BadValueError, ConfigError, DataError
from ...quantization.fitting import fit_statistics, scheme_matrices, stats_to_fit
from ...quantization.kernels.memory import row_major
from ...quantization.quality.damage import DamageMeter
from ...quantization.rotation.groups import SAMPLE
from ...quantization.scheme import get_scheme
from ...quantization.statistics.cast import CastColumn
from ...quantization.statistics.classes import Labels
from ...quantization.statistics.sample import SampleCollector
from ...quantization.statistics.summary import Summary
from ...quantization.statistics.table import Statistics, StatisticsCollector
from ..base.batches import packed_array, packed_matrix
from ..base.columns import check_contents, to_labels
from ..categories.counts import ValueCounter
from ..categories.usage import CodeUsage
from ..categories.values import Categories, read_categories
from ..categories.vocabulary import Vocabulary
from .categorical import counts_part, usage_part, value_counts
from .features import feature_matrix
from .fit import Fit
from .roles import TableSpec
from .sparse import SparseBatch, SparseCollector, SparseFit, SparseMeter, read_sparse, sparse_stats


def batch_rows(width: int) -> int:
    """Rows to read at once: enough to amortise each feature's hash table, within 64 MB of floats."""
    return min(max(2**21 // max(width, 1), 4096), 16_384, 2**24 // max(width, 1))


@dataclass
class Rows:
    """The usable rows of a batch."""

    data: pa.RecordBatch
    x: np.ndarray
    labels: Labels | None
    sparse: list[SparseBatch]
    casts: list[CastColumn]
    categories: list[Categories]
    packed: np.ndarray | None = None
    codes: list[np.ndarray] = field(default_factory=list)
    """With `packed`, the codes of each of `categories`."""


class UnseenValueError(Exception):
    """The fit of a sample cannot hold a row. The message says why, as a predicate of "the fit"."""


class RowParser:
    """With a `fit` it also encodes, since a row can turn out unusable only then.

    If the fit is only of a `sample`, such a row is not bad, since a fit of all rows may hold it: `UnseenValueError`.
    """

    def __init__(self, spec: TableSpec, fit: Fit | None = None, *, skip: bool = False, sample: bool = False) -> None:
        self._spec, self._fit, self._skip, self._sample = spec, fit, skip, sample
        final = None if sample else fit
        self._sizes = {feature.name: feature.size for feature in final.sparse} if final else spec.sparse_size
        self._unmarked = np.zeros(spec.layout.width, bool)
        if not final and spec.fit_options.fill is None and not get_scheme(spec.fit_options.scheme).has_mask:
            self._unmarked = ~spec.layout.select("--raw", spec.fit_options.raw)

    def parse(self, data: pa.RecordBatch, known: Iterable[BadValueError] = ()) -> tuple[Rows, list[BadValueError]]:
        """The usable rows, and one problem for each of the others. Unless skipping, the first problem is raised."""
        rejected = {problem.row: problem for problem in reversed(list(known))}
        while True:
            if rejected and not self._skip:
                self.parse(data.slice(0, min(rejected)))  # A later check may yet fault an earlier row.
                raise rejected[min(rejected)]
            usable = np.delete(np.arange(len(data)), list(rejected)) if rejected else None
            rows, problems = self._convert(data if usable is None else data.take(usable))
            for problem in problems:
                row = problem.row if usable is None else int(usable[problem.row])
                rejected.setdefault(row, BadValueError(row, problem.column, problem.problem))
            if not problems:
                return rows, [rejected[row] for row in sorted(rejected)]

    def _convert(self, data: pa.RecordBatch) -> tuple[Rows, list[BadValueError]]:
        spec = self._spec
        present = [column.name for column in spec.categorical if column.name in data.schema.names]
        try:
            check_contents(data.select([*present, *(spec.passed if self._fit else filter(None, [spec.label]))]))
        except pa.ArrowInvalid as error:
            raise DataError(f"{error}. Repair the column, or leave it out with --drop.") from None
        x, problems, casts = feature_matrix(data, spec.layout, spec.missing_values)
        x = row_major(x) if self._fit else x  # Once, for all the steps of pass 2.
        sparse = [read_sparse(data, name, self._sizes.get(name)) for name in spec.sparse]
        problems += [problem for _, sparse_problems in sparse for problem in sparse_problems]
        labels = to_labels(data.column(spec.label)) if spec.label else None
        rows = Rows(data, x, labels, [batch for batch, _ in sparse], casts, [])
        for column in spec.categorical:
            array = data.column(column.name) if column.name in present else pa.nulls(len(data))
            categories, category_problems = read_categories(array, column.name, column.kind, column.is_list)
            rows.categories.append(categories)
            problems += category_problems
        if not problems and self._unmarked.any():
            missing = np.isnan(x) & self._unmarked
            problem = (
                f"the value is missing, and the {spec.fit_options.scheme} format has no way to mark that. "
                "Use --fill mean or --fill NUMBER."
            )
            names = spec.layout.feature_names
            problems = [
                BadValueError(row, names[missing[row].argmax()], problem)
                for row in np.flatnonzero(missing.any(1)).tolist()
            ]
        if not problems and self._fit and self._sample:
            rows.packed = _encode_with_sample_fit(self._fit, rows)
        elif not problems and self._fit:
            rows.packed, problems = _encode(self._fit, x, self._skip)
        if not problems and self._fit:
            pairs = zip(self._fit.vocabularies.values(), rows.categories, strict=True)
            rows.codes = [vocabulary.codes(categories.values) for vocabulary, categories in pairs]
        return rows, problems


def _encode_with_sample_fit(fit: Fit, rows: Rows) -> np.ndarray:
    for feature, sparse in zip(fit.sparse, rows.sparse, strict=True):
        if sparse.entries.size > feature.size:
            raise UnseenValueError(f"lacked the largest indices of {feature.name} (sparse_size would state them)")
    for matrix in fit.codec.unmarked_matrices:
        if matrix.is_padding(rows.x).any():
            raise UnseenValueError(f"had no bits for the padding of {matrix.name} (padded in --columns would add them)")
    try:
        return fit.codec.encode(rows.x)
    except BadValueError as bad:
        name = fit.named(bad).column
        if np.isnan(rows.x[bad.row, int(bad.column)]):
            raise UnseenValueError(f"could not mark {name} as missing (--nullable or --fill would let it)") from None
        raise UnseenValueError(f"could not hold a value of {name}") from None


def _encode(fit: Fit, x: np.ndarray, find_all: bool) -> tuple[np.ndarray, list[BadValueError]]:
    """A codec stops at one bad value, not always the first, so the rows on both sides of it are tried again."""
    packed, problems = np.empty((len(x), fit.codec.bytes_per_row), np.uint8), []
    pending = [(0, len(x))]
    while pending:
        start, stop = pending.pop()
        try:
            fit.codec.encode(x[start:stop], packed[start:stop])
        except BadValueError as bad:
            row = start + bad.row
            problems.append(fit.named(BadValueError(row, bad.column, bad.problem)))
            pending += [(start, row), (row + 1, stop)] * find_all
    return packed, problems


class TableCollector:
    """Gathers a table's statistics, with what a scheme under `options` needs beside them.

    Counts of categories that outgrow memory go to files in `spill_folder`, if there is one.
    """

    def __init__(self, spec: TableSpec, options: FitOptions | None, spill_folder: str | None = None) -> None:
        layout = spec.layout
        extras = dict(get_scheme(options.scheme).collectors(layout, options)) if options and layout.width else {}
        if spec.needs_sample and layout.width:
            extras.setdefault(SAMPLE, SampleCollector(layout.width))
        matrices = scheme_matrices(layout, options) if options else matrices_of(layout, spec.fit_options)
        self._dense = StatisticsCollector(layout, extras, matrices)
        self._sparse = [SparseCollector() for _ in spec.sparse]
        self._counters = [ValueCounter(column.kind, spill_folder) for column in spec.categorical]

    def add(self, rows: Rows) -> None:
        """Add a batch to the statistics of the dense, sparse and categorical features."""
        self._dense.add(rows.x, rows.labels, rows.casts)
        for collector, entries in zip(self._sparse, rows.sparse, strict=True):
            collector.add(entries)
        for counter, categories in zip(self._counters, rows.categories, strict=True):
            counter.add(categories.values)

    @property
    def counted_bytes(self) -> int:
        """Roughly the memory that the counts of categories take."""
        return sum(counter.nbytes for counter in self._counters)

    def take_counts(self) -> dict[str, Summary]:
        """The counts of categories so far, by the name of their part. `result` then has only later ones."""
        return {counts_part(index): counter.take() for index, counter in enumerate(self._counters)}

    def result(self) -> Statistics:
        """The statistics of all rows added."""
        sparse = {f"sparse_{index}": collector.result() for index, collector in enumerate(self._sparse)}
        counts = {counts_part(index): counter.result() for index, counter in enumerate(self._counters)}
        return Statistics(self._dense.result().parts | sparse | counts)


class TableMeter:
    """Measures what packing costs a table's dense and sparse features."""

    def __init__(self, fit: Fit) -> None:
        self._dense, self._sparse = DamageMeter(fit.layout, fit.codec), list(map(SparseMeter, fit.sparse))
        self._usage = [CodeUsage.of_codes(np.zeros(0, np.int64))] * len(fit.vocabularies)

    def add(self, rows: Rows) -> None:
        """Take rows that were parsed with the fit."""
        assert rows.packed is not None
        self._dense.add(rows.x, rows.packed, rows.labels, rows.casts)
        for meter, batch in zip(self._sparse, rows.sparse, strict=True):
            meter.add(batch)
        self._usage = [old.merge(CodeUsage.of_codes(new)) for old, new in zip(self._usage, rows.codes, strict=True)]

    def result(self) -> dict[str, Summary]:
        """The measured errors, by the name of their part in the statistics."""
        sparse = {f"damage_sparse_{index}": meter.result() for index, meter in enumerate(self._sparse)}
        usage = {usage_part(index): part for index, part in enumerate(self._usage)}
        return {"damage": self._dense.result(), **sparse, **usage}


def damage_parts(statistics: Statistics) -> dict[str, Summary]:
    """The parts that a `TableMeter` gave the statistics."""
    return {name: part for name, part in statistics.parts.items() if name.startswith("damage")}


def without_damage(statistics: Statistics) -> Statistics:
    """The statistics of the input alone."""
    measured = damage_parts(statistics)
    return Statistics({name: part for name, part in statistics.parts.items() if name not in measured})


def fit_table(spec: TableSpec, statistics: Statistics) -> Fit:
    """The fit of a table's dense, sparse and categorical features."""
    if not statistics.rows:
        raise DataError("the input has no rows.")
    options, layout = spec.fit_options, spec.layout
    codec = fit_statistics(statistics, layout, options) if layout.width else Codec("clip", 0, [], np.zeros((2, 0)))
    sparse = [
        SparseFit.fitted(name, sparse_stats(statistics, index), spec.options, spec.sparse_size.get(name))
        for index, name in enumerate(spec.sparse)
    ]
    means = stats_to_fit(statistics, layout, options).exact_mean
    fit = Fit(layout, codec, means, spec.options.to_plain(), sparse, spec.bfloat16, spec.missing_values)
    for index, column in enumerate(spec.categorical):
        fit.vocabularies[column.name] = Vocabulary.fitted(column, value_counts(statistics, index))
    fit.profiles = fit.profiles_of(statistics)
    return fit


class ShardColumns:
    """The columns of a table's packed rows: those passed through, the categorical and sparse ones, and the packed row.

    `schema` is what readers get, and what the manifest records. `batch` gives `written_schema`, which differs only
    in another project's layout.
    """

    def __init__(self, spec: TableSpec, fit: Fit, packed_column: str = "packed") -> None:
        self._spec, self._fit, self.packed_column = spec, fit, packed_column
        fields = [pa.field(spec.stored_name(name), spec.input_schema.field(name).type) for name in spec.passed]
        fields += [vocabulary.field for vocabulary in fit.vocabularies.values()]
        fields += [field for name in spec.sparse for field in SparseFit.fields(name)]
        while self.packed_column in (*spec.passed, *fit.vocabularies):
            self.packed_column = f"_{self.packed_column}"
        self.schema = self.written_schema = pa.schema([*fields, *self._dense_fields()])
        if len(set(self.schema.names)) < len(self.schema):
            raise ConfigError("--keep names a column that a sparse feature replaces. Leave it out.")

    def _dense_fields(self) -> list[pa.Field]:
        size = self._fit.codec.bytes_per_row
        return [pa.field(self.packed_column, pa.binary(size), nullable=False)] if size else []

    def _dense_arrays(self, packed: np.ndarray) -> list[pa.Array]:
        return [packed_array(packed)] if packed.shape[1] else []

    def from_stored(self, batch: pa.RecordBatch, packed_column: str) -> pa.RecordBatch:
        """A batch of `written_schema` from one that was read from a shard of the same table, in any layout."""
        others = self.schema.names[: len(self.schema) - len(self._dense_fields())]
        dense = self._dense_arrays(packed_matrix(batch, packed_column))
        return pa.RecordBatch.from_arrays([*batch.select(others).columns, *dense], schema=self.written_schema)

    def batch(self, rows: Rows) -> pa.RecordBatch:
        """The record batch to write for rows that were parsed with the fit."""
        assert rows.packed is not None
        # A float column may be a slice of all the batch's floats, which a waiting shard batch must not keep alive.
        passed = rows.data.select(self._spec.passed).columns
        arrays = [pa.concat_arrays([array]) if pa.types.is_floating(array.type) else array for array in passed]
        arrays += map(Vocabulary.stored, self._fit.vocabularies.values(), rows.categories, rows.codes)
        for feature, sparse in zip(self._fit.sparse, rows.sparse, strict=True):
            arrays += feature.encode(sparse.entries)
        return pa.RecordBatch.from_arrays([*arrays, *self._dense_arrays(rows.packed)], schema=self.written_schema)
