"""An edit's steps up to its decision, in this process and without writing anything."""

from collections.abc import Mapping

import numpy as np

from ..filesystems import files
from ..job.edit import Outcome
from .context import EditContext
from .decide import decide
from .search import list_searches, search_shard
from .steps import outcome_of


class MemoryArrays:
    """`Arrays` for a dry run, which writes nothing."""

    def __init__(self) -> None:
        self._saved: dict[str, Mapping[str, np.ndarray]] = {}

    def save(self, **arrays: np.ndarray) -> str:
        """Returns a key."""
        self._saved[name := str(id(arrays))] = arrays
        return name

    def load(self, name: str) -> Mapping[str, np.ndarray]:
        """The arrays under the key."""
        return self._saved[name]


def foresee(context: EditContext) -> Outcome:
    """What the edit would do. Raises what the job would."""
    searched = files.parallel_map(lambda search: search_shard(context, search), list_searches(context))
    return outcome_of(context, decide(context, searched))
