"""Running on this machine with `FnApiRunner`. `DirectRunner` wraps the same engine, but would first download Prism."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys

from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from ...storage.errors import StoreUnavailableError
from ...storage.filesystems import buckets
from ...storage.planning.job import Job
from .checks import Target
from .launch import start, store_outage, transform_of


def run_locally(job: Job, target: Target, verbose: bool) -> None:
    """Run the job to completion, in threads or in processes. It writes its outcome to its `result.json`."""
    options = target.options | {"direct_num_workers": max(min(target.workers, job.parallelism), 1)}
    if target.in_process:
        # Beam's default mode, in_memory, gives each worker a thread and needs no gRPC. The kernels release the GIL.
        try:
            start(transform_of(job), FnApiRunner(), options)
        except Exception as error:
            if outage := store_outage(error):
                raise StoreUnavailableError(outage) from error
            raise
        return
    # Beam hangs if a worker process dies, so the runner gets its own process group, which can be killed as one.
    log = sys.__stderr__ if verbose else subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", f"{__package__}.processes"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True) as runner:
        try:
            assert runner.stdin
            pickle.dump((transform_of(job), job.plan.folder, buckets.current(), options), runner.stdin)
            runner.stdin.flush()
            runner.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)
