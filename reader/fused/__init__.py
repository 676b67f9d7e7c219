"""Gathering and decoding rows in one Triton kernel, on a CUDA device. Triton is imported on first use."""

from .guard import GuardedDecoder, is_eager, runs_on
from .tables import supports

__all__ = ["GuardedDecoder", "is_eager", "runs_on", "supports"]
