"""Detects ids that count up by one, whose rows can be found without an index."""

import numpy as np
import pyarrow as pa

from .columns import plain_array


class ConsecutiveIds:
    """Follows an id column batch by batch."""

    def __init__(self) -> None:
        self.first: int | None = None
        """The first id, if there are some and all are integers that count up by one."""
        self._rows = 0

    def add(self, ids: pa.Array) -> None:
        """Take in the next ids."""
        if not len(ids) or (self._rows and self.first is None):
            return
        first = _first_of_range(plain_array(ids))
        if not self._rows:
            self.first = first
        elif first is None or first - self._rows != self.first:
            self.first = None
        self._rows += len(ids)


def _first_of_range(ids: pa.Array) -> int | None:
    if not pa.types.is_integer(ids.type) or ids.null_count:
        return None
    values = ids.to_numpy()
    first, last = int(values[0]), int(values[-1])
    # The differences alone would accept ids that wrap around their type.
    return first if last - first == len(values) - 1 and (np.diff(values) == 1).all() else None
