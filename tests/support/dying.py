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
WRITES = ("create", "delete", "move", "swap")  # The point "write N" is ahead of the N-th call of any of these.


def die_at(owner, names, fatal):
    calls = itertools.count(1)

    def dying(original):
        def call(*arguments):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        return call

    for name in names:
        setattr(owner, name, dying(getattr(owner, name)))


if __name__ == "__main__":
    if sys.argv[1] in POINTS:
        owner, name, fatal = POINTS[sys.argv[1]]
        die_at(owner, [name], fatal)
    else:
        die_at(files.LocalFileSystem, WRITES, int(sys.argv[1].removeprefix("write ")))
    sys.exit(run_command(sys.argv[2:]))
