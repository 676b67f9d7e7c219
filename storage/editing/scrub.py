"""Taking what could give a removed row away out of a run's statistics and rejected rows."""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ...quantization.quality.damage import Damage
from ...quantization.rotation.groups import SAMPLE
from ...quantization.statistics.classes import ClassSums, Label
from ...quantization.statistics.table import Statistics
from ..access.ids import IdIndex
from ..base.columns import is_text, plain_type
from ..output.folder import OutputTable
from ..output.manifest import Run

# The mean of fewer rows than this is close to each of them.
_FEW_ROWS = 32
_NO_DECODED_SUMS = "rows have been removed since"


def scrubbed(statistics: Statistics, labels: Container[Label] | None) -> Statistics | None:
    """The statistics without their row sample and the small classes among `labels`. None if they have neither.

    With None for `labels`, all small classes go. So do the class sums of the decoded rows, from which the remaining
    rows could be subtracted exactly.
    """
    parts = {name: part for name, part in statistics.parts.items() if name != SAMPLE}
    has_changed = len(parts) < len(statistics.parts)
    if classes := statistics.classes:
        is_hit = np.array([labels is None or label in labels for label in classes.labels], bool)
        if not (is_kept := ~is_hit | (classes.rows >= _FEW_ROWS)).all():
            parts["classes"], has_changed = _only(classes, is_kept), True
    if isinstance(damage := parts.get("damage"), Damage) and damage.classes and damage.classes.labels:
        nothing = replace(_only(damage.classes, np.zeros(len(damage.classes.labels), bool)), refusal=_NO_DECODED_SUMS)
        parts["damage"], has_changed = replace(damage, classes=nothing), True
    return Statistics(parts) if has_changed else None


def _only(classes: ClassSums, is_kept: np.ndarray) -> ClassSums:
    labels = [label for label, kept in zip(classes.labels, is_kept, strict=True) if kept]
    return ClassSums(labels, classes.rows[is_kept], classes.sums[is_kept], classes.counts[is_kept], classes.refusal)


class RejectFilter:
    """Finds the rejected rows that may belong to a listed id, in any of the `columns`.

    That includes each row whose id cannot be told from its entry.
    """

    def __init__(self, index: IdIndex, kind: pa.DataType, columns: Sequence[str]) -> None:
        self._index, self._columns, kind = index, columns, plain_type(kind)
        self._json_type = str if is_text(kind) else int if pa.types.is_integer(kind) else None

    def _may_match(self, line: bytes) -> bool:
        values: list[Any] = [json.loads(line).get("values", {}).get(name) for name in self._columns]
        if any(type(value) is not self._json_type for value in values):
            return True
        try:
            return bool((self._index.find(pa.array(values)) >= 0).any())
        except (OverflowError, UnicodeError):
            return True

    def writer(self, table: OutputTable, run: Run) -> Callable[[IO[bytes]], None] | None:
        """What writes a run's other rejected rows. None if they all stay."""

        def lines() -> Iterator[bytes]:
            for path in run.rejects:
                with table.output.open(path) as file:
                    yield from file

        if not any(map(self._may_match, lines())):
            return None
        return lambda sink: sink.writelines(line for line in lines() if not self._may_match(line))
