"""The `featpack` command."""

import argparse
import gc
import importlib
import json
import logging
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn, TextIO

from ..quantization.errors import ConfigError, FeatpackError, did_you_mean
from ..storage.filesystems.buckets import using
from ..storage.planning.config import AccessOptions
from . import commands
from .console.flags import add_option_flags

_CANCEL_SECONDS = 20


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that it cancels a job as Ctrl-C does."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise a usage error instead of exiting."""
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class _QuietStderr:
    """Wraps stderr, and drops the tracebacks that background threads print.

    Beam's LOOPBACK workers print each traceback as well as logging it, and have one whenever their job is cancelled.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write `text`, unless it is such a traceback or the newline that `print` sends after it."""
        in_background = threading.current_thread() is not threading.main_thread()
        if in_background and ("Traceback (most recent call last)" in text or text == "\n"):
            return len(text)
        return self._stream.write(text)


def _parse(words: list[str]) -> argparse.Namespace:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    if words and not words[0].startswith("-") and words[0] not in names:
        raise ConfigError(f"unknown command {words[0]!r}.{did_you_mean(words[0], names)} See `featpack --help`.")
    parser = _Parser(prog="featpack", description="Pack float features into 1 to 8 bits, and read them back in torch.")
    parser.add_argument("--version", action="version", version=f"featpack {version('featpack')}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in words[:1] if words and words[0] in names else names:
        module = importlib.import_module(f".{name.replace('-', '_')}", commands.__name__)
        help_text = (module.__doc__ or "").replace("%", "%%")
        subparser = subparsers.add_parser(name, help=help_text, description=module.__doc__, allow_abbrev=False)
        subparser.set_defaults(main=module.main, takes_config=False)
        module.add_arguments(subparser)
        if not subparser.get_default("takes_config"):
            add_option_flags(subparser, AccessOptions.model_fields)  # A config's flags already include these.
    arguments, rest = parser.parse_known_args(words)
    arguments.rest = rest
    if rest and not arguments.takes_config:
        hint = did_you_mean(rest[0].split("=")[0], subparser._option_string_actions)
        raise ConfigError(f"unknown option {rest[0]}.{hint}")
    return arguments


def run_command(words: Sequence[str]) -> int:
    """Run a `featpack` command line in this process. Errors are printed to stderr, not raised.

    Args:
        words: The arguments after `featpack`, such as `["inspect", "out", "--json"]`.

    Returns:
        The exit status: 0 on success, 2 for bad options, 3 for bad data, 4 for a failed quality gate, 130 or 143 after
        SIGINT or SIGTERM, and 1 for any other failure.

    Raises:
        SystemExit: After printing `--help` or `--version`.
    """
    try:
        arguments = _parse(list(words))
        flags = {name: value for name, value in vars(arguments).items() if name in AccessOptions.model_fields}
        with using(AccessOptions(**flags).access):
            arguments.main(arguments)
        return 0
    except KeyboardInterrupt as interruption:
        status: int = 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
        message = "interrupted. Nothing partial was published, and the same command resumes."
        message = " ".join([message, *getattr(interruption, "__notes__", ())])
    except BrokenPipeError:
        return 1
    except Exception as error:
        if "--verbose" in words:
            traceback.print_exc()
        status, message = 1, str(error)
        if isinstance(error, FeatpackError):
            status = error.exit_status
        elif isinstance(error, NotADirectoryError | IsADirectoryError | FileExistsError):
            status, message = ConfigError.exit_status, f"{message}. Give another path."
        elif not isinstance(error, OSError):  # Runners wrap a worker's error in its full traceback.
            last_line = "".join(message.strip().splitlines()[-1:])
            message = f"{type(error).__name__}: {last_line} (a job shows its traceback with --verbose)"
    print(f"featpack: {message}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"status": status, "message": message}))
    return status


def _handle_signals() -> None:
    ignore_until = 0.0

    def interrupt(number: int, _: object) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:  # A second signal would abort the cancellation and leave the job running.
            ignore_until = time.monotonic() + _CANCEL_SECONDS
            raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _set_up_logging(verbose: bool) -> None:
    if verbose:
        logging.basicConfig(level=logging.INFO)
        return
    logging.root.addHandler(logging.NullHandler())
    warnings.filterwarnings("ignore", module=r"(apache_beam|google|grpc)\b")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    threading.excepthook = lambda _: None  # A runner's threads raise when their job ends before they do.
    sys.stderr = _QuietStderr(sys.stderr)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status.

    This takes over the process's signal handlers, logging and stderr. From another program, call `run_command`.
    """
    _handle_signals()
    _set_up_logging("--verbose" in sys.argv)
    gc.set_threshold(200_000)  # Loading kernels and building the graph create many objects and little garbage.
    status = run_command(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # After Ctrl-C or a failure the runner's threads may still be running, and Python would wait for them.
        if status:
            os._exit(status)
    sys.exit(0)
