"""What pass 1 gathers: collectors take rows, and their summaries merge in any order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from .plain import Plain


class Summary(Plain, ABC):
    """Plain data about some rows. A subclass names its `kind`, under which it is saved."""

    kind: ClassVar[str]
    _kinds: ClassVar[dict[str, type["Summary"]]] = {}

    def __init_subclass__(cls) -> None:
        Summary._kinds[cls.kind] = cls

    @abstractmethod
    def merge(self, other: Self) -> Self:
        """The summary of both sets of rows. Changes neither."""

    def to_plain(self) -> dict[str, Any]:
        return {"kind": self.kind, **super().to_plain()}

    @staticmethod
    def load(plain: Mapping[str, Any]) -> "Summary":
        return Summary._kinds[plain["kind"]].from_plain({key: item for key, item in plain.items() if key != "kind"})


class Collector(Protocol):
    def add(self, x: np.ndarray) -> None:
        """Take float32 `[rows, features]` in either memory order. It may hold NaN and infinities."""

    def result(self) -> Summary: ...


def merge_parts(a: Mapping[str, Summary], b: Mapping[str, Summary]) -> dict[str, Summary]:
    """Merge the summaries of equal name and keep the others."""
    return {**a, **{name: a[name].merge(part) if name in a else part for name, part in b.items()}}
