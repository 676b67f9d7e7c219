"""Overlaps the disk reads of a loader's next batch with the use of its current one."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar, cast

Batch = TypeVar("Batch")


class Lookahead(Generic[Batch]):
    """Iterates over a loader one item ahead. It can be iterated again, and has a length, if the loader does.

    Args:
        loader: Yields what each batch is made from.
        start: Starts an item's reads in the background, and returns a function that finishes its batch.
    """

    def __init__(self, loader: Iterable[Any], start: Callable[[Any], Callable[[], Batch]]) -> None:
        self._loader, self._start = loader, start

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __iter__(self) -> Iterator[Batch]:
        started = map(self._start, self._loader)
        finish = next(started, None)
        while finish is not None:
            batch = finish()  # Before the next reads start, so that it does not queue behind them.
            finish = next(started, None)
            yield batch
