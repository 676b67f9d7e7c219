"""Fitting and packing inside a user's own pipeline."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.transforms.window import GlobalWindows
from pydantic import ConfigDict, Field

from ..quantization.base.options import FitOptions, Names
from ..quantization.errors import ConfigError, DataError, listing
from ..quantization.statistics.summary import Summary
from ..quantization.statistics.table import Statistics
from ..storage import Fit, load_fit
from ..storage.base.columns import is_fractional, is_numeric, is_vector
from ..storage.base.records import decode_schema, encode_schema
from ..storage.categories.counts import MAX_HELD_BYTES
from ..storage.sources import Batch, InputOptions, Roles
from ..storage.sources.chunks.rows import is_untyped
from ..storage.sources.chunks.source import AllRows
from ..storage.sources.chunks.untyped import joint_schema, vector_features, with_absent_keys
from ..storage.sources.in_memory import conform_batch
from ..storage.sources.matrices import Shape, matrix_item, shapes_of, usual_shape, with_shapes
from ..storage.sources.reshape import Conformer, with_missing_vectors
from ..storage.table.packing import RowParser, ShardColumns, TableCollector, fit_table
from ..storage.table.roles import ColumnRoles, TableSpec, UnknownWidthError, resolve
from .parts import MergeParts, bucketed_parts
from .rows import UNTYPED, ToBatches

_MAX_WAITING = 64


class _Options(FitOptions, ColumnRoles):
    model_config = ConfigDict(use_attribute_docstrings=False)  # Finding the source would search all of Beam's modules.

    bfloat16: Names = Field(default_factory=list)
    missing: Names = Field(default_factory=list)


class FitQuantizer(beam.PTransform):
    """From rows or batches in the global window to the one `Fit` that `featpack run` would make.

    Takes the config's column roles and fit options as keywords, such as `features`, `id`, `label` and `bits`, and the
    input options `bfloat16` and `missing`. Elements are as for `WritePacked`, but every batch that has its own types
    must yield the same feature columns. Retries are safe.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = _Options(**options)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        if not batches.windowing.is_default():
            raise ConfigError("FitQuantizer fits all rows at once, so it needs the global window.")
        to_batches = ToBatches(self._options.hints(self._options).ignores, tag_untyped=True)
        split = batches | "Batch" >> beam.ParDo(to_batches).with_outputs(UNTYPED, main="typed")
        # Rows have no types of their own, so their batches wait until all have been seen. Arrow batches do not.
        shapes = split[UNTYPED] | "Shape" >> beam.Map(_shape) | "Shapes" >> beam.Distinct()
        gather_rows = beam.ParDo(_GatherUntyped(self._options), beam.pvalue.AsList(shapes))
        both = [
            split.typed | "Gather" >> beam.ParDo(_Gather(self._options)).with_outputs("specs", main="parts"),
            split[UNTYPED] | "GatherRows" >> gather_rows.with_outputs("specs", main="parts"),
        ]
        parts = [each.parts for each in both] | "Parts" >> beam.Flatten() | "Merge" >> MergeParts()
        specs = [each.specs for each in both] | "Specs" >> beam.Flatten() | "Columns" >> beam.Distinct()
        once = batches.pipeline | "Once" >> beam.Create([None])
        return once | "Fit" >> beam.Map(_fit, beam.pvalue.AsList(specs), beam.pvalue.AsIter(parts))


