"""A table's schema and statistics as tensorflow-metadata protobufs. They describe the rows before packing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2, statistics_pb2

from ...quantization.base.layout import Column
from ...quantization.statistics.distribution import Distribution
from ...quantization.statistics.table import Statistics
from ..base.columns import is_bytes, is_text, is_vector, item_type
from ..table.roles import TableSpec
from .quality import Quality

_BUCKETS = 10
_SHARES = np.linspace(0, 1, _BUCKETS + 1)


def _absent_rows(spec: TableSpec, statistics: Statistics) -> dict[str, int]:
    """For each feature column, the rows with no value at all."""
    vectors = iter(statistics.absent.tolist())
    missing = statistics.features.missing
    return {c.name: next(vectors) if c.vector else int(missing[spec.layout.spans[c.name].start]) for c in spec.columns}


def schema_pbtxt(spec: TableSpec, statistics: Statistics) -> bytes:
    """The input's schema in TensorFlow Metadata's text format."""
    schema, stats, absent = schema_pb2.Schema(), statistics.features, _absent_rows(spec, statistics)
    for column in spec.columns:
        feature, span = schema.feature.add(name=column.name, type=schema_pb2.FLOAT), spec.layout.spans[column.name]
        if absent[column.name]:  # A shape would require the feature in every row.
            feature.value_count.min = feature.value_count.max = column.width
        else:
            feature.presence.min_fraction, feature.presence.min_count = 1.0, 1
            feature.shape.SetInParent()
            if column.vector:
                feature.shape.dim.add(size=column.width)
        feature.float_domain.disallow_nan = bool(stats.missing[span].sum() == absent[column.name] * column.width)
    categorical = [column.name for column in spec.categorical if column.name in spec.input_schema.names]
    for name in dict.fromkeys([*spec.passed, *categorical]):
        kind = spec.input_schema.field(name).type
        item = item_type(kind)
        if pa.types.is_integer(item) or pa.types.is_boolean(item) or pa.types.is_temporal(item):
            known = schema_pb2.INT
        elif pa.types.is_floating(item) or pa.types.is_decimal(item):
            known = schema_pb2.FLOAT
        else:
            known = schema_pb2.BYTES if is_text(item) or is_bytes(item) else None
        if known is not None and name not in absent:
            feature = schema.feature.add(name=name, type=known)
            if name in categorical and known == schema_pb2.INT:
                feature.int_domain.is_categorical = True
            if not is_vector(kind):
                feature.value_count.min = feature.value_count.max = 1
    return text_format.MessageToString(schema, as_utf8=True).encode()


def statistics_pb(spec: TableSpec, statistics: Statistics, quality: Quality, removed_rows: int = 0) -> bytes:
    """An entry for each feature column. As in TFDV, a vector's values are pooled."""
    result, absent = statistics_pb2.DatasetFeatureStatisticsList(), _absent_rows(spec, statistics)
    dataset = result.datasets.add(num_examples=statistics.rows)
    for column in spec.columns:
        feature, span = (
            dataset.features.add(type=statistics_pb2.FeatureNameStatistics.FLOAT),
            spec.layout.spans[column.name],
        )
        feature.path.step.append(column.name)
        _fill_numbers(feature.num_stats, column, statistics, span, absent[column.name])
        for key in ("nmse", "clipped_share"):
            if known := [value for item in quality.features[span] if (value := getattr(item, key)) is not None]:
                feature.custom_stats.add(name=f"featpack_{key}", num=float(np.mean(known)))
        if removed_rows:
            feature.custom_stats.add(name="featpack_removed_rows", num=removed_rows)
    return result.SerializeToString()


def _fill_numbers(numbers: Any, column: Column, statistics: Statistics, span: slice, absent: int) -> None:
    stats, common, present = statistics.features, numbers.common_stats, statistics.rows - absent
    common.num_non_missing, common.num_missing, common.tot_num_values = present, absent, present * column.width
    if present:
        common.min_num_values = common.max_num_values = common.avg_num_values = column.width
    count = stats.count[span]
    if not count.any():
        return
    numbers.mean = mean = np.average(stats.mean[span], weights=count)
    numbers.std_dev = np.sqrt(np.average(stats.variance[span] + (stats.mean[span] - mean) ** 2, weights=count))
    numbers.num_zeros = int(stats.zeros[span].sum())
    numbers.min, numbers.max = low, high = float(stats.minimum[span].min()), float(stats.maximum[span].max())
    values = _pooled([stats.distribution(j) for j in range(span.start, span.stop) if stats.count[j]])
    quantiles, even = np.r_[low, values.quantiles(_SHARES[1:-1]), high], np.linspace(low, high, _BUCKETS + 1)
    numbers.median = quantiles[_BUCKETS // 2]
    for kind, edges, counts in (
        (statistics_pb2.Histogram.STANDARD, even, np.diff(np.r_[0, values.count_below(even[1:-1]), values.total])),
        (statistics_pb2.Histogram.QUANTILES, quantiles, np.full(_BUCKETS, values.total / _BUCKETS)),
    ):
        histogram = numbers.histograms.add(type=kind, num_nan=int(stats.missing[span].sum()) - absent * column.width)
        for start, end, held in zip(edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True):
            histogram.buckets.add(low_value=start, high_value=end, sample_count=held)


def _pooled(features: Sequence[Distribution]) -> Distribution:
    """Several features as one, each standing in as 256 quantiles."""
    if len(features) == 1:
        return features[0]
    shares = (np.arange(256) + 0.5) / 256
    points = np.concatenate([feature.quantiles(shares) for feature in features])
    order = np.argsort(points)
    weights = np.repeat([feature.total / len(shares) for feature in features], len(shares))
    return Distribution(points[order], points[order], weights[order])
