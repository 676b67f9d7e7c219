"""Progress from workers to the driver, and the word to stop from the driver to them, when they share a process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..quantization.errors import FeatpackError

# Takes the pass, 1 or 2, and the weight of input newly done.
Listener = Callable[[int, float], None]

_STOP_SECONDS = 3


@dataclass
class _Channel:
    listener: Listener | None = None
    stopped: bool = False
    busy: int = 0
    changed: threading.Condition = field(default_factory=threading.Condition)


_CHANNELS: dict[str, _Channel] = {}
_THREAD = threading.local()


@contextmanager
def listening(job: str, listener: Listener | None) -> Iterator[None]:
    """An exception in the block stops the job's workers at their next batch, and waits briefly for them."""
    channel = _CHANNELS[job] = _Channel(listener)
    try:
        yield
    except BaseException:
        channel.stopped, channel.listener = True, None  # The channel stays, for a worker that has yet to begin.
        with channel.changed:
            channel.changed.wait_for(lambda: not channel.busy, _STOP_SECONDS)
        raise
    _CHANNELS.pop(job, None)


@contextmanager
def working(job: str) -> Iterator[None]:
    """Around a worker's task. The task keeps its channel, so a rerun of the job does not revive it."""
    channel = _THREAD.channel = _CHANNELS.get(job) or _Channel()
    with channel.changed:
        channel.busy += 1
    try:
        _check(channel)
        yield
    finally:
        _THREAD.channel = None
        with channel.changed:
            channel.busy -= 1
            channel.changed.notify_all()


def report(job: str, step: int, weight: float) -> None:
    if channel := getattr(_THREAD, "channel", None) or _CHANNELS.get(job):
        _check(channel)
        if listener := channel.listener:
            listener(step, weight)


def _check(channel: _Channel) -> None:
    if channel.stopped:
        raise FeatpackError("the job was cancelled.")
