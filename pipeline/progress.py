"""Showing a job's progress on standard error: bars on a terminal, and lines elsewhere."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress

from .planner import Job

_NAMES = {1: "Pass 1: statistics", 2: "Pass 2: packing"}
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing(job: Job) -> Iterator[None]:
    from ..transforms.progress import listening

    units, console, lock = job.plan.units, Console(stderr=True, highlight=False), threading.Lock()
    totals = {
        1: sum(unit.weight for unit in units if unit.table in job.unfitted),
        2: sum(unit.weight for unit in units) * job.plan.pack,
    }
    done, next_line = dict.fromkeys(totals, 0.0), dict.fromkeys(totals, 0.0)
    bars = Progress(console=console, disable=not console.is_terminal, refresh_per_second=4)
    tasks = {step: bars.add_task(_NAMES[step], total=total) for step, total in totals.items() if total}

    def advance(step: int, weight: float) -> None:
        if step not in tasks:
            return
        with lock:
            done[step] += weight
            share = min(done[step] / totals[step] + 1e-9, 1)
            bars.update(tasks[step], completed=share * totals[step])
            if not console.is_terminal and next_line[step] < (float("inf") if share == 1 else time.monotonic()):
                console.print(f"{_NAMES[step]} {share:.0%}")
                next_line[step] = float("inf") if share == 1 else time.monotonic() + _SECONDS_BETWEEN_LINES

    with bars if console.is_terminal else nullcontext(), listening(job.plan.job, advance):
        yield
