"""Input as Arrow batches. `source.Source` is the protocol, which `files/`, `tables/` and `bigquery/` implement.

To add a kind of source, implement the protocol and pass the class to `register`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...quantization.errors import ConfigError
from ..errors import FormatVersionError
from . import bigquery, tables
from .files.source import FileSource
from .options import InputOptions, Roles
from .source import Batch, Piece, Source, Survey

__all__ = ["Batch", "InputOptions", "Piece", "Roles", "Source", "Survey", "load_source", "open_source", "register"]

_URL_WITH_PASSWORD = re.compile(
    r"[\w+.-]+://([^/@]*:[^@]*@|.*[?&][\w.-]*(secret|token|password|credential|signature|key)[\w.-]*=)", re.IGNORECASE
)
_KINDS: dict[str, type[Source[Any]]] = {kind.kind: kind for kind in bigquery.KINDS + tables.KINDS}
_KINDS[FileSource.kind] = FileSource


def register(kind: type[Source[Any]]) -> None:
    """Add a kind of source that is defined in a higher layer."""
    _KINDS[kind.kind] = kind


def open_source(paths: Sequence[str], options: InputOptions, output: str | None = None) -> Source[Any]:
    """Pin the input that `--input` names. Nothing below the folder `output` counts as input."""
    for path in paths:
        if _URL_WITH_PASSWORD.match(path):  # The plan and the manifest record the input, so the message does not.
            raise ConfigError(
                "--input: a URL holds a password, key or token. Take that out, and give it in the environment or in "
                "the catalog's configuration."
            )
    for kind in _KINDS.values():
        if kind is not FileSource and (source := kind.find(paths, options, output)) is not None:
            return source
    for option in ("snapshot", "where"):
        if paths and getattr(options, option) is not None:
            raise ConfigError(f"--{option} is for Delta, Iceberg, Lance and BigQuery tables, and {paths[0]} is none.")
    return FileSource.find(paths, options, output)


def load_source(kind: str, plain: Mapping[str, Any], options: InputOptions) -> Source[Any]:
    """Rebuild a source from its `to_plain()`. Raises `FormatVersionError` for a kind that a later release added."""
    if kind not in _KINDS:
        raise FormatVersionError(f"the output was packed from a source of the kind {kind!r}. Upgrade featpack.")
    return _KINDS[kind].from_plain(plain, options)
