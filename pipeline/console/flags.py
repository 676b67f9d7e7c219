"""Building a `Config` from the command line: a flag for each option, config files, and Beam's flags."""

import argparse
from collections.abc import Iterable
from typing import Any, get_origin

import yaml

from ...quantization.errors import ConfigError
from ..config.job import Config
from ..config.yaml_files import parse_yaml
from ..runners import parse_beam_flags

_PATH_LISTS = ("input", "statistics")
_FIRST_IN_HELP = ("input", "output", "id", "label", "features", "scheme", "bits")


def _flag(name: str) -> str:
    return "--" + (Config.model_fields[name].title or name).replace("_", "-")


def parse_names(text: str) -> list[str]:
    """The names in a flag's comma-separated list."""
    return [word.strip() for word in text.split(",") if word.strip()]


def parse_mapping(text: str) -> Any:
    """A flag's value as YAML."""
    try:
        return parse_yaml(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError("expected a YAML mapping such as '{key: value}'") from None


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Make a command take a job's config: files, a flag for each option, and Beam's flags."""
    parser.usage = "%(prog)s [CONFIG.yaml ...] --input PATH --output DIR [options] [Beam's options]"
    parser.set_defaults(takes_config=True)
    add_option_flags(parser, dict.fromkeys([*_FIRST_IN_HELP, *Config.model_fields]))


def add_option_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add a flag for each of these fields of `Config`."""
    for name in names:
        field = Config.model_fields[name]
        kwargs: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            kwargs = {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
        elif name in _PATH_LISTS:
            kwargs = {"action": "extend", "nargs": "+", "metavar": "PATH"}
        elif get_origin(field.annotation) is list:
            kwargs = {"action": "extend", "type": parse_names, "metavar": "A,B"}
        elif get_origin(field.annotation) is dict:
            kwargs = {"type": parse_mapping, "metavar": "YAML"}
        help_text = (field.description or "").replace("%", "%%")
        parser.add_argument(_flag(name), dest=name, default=argparse.SUPPRESS, help=help_text, **kwargs)


def config_from(arguments: argparse.Namespace, own_flags: Iterable[str] | None = None) -> Config:
    """Build the config from the parsed flags, and from the config files and Beam flags in `arguments.rest`.

    A misspelt flag is compared with Beam's and with `own_flags`, by default those of all the config's options.
    """
    overrides = {name: value for name, value in vars(arguments).items() if name in Config.model_fields}
    paths: list[str] = []
    beam_flags: list[str] = []
    for word in arguments.rest:
        is_value = bool(beam_flags) and beam_flags[-1].startswith("--") and "=" not in beam_flags[-1]
        (beam_flags if word.startswith("-") or (is_value and not _is_config(word)) else paths).append(word)
    for name in overrides.keys() & set(_PATH_LISTS):
        paths += filter(_is_config, overrides[name])
        overrides[name] = [path for path in overrides[name] if not _is_config(path)]
    if beam_flags:
        overrides["beam"] = overrides.get("beam", {}) | parse_beam_flags(
            beam_flags, own_flags or map(_flag, Config.model_fields)
        )
    for path in paths:
        if not _is_config(path):
            raise ConfigError(f"{path} is not a .yaml config file. Input goes after --input, and lists take commas.")
    return Config.from_yaml(*paths, **overrides)


def _is_config(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))
