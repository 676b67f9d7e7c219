"""Fit the input's features and pack them."""

import argparse

from ..driver import run
from ..flags import add_config_arguments, config_from
from ..outcome import print_outcome

add_arguments = add_config_arguments


def main(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    run(config, progress=True)
    print_outcome(config)
