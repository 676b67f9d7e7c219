"""Delta, Iceberg and Lance tables as input. Each format's library is imported only once such a table is found."""

from typing import Any

from ..source import Source
from .delta import DeltaSource
from .iceberg import IcebergSource
from .lance import LanceSource

KINDS: list[type[Source[Any]]] = [IcebergSource, DeltaSource, LanceSource]
