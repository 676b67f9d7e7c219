"""Decoding in torch operations, which run on any device. Each module of this package registers its forms."""

import importlib
import pkgutil

from .decoder import Constants, Decoder

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)

__all__ = ["Constants", "Decoder"]
