"""Predict the size and error of each setting, and what a model loses, with nothing packed."""

import argparse
import json
from itertools import takewhile
from typing import get_args

from ..console.flags import add_config_arguments, config_from
from ..console.plan_text import print_plan
from ..forecast.preview import ProbeOptions, preview
from ..forecast.probe.target import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack plan`."""
    parser.add_argument(
        "--no-probe",
        action="store_true",
        help="Skip the probe model and recall@10, and read no sample of the input. This is quicker.",
    )
    parser.add_argument(
        "--probe-task",
        choices=get_args(Task),
        help="Whether the probe takes the label as classes or as numbers. Judged from its values unless given.",
    )
    add_config_arguments(parser)
    parser.usage = (
        "%(prog)s [CONFIG.yaml ...] --input PATH [--output DIR] [options] [Beam's options]\n"
        "       %(prog)s EARLIER_OUTPUT [options]"
    )
    parser.epilog = "With --output, the statistics are kept there, and the printed config starts from them."


def main(arguments: argparse.Namespace) -> None:
    """Print each table's predictions, and a config for the chosen settings."""
    for word in list(takewhile(lambda word: not word.startswith("-"), arguments.rest)):
        if not word.lower().endswith((".yaml", ".yml")):
            arguments.rest.remove(word)
            arguments.statistics = [*getattr(arguments, "statistics", ()), word]
    config = config_from(arguments)
    result = preview(config, ProbeOptions(not arguments.no_probe, arguments.probe_task), progress=True)
    if config.json_output:
        print(json.dumps({"status": 0, **result}))
    else:
        print_plan(result)
