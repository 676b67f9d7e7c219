"""Turning a user's rows into Arrow batches, for `FitQuantizer` and `Quantize`."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.windowed_value import WindowedValue

from ..storage.sources.chunks.convert import Batcher, MemoryChunk, element_chunks
from ..storage.sources.chunks.rows import Ignores, is_untyped

UNTYPED = "untyped"


class ToBatches(beam.DoFn):
    """Outputs Arrow record batches. Rows are gathered within their window and bundle, and Arrow passes at once.

    With `tag_untyped`, batches whose types were inferred from rows go to the output `UNTYPED`.
    """

    def __init__(self, ignores: Ignores, tag_untyped: bool = False) -> None:
        self._ignores, self._tag_untyped = ignores, tag_untyped

    def start_bundle(self) -> None:
        self._batchers: dict[Any, Batcher] = {}

    def process(self, element: Any, window: Any = beam.DoFn.WindowParam) -> Iterator[Any]:
        if isinstance(element, pa.RecordBatch | pa.Table):
            yield from filter(len, element.to_batches() if isinstance(element, pa.Table) else [element])
            return
        for chunk in element_chunks(self._batchers.setdefault(window, Batcher(self._ignores)), "an element", element):
            yield from (self._tagged(chunk, batch) for batch in _batches(chunk))

    def finish_bundle(self) -> Iterator[Any]:
        for window, batcher in self._batchers.items():
            for chunk in batcher.flush():
                for batch in _batches(chunk):
                    yield self._tagged(chunk, WindowedValue(batch, window.max_timestamp(), [window]))

    def _tagged(self, chunk: MemoryChunk, output: Any) -> Any:
        is_tagged = self._tag_untyped and is_untyped(chunk.schema)
        return beam.pvalue.TaggedOutput(UNTYPED, output) if is_tagged else output


def _batches(chunk: MemoryChunk) -> Iterator[pa.RecordBatch]:
    batches = chunk.read(0, chunk.rows, chunk.schema.names)
    return (batch.replace_schema_metadata(chunk.schema.metadata) for batch in batches)
