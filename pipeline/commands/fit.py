"""Run pass 1 only, and save the fit for `run --fit` or for serving."""

import argparse

from ..driver import run_fit
from ..flags import add_config_arguments, config_from
from ..outcome import print_outcome

add_arguments = add_config_arguments


def main(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    run_fit(config, progress=True)
    print_outcome(config)
