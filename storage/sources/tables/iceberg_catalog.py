"""Finding an Iceberg table's metadata: in a catalog, in a metadata file, or in the table's folder."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from ....quantization.errors import ConfigError, DataError, listing
from ...filesystems import files
from .libraries import import_library, library_errors

CATALOG_SCHEME = "iceberg://"
METADATA_SUFFIX = ".metadata.json"
_NUMBERED = re.compile(r"v?([0-9]{1,18})(-[^/]*|\.gz)?\.metadata\.json")


class OpenTable(NamedTuple):
    """pyiceberg's `TableMetadata` and `FileIO`."""

    metadata: Any
    io: Any
    catalog_io: bool
    """Whether `io` has settings from the catalog, which workers then need too."""


def open_table(path: str) -> OpenTable:
    """The table's current metadata. Raises `ConfigError` if there is no such catalog, table or file."""
    import_library("pyiceberg", "iceberg")
    if path.startswith(CATALOG_SCHEME):
        return _from_catalog(path)
    return _from_file(path if path.endswith(METADATA_SUFFIX) else _current_file(path))


def _from_catalog(url: str) -> OpenTable:
    from pyiceberg.catalog import load_catalog
    from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
    from pyiceberg.io import PY_IO_IMPL
    from pyiceberg.utils.config import Config

    from .iceberg_io import TableIO

    if not (match := re.fullmatch(r"([^/]+)/([^/]+\.[^/]+)", url.removeprefix(CATALOG_SCHEME))):
        raise ConfigError(f"--input {url}: write a table in a catalog as iceberg://CATALOG/NAMESPACE.TABLE.")
    name, identifier = match.groups()
    with library_errors("pyiceberg's configuration cannot be read", ConfigError):
        settings: Any = Config().get_catalog_config(name)
    if not settings:
        raise ConfigError(
            f"--input {url}: there is no catalog {name!r}. Describe it in ~/.pyiceberg.yaml, "
            f"or in variables such as PYICEBERG_CATALOG__{name.upper()}__URI."
        )
    settings = {PY_IO_IMPL: f"{TableIO.__module__}.{TableIO.__name__}"} | settings
    with library_errors(f"the catalog {name!r} cannot give the table {identifier}", ConfigError, settings.items()):
        try:
            table = load_catalog(name, **settings).load_table(identifier)
        except (NoSuchTableError, NoSuchNamespaceError):
            raise ConfigError(f"--input {url}: the catalog {name!r} has no table {identifier}.") from None
        return OpenTable(table.metadata, table.io, not isinstance(table.io, TableIO) or bool(table.io.catalog_io))


def _from_file(path: str) -> OpenTable:
    """Not `StaticTable`, which would take the class and the endpoint for its I/O from the file's own properties."""
    from pyiceberg.serializers import FromInputFile

    from .iceberg_io import TableIO

    io = TableIO()
    if files.filesystem(path).stat(path) is None:
        raise ConfigError(f"there is no Iceberg metadata file {path}.")
    with library_errors(f"{path} cannot be read as Iceberg metadata"):
        return OpenTable(FromInputFile.table_metadata(io.new_input(path)), io, False)


def _current_file(folder: str) -> str:
    """The metadata file with the highest number. Only the catalog knows for certain, so any doubt is an error.

    `version-hint.text` is no help: it is written after the commit, and may lag behind.
    """
    below, numbered = f"{folder}/metadata/", defaultdict(list)
    for file in files.filesystem(folder).walk(below[:-1]):
        if match := _NUMBERED.fullmatch(file.path.removeprefix(below)):
            numbered[int(match[1])].append(file.path)
    rivals = [path for paths in numbered.values() if len(paths) > 1 for path in paths]
    advice = "Give the current *.metadata.json file, or the table in its catalog as iceberg://CATALOG/NAMESPACE.TABLE."
    if not numbered:
        raise DataError(f"the metadata files of the Iceberg table {folder} are not numbered. {advice}")
    latest = numbered[max(numbered)]
    if len(latest) > 1:
        raise DataError(f"the Iceberg table {folder} has several latest versions: {listing(sorted(latest))}. {advice}")
    if len({_from_file(path).metadata.table_uuid for path in rivals}) > 1:
        raise DataError(f"{folder} holds the metadata of several Iceberg tables, as after a drop. {advice}")
    return str(latest[0])
