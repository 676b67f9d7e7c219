"""What every form of segment provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..errors import DataError
from ..memory import has_nan
from ..plain import Plain, checked_array


@dataclass(eq=False)
class Segment(Plain, ABC):
    """A run of whole bytes in the packed row that holds the features `columns`.

    A subclass names its `form`, and checks in `__post_init__` all that its kernels rely on. In the methods below,
    a float matrix is C-contiguous float32 `[rows, len(columns)]` and a packed one uint8 `[rows, size]`.
    """

    form: ClassVar[str]
    _forms: ClassVar[dict[str, type["Segment"]]] = {}

    columns: np.ndarray

    def __init_subclass__(cls) -> None:
        Segment._forms[cls.form] = cls

    def __post_init__(self) -> None:
        self.columns = checked_array("columns", self.columns, np.int64, None)

    @property
    @abstractmethod
    def size(self) -> int:
        """Bytes in each row."""

    @abstractmethod
    def encode(self, x: np.ndarray, out: np.ndarray) -> None:
        """Pack `x`, which holds NaN only for the raw and mask forms. May raise `BadValueError`."""

    def encode_if_complete(self, x: np.ndarray, out: np.ndarray) -> bool:
        """`encode`, unless `x` holds a NaN. A form that can notice one as it goes saves a pass over the values."""
        if has_nan(x):
            return False
        self.encode(x, out)
        return True

    @abstractmethod
    def decode(self, addresses: np.ndarray, out: np.ndarray) -> None:
        """Decode the `size` bytes at each int64 address."""

    @abstractmethod
    def reference_encode(self, x: np.ndarray) -> np.ndarray:
        """`encode` in plain NumPy."""

    @abstractmethod
    def reference_decode(self, packed: np.ndarray) -> np.ndarray:
        """`decode` in plain NumPy."""

    def levels(self) -> list[np.ndarray] | None:
        """For each column the value of each code, if the form has such a list."""
        return None

    def to_plain(self) -> dict[str, Any]:
        return {"form": self.form, **super().to_plain()}

    @staticmethod
    def load(plain: Mapping[str, Any]) -> "Segment":
        if plain["form"] not in Segment._forms:
            raise DataError(f"the fit uses the form {plain['form']!r}, which this featpack lacks. Upgrade featpack.")
        return Segment._forms[plain["form"]].from_plain({key: item for key, item in plain.items() if key != "form"})
