"""Beam transforms and combiners."""

from .combiners import MergeSummaries
from .quantize import FitQuantizer, Quantize

__all__ = ["FitQuantizer", "MergeSummaries", "Quantize"]