class _Gather(beam.DoFn):
    """Keeps one collector for a whole bundle, so that a summary covers many batches."""

    def __init__(self, options: _Options) -> None:
        self._config, self._hints = options, options.hints(options)

    def start_bundle(self) -> None:
        self._schema: pa.Schema | None = None
        self._open: tuple[TableSpec, TableCollector] | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._widths: Mapping[str, int] = {}
        self._shapes: Mapping[str, Shape] = {}

    def process(self, batch: pa.RecordBatch) -> Iterator[Any]:
        yield from self._add(conform_batch(batch, self._hints, self._widths, self._config.bfloat16, self._shapes))

    def _add(self, batch: pa.RecordBatch) -> Iterator[Any]:
        self._waiting.append(batch)
        try:
            self._drain()
        except UnknownWidthError:  # A later batch may have a vector that is not null.
            if len(self._waiting) > _MAX_WAITING:
                raise
        if self._open and self._open[1].counted_bytes > MAX_HELD_BYTES:
            yield from bucketed_parts(self._open[0], self._open[1].take_counts())

    def _drain(self) -> None:
        while self._waiting:
            batch = self._waiting[0]
            if self._open is None or not batch.schema.equals(self._schema, check_metadata=bool(self._shapes)):
                self._settle(batch.schema)
                self._schema = batch.schema
            assert self._open
            self._open[1].add(RowParser(self._open[0]).parse(batch)[0])
            del self._waiting[0]

    def _settle(self, schema: pa.Schema) -> None:
        known = self._widths

        def sample(field: pa.Field) -> list[pa.Array]:
            if field.name in known:
                return [pa.array([[0.0] * known[field.name]])]
            return [batch[field.name] for batch in self._waiting if field.name in batch.schema.names]

        stated = {name: shape for batch in self._waiting[::-1] for name, shape in shapes_of(batch.schema).items()}
        schema = with_shapes(schema, {**self._shapes, **stated})
        reading = InputOptions(bfloat16=self._config.bfloat16, missing=self._config.missing)
        spec = resolve(schema, self._config, self._config.subset(FitOptions), sample, reading=reading)
        self._open = self._open or (spec, TableCollector(spec, spec.fit_options))
        self._widths, self._shapes = self._open[0].layout.widths, self._open[0].layout.shapes
        _check_same_features(self._open[0], spec)

    def finish_bundle(self) -> Iterator[Any]:
        self._drain()
        if self._open:
            spec, collector = self._open
            yield beam.pvalue.TaggedOutput("specs", GlobalWindows.windowed_value(spec.model_dump_json()))
            yield from map(GlobalWindows.windowed_value, bucketed_parts(spec, collector.result().parts))


def _shape(batch: pa.RecordBatch) -> tuple[str, tuple[tuple[str, int], ...]]:
    """A batch's schema with its matrices' shapes, and the usual length of each vector column that has one."""
    vectors = {name: column for name, column in _leaves(batch.schema.names, batch.columns) if is_vector(column.type)}
    lengths = {name: pc.list_value_length(column) for name, column in vectors.items() if is_numeric(column.type)}
    modes = {name: pc.mode(each.filter(pc.greater(each, 0))) for name, each in lengths.items()}
    nested = (field.name for field in batch.schema if matrix_item(field.type) is not None)
    shapes = {name: shape for name in nested for shape, is_regular in [usual_shape(batch[name])] if is_regular}
    return encode_schema(with_shapes(batch.schema, shapes)), tuple(
        (name, mode[0]["mode"].as_py()) for name, mode in modes.items() if len(mode)
    )


