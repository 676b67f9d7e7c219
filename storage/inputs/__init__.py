"""Input files of any supported format, as Arrow batches."""

from .discovery import find_files
from .format import Batch, InputFile, Piece
from .options import InputOptions, Roles
from .source import Source, cut_piece, place_of, read_piece, survey

__all__ = [
    "Batch",
    "InputFile",
    "InputOptions",
    "Piece",
    "Roles",
    "Source",
    "cut_piece",
    "find_files",
    "place_of",
    "read_piece",
    "survey",
]
