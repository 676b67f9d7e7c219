"""The forms that a segment of a packed row can take. Each module of this package registers its own."""

import importlib
import pkgutil

from .affine import Affine
from .mask import Mask
from .raw import Raw
from .segment import Segment
from .table import Table

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)

__all__ = ["Affine", "Mask", "Raw", "Segment", "Table"]
