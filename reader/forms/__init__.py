"""Decoders in torch operations, which run on any device. There is one for each form, the byte layout of a segment.

Every module of this package is imported, which registers its decoders.
"""

import importlib
import pkgutil

from .decoder import Constants, Decoder
from .finisher import Finisher
from .row import RowDecoder

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)

__all__ = ["Constants", "Decoder", "Finisher", "RowDecoder"]
