"""Submitting a job to Dataflow or to a portable runner, waiting for it, and cancelling it."""

import contextlib
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState

from ...quantization.errors import FeatpackError, error_for
from ...storage.errors import StoreError, StoreUnavailableError
from ...storage.filesystems import files
from ...storage.job.folder import JobFile, Result
from ...storage.planning.job import Job
from ...transforms.steps import read_stop_marker
from ..config.job import Config
from . import beam_internals, dataflow, flink
from .checks import Target, host_and_port
from .launch import last_error, start, store_outage, transform_of
from .staging import build_wheel, input_extras

_CONNECT_SECONDS = 10
_CANCEL_SECONDS = 10
_POLL_SECONDS = 5
# How long the runner has to end a job that has written its result. Flink may restart a failed one without limit.
_END_SECONDS = 120


class RemoteJob:
    """One submission of a job."""

    def __init__(self, job: Job, target: Target) -> None:
        self._job, self._target = job, target
        self._result: Any = None
        self._token = token = secrets.token_hex(3)
        self.id: str | None = None
        """The runner's id for the job, if it has started one."""
        self.attached = False
        """Whether an earlier command submitted the job."""
        self.name = target.options.get("job_name") or f"featpack-{job.plan.job}-{token}"
        if target.flink_master and target.options.get("job_name"):
            self.name += f"-{token}"  # Flink's job is looked up by name, so the name must be unique.

    def _marker(self, token: str) -> str:
        folder = self._job.plan.folder
        return folder.path(folder.name(JobFile.STOP_MARKER, token=token))

    def submit(self, config: Config, stack: contextlib.ExitStack) -> None:
        """Start the job, or attach to it if Dataflow is still running it. Cleanups are pushed on `stack`."""
        folder, target = self._job.plan.folder, self._target
        tracked = target.is_dataflow and target.starts
        earlier = dataflow.read_submission(folder) if tracked else None
        if earlier and not read_stop_marker(self._marker(earlier.token)):
            self._result = dataflow.attach(earlier, folder, target)
            if self._result is not None:
                self.id, self.name, self._token, self.attached = earlier.id, earlier.name, earlier.token, True
                return
        self.id = self._start(config, stack)
        if tracked:
            with contextlib.suppress(StoreError, OSError):  # The job has started, so wait for it regardless.
                dataflow.write_submission(folder, target, str(self.id), self.name, self._token)

    def _start(self, config: Config, stack: contextlib.ExitStack) -> str | None:
        target = self._target
        options = target.options | {"job_name": self.name}
        if not config.no_staging and not target.in_process:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="featpack-")))
            wheel = build_wheel(folder, target.extras | input_extras(self._job.plan))
            options["extra_packages"] = [str(wheel), *options.get("extra_packages", ())]
        if target.in_process:  # Beam would spend seconds on listing the packages that the workers already share.
            options["experiments"] = [*options.get("experiments", ()), "disable_logging_submission_environment"]
        if isinstance(target.runner, PortableRunner):
            beam_internals.take_over_job_server(target.runner, lambda stop: stack.callback(_ignoring_errors, stop))
            address = options.get("job_endpoint") or target.flink_master
            if address and address != "embed" and target.starts:
                _await_server(address, target.options.get("job_server_timeout", _CONNECT_SECONDS))
        # A template or a jar may be started again, and the marker of one failure would then block every later start.
        marker = self._marker(self._token) if target.starts else None
        self._result = start(transform_of(self._job, marker, raises=True), target.runner, options)
        if not target.starts:
            return None
        # The job server may reach a cluster that this process cannot, which is an error only with --no-wait.
        with contextlib.nullcontext() if config.no_wait else contextlib.suppress(OSError):
            if target.flink_master and (found := self._await_flink(target.flink_master)):
                return found
        return beam_internals.job_id(self._result, default=self.name)

    def _await_flink(self, master: str) -> str | None:
        """Wait for Flink's job id. The job server forwards the job in the background, so it must live until then."""
        while not (found := flink.find_job(master, self.name)):
            if PipelineState.is_terminal(self._result.state):
                self._result.wait_until_finish()
                break
            time.sleep(0.5)
        return found

    def wait(self) -> None:
        """Wait for the job to end, and raise if it failed.

        The result that the job wrote takes precedence over the runner's report, and over losing contact with it.
        """
        ended, abandoned = Future[None](), threading.Event()

        def follow() -> None:
            try:
                if self._target.is_dataflow:
                    dataflow.wait(self._result, abandoned)
                else:
                    self._result.wait_until_finish()
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=follow, daemon=True).start()
        result, deadline = None, float("inf")
        try:
            while not wait([ended], _POLL_SECONDS).done and time.monotonic() < deadline:
                if result is None and (result := self._outcome()):
                    deadline = time.monotonic() + _END_SECONDS
        finally:
            abandoned.set()
        failure = ended.exception() if ended.done() else None
        # Cancel a job that is stuck or out of contact. Not on Dataflow: it ends by itself, or a rerun attaches to it.
        lost = not self._target.is_dataflow and (not ended.done() or (failure and not self._has_ended()))
        result = result or self._outcome()
        stopped = lost and self.cancel()
        if result and result.status:
            raise error_for(result.status, result.message)
        if failure and not result:
            if not lost:
                raise failure
            job_state = "It was told to stop" if stopped else "It may still be running: check on its cluster"
            raise FeatpackError(
                f"lost contact with the job {self.name} ({last_error(str(failure))}). {job_state}. "
                "The same command resumes from the finished shards."
            ) from failure

    def _has_ended(self) -> bool:
        with contextlib.suppress(Exception):
            return bool(PipelineState.is_terminal(self._result.state))
        return False

    def _outcome(self) -> Result | None:
        """Return this submission's failure or any submission's success. None if neither, or if the store is down."""
        with contextlib.suppress(StoreError, OSError):
            result = self._job.plan.folder.read_result()
            return result if result and not result.status else read_stop_marker(self._marker(self._token))
        return None

    def cancel(self) -> bool:
        """Cancel the job, and return whether the stop marker was written in time.

        Some engines ignore Beam's cancel request, so the marker also stops the workers and prevents the commit.
        """
        master, marked = self._target.flink_master, threading.Event()

        def mark() -> None:
            files.write_bytes(self._marker(self._token), b"")
            marked.set()

        steps: list[Callable[[], object]] = [mark]
        if master:
            steps.append(lambda: flink.cancel_job(master, self.name))
        if self._result is not None:
            steps.append(self._result.cancel)
        threads = [threading.Thread(target=_ignoring_errors, args=[step], daemon=True) for step in steps]
        deadline = time.monotonic() + _CANCEL_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return marked.is_set()


