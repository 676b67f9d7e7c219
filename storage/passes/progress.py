"""Progress reports and cancellation between the driver and the workers that run as its threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...quantization.errors import FeatpackError

# Called with the pass (1 or 2) and the weight of the input done since the last call.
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
    """Send the job's progress to `listener` during the block.

    An exception in the block stops the job's workers at their next batch, and waits briefly for them.
    """
    channel = _CHANNELS[job] = _Channel(listener)
    try:
        yield
    except BaseException:
        channel.stopped, channel.listener = True, None  # The channel stays registered, to stop late workers too.
        with channel.changed:
            channel.changed.wait_for(lambda: not channel.busy, _STOP_SECONDS)
        raise
    _CHANNELS.pop(job, None)


@contextmanager
def working(job: str) -> Iterator[None]:
    """Mark this thread as running a task of `job`, and raise if the job was cancelled.

    The task keeps its channel, so it stays cancelled even if the job is run again.
    """
    channel = _THREAD.channel = _CHANNELS.get(job) or _Channel()
    with channel.changed:
        channel.busy += 1
    try:
        _raise_if_stopped(channel)
        yield
    finally:
        _THREAD.channel = None
        with channel.changed:
            channel.busy -= 1
            channel.changed.notify_all()


def report(job: str, step: int, weight: float) -> None:
    """Report that pass `step` has done `weight` more of the input. Raises if the job was cancelled."""
    if channel := getattr(_THREAD, "channel", None) or _CHANNELS.get(job):
        _raise_if_stopped(channel)
        if listener := channel.listener:
            listener(step, weight)


def _raise_if_stopped(channel: _Channel) -> None:
    if channel.stopped:
        raise FeatpackError("the job was cancelled.")
