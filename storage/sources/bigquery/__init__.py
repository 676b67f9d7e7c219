"""BigQuery tables as input, through the Storage Read API. Only `client.py` needs the bigquery extra."""

from typing import Any

from ..source import Source
from .source import BigQuerySource

KINDS: list[type[Source[Any]]] = [BigQuerySource]