@contextlib.contextmanager
def submitted(job: Job, target: Target, config: Config) -> Iterator[RemoteJob]:
    """Submit the job, and yield it. An interruption in the block cancels the job; any other exit does not.

    A runner's exceptions are re-raised as `FeatpackError`.
    """
    remote = RemoteJob(job, target)
    with contextlib.ExitStack() as stack:
        try:
            remote.submit(config, stack)
            yield remote
        except FeatpackError:
            raise
        except Exception as error:
            if outage := store_outage(error):
                raise StoreUnavailableError(outage) from error
            runner = type(target.runner).__name__
            cause = last_error(str(error)) or type(error).__name__
            raise FeatpackError(f"the job failed on {runner}: {cause} (--verbose shows the runner's log)") from error
        except BaseException as interruption:
            if not remote.cancel():
                interruption.add_note(f"The job {remote.name} may still be running: check on its cluster.")
            raise


def _ignoring_errors(step: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # One cancel step is enough, and the job may have ended meanwhile.
        step()


def _await_server(address: str, seconds: float) -> None:
    """Wait until `address` accepts connections. Beam would wait five minutes, and then not name the address."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection(host_and_port(address), timeout=seconds).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise FeatpackError(f"nothing answers at {address} ({error}). Is the cluster running?") from None
        time.sleep(0.5)
