"""Outputs on disk, and the files that they are made from. Needs neither Beam nor torch."""

from .access import packed_source  # noqa: F401  Registers its kind of source.
from .access.edges import UnknownNodeError
from .access.rowstore import RowStore
from .categories.vocabulary import Vocabulary
from .direct.pack import pack
from .errors import (
    DuplicateIdError,
    FitMismatchError,
    FormatVersionError,
    ManifestError,
    RowIndexError,
    ShardError,
    UnknownIdError,
)
from .output.folder import Output, load_fit
from .output.manifest import Manifest
from .table.fit import Fit
from .tools.export import IdGapError, export_packed
from .tools.onnx import onnx_decoder

__all__ = [
    "DuplicateIdError",
    "Fit",
    "FitMismatchError",
    "FormatVersionError",
    "IdGapError",
    "Manifest",
    "ManifestError",
    "Output",
    "RowIndexError",
    "RowStore",
    "ShardError",
    "UnknownIdError",
    "UnknownNodeError",
    "Vocabulary",
    "export_packed",
    "load_fit",
    "onnx_decoder",
    "pack",
]
