"""A read session as the plan records it."""

from datetime import UTC, datetime, timedelta
from functools import cached_property

import pyarrow as pa

from ...base.records import Record, decode_schema

# Allows for a clock that is behind BigQuery's, and for the time that a runner takes to start.
_EXPIRY_MARGIN = timedelta(minutes=10)


class Session(Record):
    """One division of a snapshot's rows into streams. Another session of that snapshot may divide them differently."""

    streams: list[str]
    expires: datetime
    estimated_bytes: int
    arrow_schema: str
    """Of the streams' batches, as a base64 IPC message."""

    @cached_property
    def schema(self) -> pa.Schema:
        """`arrow_schema`, decoded."""
        return decode_schema(self.arrow_schema)

    def is_expired(self) -> bool:
        """Whether it has ended, or is about to."""
        return datetime.now(UTC) > self.expires - _EXPIRY_MARGIN
