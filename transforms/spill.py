"""Large summaries cross a stage as files in the job's folder, so that every element stays small.

Dataflow limits an element of a side input to 80 MB, and the local runner keeps several copies of each in memory.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import chain
from typing import cast

import apache_beam as beam
import numpy as np

from ..quantization.statistics.classes import ClassCollector, ClassSums
from ..quantization.statistics.summary import Summary
from ..storage.job.folder import JobFile, JobFolder, read_plain_file, write_plain_file
from .steps import PlanFile

MAX_INLINE_BYTES = 2**24
# More files than this are merged into one, so that the work is spread over the workers that combine them.
_MAX_FILES = 16
_BYTES_PER_LIST_ITEM = 8


@dataclass
class Spilled:
    """The merge of the summaries in some files, and of a small one if there is one."""

    paths: tuple[str, ...] = ()
    inline: Summary | None = None

    @classmethod
    def of(cls, folder: JobFolder, summary: Summary) -> "Spilled":
        """Write the summary to a file if it is large."""
        if _size(summary) <= MAX_INLINE_BYTES:
            return cls((), summary)
        # A job may write thousands of these, so an attempt's 32 bits alone could repeat.
        path = folder.path(folder.name(JobFile.SPILL, token=secrets.token_hex(3)))
        write_plain_file(path, summary.to_plain())
        return cls((path,))

    def load(self) -> Summary:
        """The summary. The files are read one at a time."""
        stored = map(_read, self.paths)
        parts = chain(stored, [] if self.inline is None else [self.inline])
        merged = next(parts)
        if isinstance(merged, ClassSums) and self.paths:  # A collector needs no third copy for the result.
            collector = ClassCollector(merged.sums.shape[1])
            collector.add_sums(merged)
            del merged
            deque(map(collector.add_sums, cast(Iterator[ClassSums], parts)), maxlen=0)
            return collector.result()
        for part in parts:
            merged = merged.merge(part)
            del part  # Before the next one is read.
        return merged


Part = tuple[tuple[int, str], Spilled]
"""A summary, keyed by its table and its name."""


def _read(path: str) -> Summary:
    return Summary.load(read_plain_file(path))


def _size(value: object) -> int:
    """Roughly the bytes of a summary once serialized."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str):
        return len(value) + _BYTES_PER_LIST_ITEM
    if isinstance(value, list) and len(value) > 2**16:  # Labels, too many to visit each.
        return 2**8 * _size(value[:: 2**8])
    if isinstance(value, Mapping):
        return _size(list(value.values()))
    if is_dataclass(value):
        return _size([getattr(value, field.name) for field in fields(value)])
    return sum(map(_size, value)) if isinstance(value, list | tuple) else _BYTES_PER_LIST_ITEM


def keyed_parts(folder: JobFolder, table: int, parts: Mapping[str, Summary]) -> Iterator[Part]:
    """A unit's summaries as elements."""
    return (((table, name), Spilled.of(folder, part)) for name, part in parts.items())


class LazyParts(Mapping[str, Summary]):
    """Merged elements as summaries, by name. Each is read when asked for: a repeated commit finds its files gone."""

    def __init__(self, parts: Iterable[tuple[str, Spilled]]) -> None:
        self._parts = dict(parts)

    def __getitem__(self, name: str) -> Summary:
        return self._parts[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


class MergeSpilled(beam.CombineFn):
    """Merges summaries of one kind, in any order and grouping. No file is changed, so any call may be repeated."""

    def __init__(self, plan: PlanFile) -> None:
        self._plan = plan

    def create_accumulator(self) -> Spilled:
        return Spilled()

    def add_input(self, accumulator: Spilled, element: Spilled) -> Spilled:
        merged = Spilled(
            accumulator.paths + element.paths, element.inline if accumulator.inline is None else accumulator.inline
        )
        if accumulator.inline is not None and element.inline is not None:
            first, second = accumulator.inline, element.inline
            merged.inline = inline = self._plan.run(lambda _: first.merge(second))  # It may write a file.
            if _size(inline) > MAX_INLINE_BYTES:
                merged = Spilled(merged.paths + self._plan.run(lambda plan: Spilled.of(plan.folder, inline)).paths)
        if len(merged.paths) > _MAX_FILES:
            return self._plan.run(lambda plan: Spilled.of(plan.folder, merged.load()))
        return merged

    def merge_accumulators(self, accumulators: Iterable[Spilled]) -> Spilled:
        merged = Spilled()
        for accumulator in accumulators:
            merged = self.add_input(merged, accumulator)
        return merged

    def extract_output(self, accumulator: Spilled) -> Spilled:
        return accumulator
