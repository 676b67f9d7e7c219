"""Delta, Iceberg and Lance tables as input."""

from typing import Any

from ..source import Source

KINDS: list[type[Source[Any]]] = []
