"""`python dying.py POINT ARGUMENTS...` runs the command line, and kills its own process at that point of the job."""

import itertools
import os
import signal
import sys

from featpack.pipeline.cli import run_command
from featpack.storage.filesystems import files
from featpack.storage.job import commit
from featpack.storage.passes import write
from featpack.transforms.scan import ScanUnit

# Just ahead of which call of which function.
POINTS = {
    "pass 1": (ScanUnit, "work", 3),
    "pass 2": (write.TableMeter, "add", 3),  # The third shard is open and half written.
    "before the swap": (commit, "_swap", 1),
    "after the swap": (commit, "publish", 1),
    "publishing": (files.LocalFileSystem, "move", 3),
}

if __name__ == "__main__":
    owner, name, fatal = POINTS[sys.argv[1]]
    original, calls = getattr(owner, name), itertools.count(1)

    def dying(*arguments):
        if next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(owner, name, dying)
    run_command(sys.argv[2:])
