"""Which parts of a table an output lacks, although compactions may have mixed packed rows with new ones.

Each run records the parts that it read. To compare a later version with those, the compactions that took in packed
rows are undone, on paper. A packed part that is then still absent was changed or deleted.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .records import Compaction, Part


@dataclass
class Comparison:
    """A version of a table, against the parts that are packed."""

    gained: list[Part]
    """Parts that are not packed as they are. A Lance fragment whose columns were rewritten is also `lost`."""
    lost: list[Part]
    """Packed parts that the version does not have as they were."""
    undone: list[Compaction]


def _has(parts: dict[str, Part], old: Part) -> bool:
    """Whether `old` is among the parts with the same values. It may have gained columns."""
    new = parts.get(old.key)
    if new is None or set(old.null_fields) & set(new.added_fields):
        return False
    return new.added_files[: len(old.added_files)] == old.added_files


def compare(current: Iterable[Part], packed: Iterable[Part], compactions: Iterable[Compaction]) -> Comparison:
    """Compare a version's parts with the packed ones."""
    parts, packed_by_key = {part.key: part for part in current}, {part.key: part for part in packed}
    with_packed_rows, relevant, undone = set(packed_by_key), [], list[Compaction]()
    for compaction in sorted(compactions, key=lambda compaction: compaction.order):
        if any(part.key in with_packed_rows for part in compaction.before):
            with_packed_rows.update(part.key for part in compaction.after)
            relevant.append(compaction)
    for compaction in reversed(relevant):
        if all(_has(parts, part) for part in compaction.after):
            for part in compaction.after:
                del parts[part.key]
            parts = {part.key: part for part in compaction.before} | parts
            undone.insert(0, compaction)
    lost = {key: part for key, part in packed_by_key.items() if not _has(parts, part)}
    gained = [part for key, part in parts.items() if key not in packed_by_key or key in lost]
    return Comparison(gained, list(lost.values()), undone)
