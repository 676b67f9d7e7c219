"""Write an output's decoder as an ONNX model, from packed bytes to floats."""

import argparse
from typing import Any

from ...quantization.errors import ConfigError
from ...storage import Output
from ...storage.filesystems import files
from ...storage.tools.onnx import INPUT, OUTPUT, onnx_decoder
from ..console.flags import parse_mapping, parse_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `featpack export-onnx`."""
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--output", metavar="FILE.onnx", help="default: decoder.onnx in DIR, or TABLE.decoder.onnx")
    parser.add_argument("--table", help="which table, if there are several")
    names: dict[str, Any] = {"action": "extend", "type": parse_names, "metavar": "A,B"}
    parser.add_argument("--features", **names, help="the columns to decode, in order, by name or glob; default: all")
    parser.add_argument(
        "--normalize",
        type=_parse_normalize,
        metavar="METHOD",
        help="standard or quantile, or by column: '*=standard,price=quantile,flag=none'",
    )
    parser.add_argument("--fill", type=_parse_fill, metavar="mean|NUMBER", help="what replaces a missing value")
    parser.add_argument(
        "--missing-marks",
        type=parse_names,
        nargs="?",
        const=True,
        default=False,
        metavar="A,B",
        help="add a 0/1 mark for these columns, or without a list for all that can be missing",
    )


def _parse_normalize(text: str) -> Any:
    """A method, pairs of `column=method`, or a YAML mapping as the flags of `featpack run` take."""
    if text.lstrip().startswith("{"):
        return parse_mapping(text)
    if "=" not in text:
        return None if text == "none" else text
    pairs = (pair.rpartition("=") for pair in parse_names(text))
    return {name.strip() or "*": None if method.strip() == "none" else method.strip() for name, _, method in pairs}


def _parse_fill(text: str) -> str | float:
    try:
        return text if text == "mean" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected mean or a number, not {text!r}") from None


def main(arguments: argparse.Namespace) -> None:
    """Write one table's decoder to a file."""
    output = Output(arguments.folder)
    table = output.table(arguments.table)
    prefix = f"{table.name}." if len(output.manifest.tables) > 1 else ""
    path = files.absolute(arguments.output or output.path(f"{prefix}decoder.onnx"))
    if not path.endswith(".onnx"):
        raise ConfigError(f"--output must name a file that ends in .onnx, not {arguments.output}.")
    fit = table.fit()
    options = {name: getattr(arguments, name) for name in ("features", "normalize", "fill", "missing_marks")}
    inputs = fit.inputs(**options)
    files.write_bytes(path, onnx_decoder(inputs, fit_id=fit.fit_id).SerializeToString())
    signature = f"{INPUT} uint8 [rows, {inputs.bytes_per_row}] -> {OUTPUT} float32 [rows, {inputs.width}]"
    print(f"Wrote {path}: {signature}")
