"""Outputs on disk, and the files that they are made from. Needs neither Beam nor torch."""

from .errors import (
    DuplicateIdError,
    FitMismatchError,
    FormatVersionError,
    ManifestError,
    RowIndexError,
    ShardError,
    UnknownIdError,
)
from .export import IdGapError, export_packed
from .fit import Fit
from .graph import UnknownNodeError
from .manifest import Manifest
from .onnx_export import onnx_decoder
from .output import Output, load_fit
from .rowstore import RowStore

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
    "export_packed",
    "load_fit",
    "onnx_decoder",
]
