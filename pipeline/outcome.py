"""What a finished job prints."""

import json
import shlex

from ..storage import Output
from ..storage.describe import describe
from ..storage.manifest import MANIFEST
from .config import Config
from .summary import console, print_summary


def print_outcome(config: Config) -> None:
    output = Output(str(config.output))
    description = describe(output, latest_run=config.append)
    if config.json_output:
        print(json.dumps({"status": 0, "manifest": output.path(MANIFEST), **description}))
        return
    print_summary(description)
    console().print(f"For a report with pictures: featpack report {shlex.quote(str(config.output))}")
