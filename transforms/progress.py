"""Progress from workers to the driver, when they share a process. Beam's counters arrive only at the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes the pass, 1 or 2, and the weight of input newly done. It may raise to stop the worker.
Listener = Callable[[int, float], None]

_LISTENERS: dict[str, Listener] = {}


@contextmanager
def listening(job: str, listener: Listener) -> Iterator[None]:
    _LISTENERS[job] = listener
    try:
        yield
    finally:
        _LISTENERS.pop(job, None)


def report(job: str, step: int, weight: float) -> None:
    if listener := _LISTENERS.get(job):
        listener(step, weight)