def _leaves(names: Iterable[str], columns: Iterable[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from _leaves((f"{name}.{field}" for field in column.type.names), column.flatten())
        else:
            yield name, column


class _GatherUntyped(_Gather):
    """Gives each batch of rows the columns and types of all the rows."""

    def start_bundle(self) -> None:
        super().start_bundle()
        self._conform: Conformer | None = None

    def process(self, batch: pa.RecordBatch, shapes: list[Any]) -> Iterator[Any]:  # type: ignore[override]
        if self._conform is None:
            schemas = list(map(decode_schema, sorted({schema for schema, _ in shapes})))
            groups = [(schema, [AllRows("some rows")]) for schema in schemas]
            joint = joint_schema(groups, self._hints, lambda *_: True)
            self._conform, self._shapes = Conformer(joint, InputOptions(), {}), shapes_of(joint)
            self._widths = dict(sorted(width for _, widths in shapes for width in widths))
        batch = self._conform(Batch(batch)).data
        batch = conform_batch(batch, self._hints, self._widths, self._config.bfloat16, self._shapes)
        yield from self._add(with_missing_vectors(batch, vector_features(batch.schema, self._hints)))


def _check_same_features(one: TableSpec, other: TableSpec) -> None:
    if one.columns != other.columns:
        found = " and ".join(f"({listing(spec.layout.feature_names)})" for spec in (one, other))
        raise DataError(f"the batches differ in their features: {found}. Name them with `features`.")
    for name in one.layout.shapes.keys() | other.layout.shapes.keys():
        if one.layout.shapes.get(name) != other.layout.shapes.get(name):
            found = " and ".join(
                str(list(each.layout.shapes.get(name, [each.layout.widths[name]]))) for each in (one, other)
            )
            raise DataError(f"the batches differ in the shape of {name!r}: {found}. Give it one shape.")
    if one.categorical != other.categorical:
        found = " and ".join(
            f"({listing(f'{each.name}: {each.kind}' + ' lists' * each.is_list for each in spec.categorical)})"
            for spec in (one, other)
        )
        raise DataError(f"the batches differ in their categorical columns: {found}. Give each column one type.")


def _fit(_: None, specs: list[str], parts: Iterable[tuple[str, Summary]]) -> Fit:
    if not specs:
        raise DataError("there are no rows to fit.")
    first, *others = map(TableSpec.model_validate_json, specs)
    for other in others:
        _check_same_features(first, other)
    return fit_table(first, Statistics(dict(parts)))


class Quantize(beam.PTransform):
    """From rows or batches to Arrow record batches with the column `packed`, and codes for categories, as in a shard.

    `fit` is the output of `FitQuantizer`, a `Fit`, or the folder of an earlier output. Rows keep their order within
    a batch. Other columns pass through, or only those in `keep`, or all but those in `drop`.
    """

    def __init__(
        self,
        fit: "beam.PCollection | Fit | str | os.PathLike[str]",
        *,
        keep: Iterable[str] | str = (),
        drop: Iterable[str] | str = (),
    ) -> None:
        super().__init__()
        self._fit, self._roles = fit, ColumnRoles().replace(keep=keep, drop=drop)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        fit = self._fit
        if isinstance(fit, beam.PCollection):
            fit = beam.pvalue.AsSingleton(fit)
        elif isinstance(fit, str | os.PathLike):
            fit = load_fit(fit)
        to_batches = ToBatches(self._roles.hints(FitOptions()).ignores)
        return batches | "Batch" >> beam.ParDo(to_batches) | "Pack" >> beam.ParDo(_Pack(self._roles), fit)


def _check_keys(schema: pa.Schema, hints: Roles) -> None:
    """A row may leave a missing feature out. Refuse rows that seem rather to have it under another name."""
    needed, present = {*hints.features, *hints.sparse, *hints.categorical}, set(schema.names)
    absent = {_spelling(name): name for name in (*hints.features, *hints.categorical) if name not in present}
    for field in (field for field in schema if field.name not in needed):
        if field.name in hints.as_exact or field.name in hints.as_dropped:
            continue
        if _spelling(field.name) in absent or (absent and is_fractional(field.type) and needed.isdisjoint(present)):
            wanted = absent.get(_spelling(field.name), next(iter(absent.values())))
            raise DataError(
                f"some rows lack the fit's column {wanted!r}, and have {field.name!r}, which the fit does not know. "
                "Rename that key, or name it in `keep` or `drop` if it is no feature."
            )


def _spelling(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


class _Pack(beam.DoFn):
    def __init__(self, roles: ColumnRoles) -> None:
        self._roles = roles

    def start_bundle(self) -> None:
        self._schema: pa.Schema | None = None

    def process(self, given: pa.RecordBatch, fit: Fit) -> Iterator[pa.RecordBatch]:
        hints = self._roles.hints(fit.fit_options, fit)
        batch = conform_batch(given, hints, fit.layout.widths, (), fit.layout.shapes)
        if is_untyped(given.schema):
            _check_keys(batch.schema, hints)
            batch = Conformer(with_absent_keys(batch.schema, hints), InputOptions(), {})(Batch(batch)).data
            batch = with_missing_vectors(batch, vector_features(batch.schema, hints))
        if self._schema is None or not batch.schema.equals(self._schema, check_metadata=bool(fit.layout.shapes)):
            spec = resolve(batch.schema, self._roles, fit.fit_options, lambda _: (), fit)
            self._schema, self._parser, self._columns = batch.schema, RowParser(spec, fit), ShardColumns(spec, fit)
        yield self._columns.batch(self._parser.parse(batch)[0])
