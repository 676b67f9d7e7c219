"""Reading packed features in torch. Needs no Beam."""

from .dequantizer import Dequantizer
from .store import FeatureStore

__all__ = ["Dequantizer", "FeatureStore"]
