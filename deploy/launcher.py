"""The entry point of the Dataflow Flex Template: metadata.json's parameters and Beam's options, as `featpack run`."""

import argparse
import shlex
import sys

from featpack.pipeline.cli import run_command

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--config")
parser.add_argument("--options", type=shlex.split, default=[])
own, flags = parser.parse_known_args()
sys.exit(run_command(["run", *filter(None, [own.config]), "--no-wait", *flags, *own.options]))
