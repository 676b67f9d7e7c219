"""What stored JSON records share: the format version, their base class, and Arrow schemas as text."""

import base64
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from ..errors import ManifestError

FORMAT_VERSION = 2
"""The highest that can be read. An output is written in the lowest that can express it."""


class Record(BaseModel):
    """Unknown keys are kept, so that a later release may add some without a new format version."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class SparingRecord(Record):
    """A record that leaves the keys `omitted_if_empty` out, so that a table without that feature has no trace of it."""

    omitted_if_empty: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _without_empty(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialize(self).items() if value or key not in self.omitted_if_empty}


def encode_schema(schema: pa.Schema) -> str:
    """An Arrow schema as a base64 IPC message."""
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    """The inverse of `encode_schema`. Raises `ManifestError` if the text is damaged."""
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ManifestError(f"the manifest's Arrow schema is damaged ({error}).") from None
