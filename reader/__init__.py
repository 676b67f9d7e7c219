"""Reading packed features in torch. Needs no Beam."""

from .dequantizer import Dequantizer

__all__ = ["Dequantizer"]
