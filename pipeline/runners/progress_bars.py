"""Showing a job's progress on standard error: bars on a terminal, and lines elsewhere."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.progress import Progress

from ...storage.editing.rewrite import PROGRESS_STEP
from ...storage.errors import StoreError
from ...storage.filesystems import files
from ...storage.planning.job import Job

_PASS_NAMES = {1: "Pass 1: statistics", 2: "Pass 2: packing", PROGRESS_STEP: "Rewriting shards"}
_SAMPLED_PASS_NAMES = {1: "Pass 1: statistics and packing", 2: "Pass 2: packing what is left"}
_SECONDS_BETWEEN_LINES = 10
_POLL_SECONDS = 1


@contextmanager
def show_progress(job: Job, in_process: bool) -> Iterator[Callable[[int, float], None]]:
    """Show progress in the block, and yield the listener that in-process workers report to.

    The progress of other workers is polled from the files that they write.
    """
    units, console, lock = job.plan.units, Console(stderr=True, highlight=False), threading.Lock()
    totals = {
        1: sum(unit.weight for unit in units if unit.table in job.unfitted),
        2: sum(unit.weight for unit in units) * job.plan.pack,
        PROGRESS_STEP: job.plan.edit.weight if job.plan.edit and in_process else 0,
    }
    done, next_line = dict.fromkeys(totals, 0.0), dict.fromkeys(totals, 0.0)
    bars = Progress(console=console, disable=not console.is_terminal, refresh_per_second=4)
    names = _SAMPLED_PASS_NAMES if job.sampled else _PASS_NAMES
    tasks = {step: bars.add_task(names[step], total=total) for step, total in totals.items() if total}

    def advance(step: int, weight: float) -> None:
        if step not in tasks:
            return
        with lock:
            done[step] += weight
            fraction = min(done[step] / totals[step] + 1e-9, 1)
            bars.update(tasks[step], completed=fraction * totals[step])
            if not console.is_terminal and next_line[step] < (float("inf") if fraction == 1 else time.monotonic()):
                console.print(f"{names[step]} {fraction:.0%}")
                next_line[step] = float("inf") if fraction == 1 else time.monotonic() + _SECONDS_BETWEEN_LINES

    polling = nullcontext() if in_process else _poll_job_folder(job, advance)
    with bars if console.is_terminal else nullcontext(), polling:
        yield advance


@contextmanager
def _poll_job_folder(job: Job, advance: Callable[[int, float], None]) -> Iterator[None]:
    """Poll the job's folder in a thread. Pass 1 writes a file for each table, and pass 2 a receipt for each unit."""
    plan, system, ended = job.plan, files.filesystem(job.plan.output), threading.Event()
    unfitted, sampled, done = set(job.unfitted), job.sampled, {1: set[int](), 2: set[int]()}

    def finish(step: int, units: set[int]) -> None:
        if new := units - done[step]:
            done[step].update(new)
            advance(step, sum(plan.units[unit].weight for unit in new))

    def poll() -> None:
        for table in range(len(plan.tables)):
            if table in unfitted and system.stat(plan.folder.path(plan.folder.fitted(table))):
                unfitted.remove(table)
                finish(1, {number for number, unit in enumerate(plan.units) if unit.table == table})
            if table in sampled or table not in unfitted:
                receipts = system.walk(plan.folder.path(plan.folder.receipts(table)))
                numbers = (receipt.path.rpartition("/")[2].partition("-")[0] for receipt in receipts)
                finish(1 if table in unfitted else 2, {int(number) for number in numbers if number.isdigit()})

    def watch() -> None:
        pause, last = float(_POLL_SECONDS), False
        while not last:
            last, began = ended.wait(pause), time.monotonic()
            with suppress(OSError, StoreError):  # The next poll catches up.
                poll()
                if last and (result := plan.folder.read_result()) and not result.status:
                    finish(2, set(range(len(plan.units))))  # The commit has removed the receipts.
            pause = max(_POLL_SECONDS, 20 * (time.monotonic() - began))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
    watcher.join()
