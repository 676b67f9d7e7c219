"""A stand-in for BigQuery's Storage Read API on loopback, built on Google's own message types.

Like the service, it reads a table as of a time, and each session divides the rows among its streams in its own way.
DuckDB evaluates the row restrictions.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import duckdb
import google.auth
import grpc
import numpy as np
import pyarrow as pa
import pytest
from google.cloud.bigquery_storage_v1 import types

CODE = grpc.StatusCode


def selected(table, names):
    """The columns and dotted struct fields, in the table's order."""

    def pruned(fields, arrays, prefix):
        for column, array in zip(fields, arrays, strict=True):
            name = prefix + column.name
            if name in names:
                yield column, array
            elif any(wanted.startswith(f"{name}.") for wanted in names):
                inner, parts = zip(*pruned(column.type, array.flatten(), f"{name}."), strict=True)
                struct = pa.StructArray.from_arrays(parts, fields=inner, mask=array.is_null())
                yield column.with_type(struct.type), struct

    fields, arrays = zip(*pruned(table.schema, [column.combine_chunks() for column in table.columns], ""), strict=True)
    return pa.table(list(arrays), pa.schema(fields))


@dataclass
class Service:
    """The tables, the settings that a test may change, and a log of the requests."""

    streams: int = 4
    shuffles: bool = True
    batch_rows: int = 64
    lifetime: timedelta = timedelta(hours=6)
    refusal: tuple | None = None
    """The status code and message with which every new session is refused."""
    before_batch: object = None
    """Called with the ReadRows request and the offset of the next batch. It may return a status code and message."""
    versions: dict = field(default_factory=dict)
    sessions: list = field(default_factory=list)
    reads: list = field(default_factory=list)
    rows: dict = field(default_factory=dict)
    expired: set = field(default_factory=set)
    numbers: object = field(default_factory=itertools.count)

    def write(self, name, table, time=None):
        """Replace the rows of PROJECT.DATASET.TABLE, now or at an earlier time. Returns its URL."""
        resource = "projects/{}/datasets/{}/tables/{}".format(*name.rsplit(".", 2))
        self.versions.setdefault(resource, []).append((time or datetime.now(UTC), pa.table(table)))
        return f"bq://{name}"

    def expire(self):
        """End every session so far."""
        self.expired.update(self.rows)

    def create_read_session(self, request, context):
        self.sessions.append(request)
        wanted, options = request.read_session, request.read_session.read_options
        if self.refusal:
            context.abort(*self.refusal)
        assert wanted.data_format == types.DataFormat.ARROW
        assert request.preferred_min_stream_count <= request.max_stream_count <= 1000
        time = wanted.table_modifiers.snapshot_time or datetime.now(UTC)
        if time < datetime.now(UTC) - timedelta(days=7):
            context.abort(CODE.INVALID_ARGUMENT, "request failed: Invalid snapshot time")
        versions = [table for written, table in self.versions.get(wanted.table, ()) if written <= time]
        if not versions:
            context.abort(CODE.NOT_FOUND, f"request failed: Not found: Table {wanted.table}")
        table, number = versions[-1], next(self.numbers)
        order = np.random.default_rng(number).permutation(len(table)) if self.shuffles else np.arange(len(table))
        parts = np.array_split(order, self.streams) if len(table) else []
        if options.row_restriction:  # As in BigQuery, it applies within each stream, and may leave one empty.
            try:
                passes = duckdb.connect().from_arrow(table).project(options.row_restriction).fetchall()
            except duckdb.Error as error:
                context.abort(CODE.INVALID_ARGUMENT, f"request failed: Query error: {error}")
            parts = [part[np.array([bool(passes[row][0]) for row in part], bool)] for part in parts]
        if options.selected_fields:
            table = selected(table, set(options.selected_fields))
        name = f"{request.parent}/locations/us/sessions/s{number}"
        streams = {f"{name}/streams/{index}": table.take(part) for index, part in enumerate(parts)}
        self.rows |= streams
        return types.ReadSession(
            name=name,
            expire_time=datetime.now(UTC) + self.lifetime,
            arrow_schema=types.ArrowSchema(serialized_schema=table.schema.serialize().to_pybytes()),
            streams=[types.ReadStream(name=stream) for stream in streams],
            estimated_total_bytes_scanned=table.nbytes,
        )

    def read_rows(self, request, context):
        self.reads.append(request)
        table = self.rows[request.read_stream]
        for offset in range(request.offset, len(table), self.batch_rows):
            if failure := self.before_batch and self.before_batch(request, offset):
                context.abort(*failure)
            if request.read_stream in self.expired:
                problem = f"there was an error operating on '{request.read_stream}': session expired at some time"
                context.abort(CODE.FAILED_PRECONDITION, problem)
            (batch,) = table.slice(offset, self.batch_rows).combine_chunks().to_batches()
            rows = types.ArrowRecordBatch(serialized_record_batch=batch.serialize().to_pybytes())
            yield types.ReadRowsResponse(arrow_record_batch=rows, row_count=len(batch))
        yield types.ReadRowsResponse(stats=types.StreamStats())


@contextmanager
def serving():
    """Yields a `Service`. The client, here and in child processes, talks only to it, and looks up no credentials."""
    service = Service()
    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            service.create_read_session, types.CreateReadSessionRequest.deserialize, types.ReadSession.serialize
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(
            service.read_rows, types.ReadRowsRequest.deserialize, types.ReadRowsResponse.serialize
        ),
    }
    handler = grpc.method_handlers_generic_handler("google.cloud.bigquery.storage.v1.BigQueryRead", methods)
    with ThreadPoolExecutor(8) as pool, pytest.MonkeyPatch.context() as patch:
        server = grpc.server(pool, [handler])
        patch.setenv("BIGQUERY_STORAGE_EMULATOR_HOST", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        patch.setattr(google.auth, "default", lambda *_, **__: pytest.fail("the client looked for credentials"))
        server.start()
        try:
            yield service
        finally:
            server.stop(None).wait()
