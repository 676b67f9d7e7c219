"""Running a job for a command, and printing its outcome."""

import json
import shlex
from dataclasses import asdict

from ...storage import Output
from ...storage.output.manifest import MANIFEST
from ...storage.tools.describe import describe
from ..config.job import Config
from ..driver import run, run_fit, submit
from ..runners import waits
from .json_output import print_json
from .summary import console, print_summary


def run_and_print(config: Config, *, pack: bool) -> None:
    """Run the job, or only submit it if the config says so, and print the outcome. Without `pack`, only fit."""
    if waits(config):
        (run if pack else run_fit)(config, progress=True)
        print_outcome(config)
        return
    submission = submit(config, pack=pack)
    if config.json_output:
        print(json.dumps({"status": 0, **asdict(submission)}))
    elif submission.state == "submitted":
        print(f"Submitted job {submission.job_id}\nIts status and message will be in {submission.result}")
    elif submission.state == "finished":
        print(f"Nothing to submit: {config.output} already holds this job's result.")
    else:
        print("The job was built, but not started.")


def print_outcome(config: Config) -> None:
    """Print a summary of a finished job's output, as text or JSON."""
    output = Output(str(config.output))
    description = describe(output, run=(config.run_name or output.manifest.job) if config.append else None)
    if config.json_output:
        print_json({"status": 0, "manifest": output.path(MANIFEST), **description})
        return
    print_summary(description)
    if not any(table.lean for table in output.manifest.tables.values()):
        console().print(f"For a report with charts: featpack report {shlex.quote(str(config.output))}")
