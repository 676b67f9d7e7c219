"""Counts what reading a test's own files costs once they have left the page cache."""

import mmap
import os
import resource
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest


@dataclass
class DiskReads:
    pages: int = 0
    """Read from disk by any thread."""
    waits: int = 0
    """The major page faults of this thread."""


def join_prefetches():
    for thread in threading.enumerate():
        if thread.name == "featpack-prefetch":
            thread.join()


@contextmanager
def disk_reads():
    def counts():
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        return blocks * 512 // mmap.PAGESIZE, resource.getrusage(resource.RUSAGE_THREAD).ru_majflt

    reads, before = DiskReads(), counts()
    yield reads
    join_prefetches()
    reads.pages, reads.waits = (now - then for now, then in zip(counts(), before, strict=True))


def evict(folder, pattern="*.arrow"):
    """Pages that a reader has touched stay while it is open. Skips the test if the files are not on a disk."""
    join_prefetches()  # One that is still running would bring its pages back.
    paths = list(folder.rglob(pattern))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with (folder / "evicted").open("w+b", buffering=0) as file:
        file.write(b"1")
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with disk_reads() as reads:
            os.pread(file.fileno(), 1, 0)
    assert paths
    if not reads.pages:
        pytest.skip("this file system does not read from a disk")
