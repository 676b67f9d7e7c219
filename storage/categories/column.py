"""What a job knows of a categorical column before it has counted the values."""

from dataclasses import dataclass

from .values import Kind

DEFAULT_MAX_CATEGORIES = 1_000_000
MAX_CATEGORIES = 100_000_000


@dataclass(frozen=True)
class Categorical:
    """A categorical column's type, and the limits of its vocabulary."""

    name: str
    kind: Kind
    is_list: bool = False
    is_label: bool = False
    """New rows and requests may lack a label."""
    max_categories: int = DEFAULT_MAX_CATEGORIES
    min_count: int = 1

    @property
    def saved_counts(self) -> int:
        """How many of the most frequent values the statistics keep, for a later fit with other limits."""
        return max(self.max_categories, DEFAULT_MAX_CATEGORIES)


def original_name(name: str) -> str:
    """The shards' column that holds the exact values of a categorical column which was also kept."""
    return f"{name}.original"
