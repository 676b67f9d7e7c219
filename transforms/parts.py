"""Merging a table's summaries in a user's pipeline, which has no job folder for large counts of categories to wait in.

So the counts are divided by a hash of their values. Each bucket is summed in full, and only then cut to its top.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import apache_beam as beam

from ..quantization.statistics.summary import Summary
from ..storage.categories.counts import ValueCounts
from ..storage.table.categorical import counts_part
from ..storage.table.roles import TableSpec
from .combiners import MergeSummaries

_BUCKETS = 64

# A part's name, and for counts of categories the size of their vocabulary and their bucket. For others both are 0.
_Key = tuple[str, int, int]


def bucketed_parts(spec: TableSpec, parts: Mapping[str, Summary]) -> Iterator[tuple[_Key, Summary]]:
    """Summaries as the input of `MergeParts`."""
    limits = {counts_part(index): column.max_categories for index, column in enumerate(spec.categorical)}
    for name, part in parts.items():
        if isinstance(part, ValueCounts):
            yield from (((name, limits[name], number), bucket) for number, bucket in part.buckets(_BUCKETS))
        else:
            yield (name, 0, 0), part


class MergeParts(beam.PTransform):
    """From the elements of `bucketed_parts` to one `(name, summary)` for each part."""

    def expand(self, parts: beam.PCollection) -> beam.PCollection:
        return (
            parts
            | "Buckets" >> beam.CombinePerKey(MergeSummaries())
            | "KeyByPart" >> beam.Map(_key_by_part)
            | "Gather" >> beam.GroupByKey()
            | "Top" >> beam.Map(_top)
        )


def _key_by_part(element: tuple[_Key, Summary]) -> tuple[tuple[str, int], Summary]:
    (name, limit, _), part = element
    return (name, limit), part.top(limit) if isinstance(part, ValueCounts) else part


def _top(element: tuple[tuple[str, int], Iterable[Summary]]) -> tuple[str, Summary]:
    """No value is in two buckets, so cutting after each one loses none that belongs in the vocabulary."""
    (name, limit), buckets = element[0], iter(element[1])
    merged = next(buckets)
    for bucket in buckets:
        merged = cast(ValueCounts, merged.merge(bucket))
        merged = merged.top(limit) if len(merged.counts) > 2 * limit else merged
    return name, merged
