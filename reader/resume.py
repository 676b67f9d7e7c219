"""The epoch and the step to resume at, in shared memory so that persistent DataLoader workers see them change."""

import os
from typing import Any, NamedTuple

import torch

from ..quantization import ConfigError

_EPOCH, _RESUME_STEP, _FIRST_STEP, _IN_WORKERS, _RESUME_WINDOW, _FIRST_WINDOW = range(6)
_MAX_RANKS, _MAX_WORKERS = 64, 512  # Ranks share this memory only if they inherited the dataset, so on one machine.


class Position(NamedTuple):
    """A step of an epoch."""

    epoch: int
    step: int
    rounds_window: int = 0
    """If not 0, the epoch is in `RoundsOrder`, with a window of this many steps."""


class ResumeState:
    """The position in an epoch. A resume step applies to the next iteration only; each worker marks it as used."""

    def __init__(self) -> None:
        self.__setstate__(
            {
                "_counters": torch.zeros(6, dtype=torch.int64, device="cpu"),
                "_resumed": torch.zeros((_MAX_RANKS, _MAX_WORKERS), dtype=torch.bool, device="cpu"),
                "_owner_pid": os.getpid(),
                "_worker_resume": None,
                "taken": 0,
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._counters: torch.Tensor = state["_counters"].share_memory_()
        self._resumed: torch.Tensor = state["_resumed"].share_memory_()
        self._owner_pid: int = state["_owner_pid"]
        self._worker_resume: Position | None = state["_worker_resume"]
        self.taken: int = state["taken"]
        """Batches that this process has yielded in the current iteration."""
        self._current = Position(0, 0)

    def _unshare(self) -> None:
        """Copy the state if it came from another process, so that a rank does not move the ranks that share it."""
        if self._owner_pid != os.getpid():
            self._counters, self._resumed = (part.clone().share_memory_() for part in (self._counters, self._resumed))
            self._owner_pid = os.getpid()

    @property
    def epoch(self) -> int:
        """The current epoch."""
        return int(self._counters[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If it is the current one, keep the resume step."""
        self._unshare()
        if epoch != self.epoch:
            self.seek(Position(epoch, 0))

    def seek(self, position: Position) -> None:
        """Make the next iteration start at `position`."""
        if torch.utils.data.get_worker_info():  # StatefulDataLoader gives each worker its own state.
            self._worker_resume = position
            return
        self._unshare()
        epoch, step, window = position
        self._counters.copy_(torch.tensor([epoch, step, step, 0, window, window], device="cpu"))
        self._resumed.zero_()
        self.taken = 0

    def begin(self, rank: int) -> tuple[Position, int]:
        """Start an iteration. Returns this process's first position, and the stride between its steps."""
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if workers > _MAX_WORKERS:
            raise ConfigError(f"a PackedDataset takes at most {_MAX_WORKERS} DataLoader workers, not {workers}")
        if info is None:
            self._unshare()
        resumed = self._resumed[rank % _MAX_RANKS]
        saved = Position(self.epoch, int(self._counters[_RESUME_STEP]), int(self._counters[_RESUME_WINDOW]))
        first = self._worker_resume or (Position(self.epoch, 0) if resumed[worker] else saved)
        resumed[worker::workers] = True
        self._counters[_FIRST_STEP], self._counters[_IN_WORKERS] = first.step, info is not None
        self._counters[_FIRST_WINDOW] = first.rounds_window
        self._worker_resume, self._current, self.taken = None, first, 0
        return first._replace(step=first.step + worker), workers

    def position(self, taken: int | None) -> Position:
        """The epoch and the next step, after `taken` batches of the current iteration."""
        if info := torch.utils.data.get_worker_info():
            first = self._worker_resume or self._current
            return first._replace(step=first.step + self.taken * info.num_workers)
        if taken is None and self._counters[_IN_WORKERS]:
            raise ConfigError(
                "DataLoader workers read ahead, so the data set cannot tell how many batches you have used. "
                "Call state_dict(taken=n), with the number that you took from the loader in this loop."
            )
        step = int(self._counters[_FIRST_STEP]) + (self.taken if taken is None else taken)
        return Position(self.epoch, step, int(self._counters[_FIRST_WINDOW]))
