"""Beam transforms and combiners."""

from .combiners import MergeSummaries
from .quantize import FitQuantizer, Quantize
from .write_packed import WritePacked

__all__ = ["FitQuantizer", "MergeSummaries", "Quantize", "WritePacked"]
