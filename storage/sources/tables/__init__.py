"""Delta, Iceberg and Lance tables as input. Each format's library is imported only once such a table is found."""

from collections.abc import Sequence
from typing import Any

from ..source import Source
from .delta import DeltaSource
from .iceberg import IcebergSource
from .lance import LanceSource
from .source import TableSource

_FORMATS: list[type[TableSource]] = [IcebergSource, DeltaSource, LanceSource]
KINDS: list[type[Source[Any]]] = [*_FORMATS]


def table_kind(paths: Sequence[str]) -> str | None:
    """The kind of source that `paths` name, if that is one of these tables."""
    return next((format.kind for format in _FORMATS if format.table_path(paths)), None)
