"""A setting that beats the run's, and the exact change of options that gives it."""

import json
import shlex
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...quantization.base.options import FitOptions
from ...quantization.levels.feature_costs import FeatureCosts
from ...quantization.rotation.groups import SAMPLE
from ...quantization.scheme import FitRequest
from ...storage.output.folder import OutputTable
from ...storage.table.sparse import sparse_bits
from ..forecast.forecaster import SIZES, WIDTHS, Forecaster, options_for
from .curve import MAX_ROTATED_OWN, Point, overfits

# Advice must promise at most this share of the present error.
_WORTH_SAYING = 0.8
# Sparse values get these bits under a byte budget, and at any width that clip lacks.
_WIDEST_SPARSE = 8


@dataclass
class Advice:
    """What a new fit would give on new rows, and the flags to change. For a named `table`, they are config keys."""

    error: float
    upper_bound: bool
    """Whether the error may well be lower."""
    present_error: float
    bytes: int
    remove: list[str]
    add: list[str]
    table: str | None
    shared: list[str]
    """The flags of changed options that the job gave to all its tables."""
    refit: bool
    """Whether the run took its fit or statistics from an earlier output."""
    leaves_format: str | None
    """The run's scheme, if that is a format that other programs may rely on."""


def advise(
    table: OutputTable, forecaster: Forecaster, points: list[Point], held_out_error: float | None, reused: bool
) -> Advice | None:
    """The point that loses clearly less on new rows in no more bytes, or no more in fewer, if there is one."""
    if held_out_error is None:
        return None
    fit, size = forecaster.fit, table.entry.bytes_per_row
    points = [point for point in points if all(sparse_bits(point.options.bits) == sparse.bits for sparse in fit.sparse)]
    points = [point for point in points if not overfits(forecaster, point)]
    closer = [p for p in points if p.bytes <= size and p.held_out_error < _WORTH_SAYING * held_out_error]
    smaller = [p for p in points if p.bytes < size and p.held_out_error <= held_out_error]
    if closer:
        best = min(closer, key=lambda point: (point.held_out_error, point.bytes))
    elif smaller:
        best = min(smaller, key=lambda point: (point.bytes, point.held_out_error))
    else:
        return None
    upper_bound = best.held_out_error > 0 and _auto_is_no_worse(forecaster, best)
    if upper_bound:
        best = replace(best, options=options_for(best.options, {"scheme": "auto", "bytes_per_row": best.bytes}))
    elif best.options.bytes_per_row:  # A fit leaves the bytes that it has no use for.
        best = replace(best, options=best.options.replace(bytes_per_row=best.bytes))

    config = table.output.manifest.config
    in_tables = "tables" in config
    shared = config.keys() & FitOptions.model_fields.keys() if in_tables else set()
    remove, add = _changes(fit.fit_options, best.options, shared)
    if not (remove or add or reused):
        return None
    show = _config_line if in_tables else _flag
    own_keys = config["tables"].get(table.name, {}).keys() if in_tables else remove.keys()
    scheme = fit.fit_options.scheme
    return Advice(
        error=best.held_out_error,
        upper_bound=upper_bound,
        present_error=held_out_error,
        bytes=best.bytes,
        remove=[show(key, value) for key, value in remove.items() if key in own_keys or key not in shared],
        add=[show(key, value) for key, value in add.items()],
        table=table.name if in_tables else None,
        shared=[_flag(key, config[key]) for key in sorted(shared & {*remove, *add} - own_keys)],
        refit=reused,
        leaves_format=scheme if scheme not in (*WIDTHS, "auto", best.options.scheme) else None,
    )


def _auto_is_no_worse(forecaster: Forecaster, best: Point) -> bool:
    """Whether to advise auto, which could not be predicted, on the strength of means, which is among its choices.

    Not where auto aims at another error than the page shows: under weights or --log-scale, or with a long-tailed
    count that it may put on a log scale. Nor where it would widen the sparse features, or be slow to fit.
    """
    statistics, fit = forecaster.statistics, forecaster.fit
    if best.options.scheme != "means" or best.options.goal == "model" or SAMPLE in statistics.parts:
        return False
    if any(sparse.bits != _WIDEST_SPARSE for sparse in fit.sparse) or fit.layout.width > MAX_ROTATED_OWN:
        return False
    is_weighted = any(column.weight or column.one_scale is not None for column in best.options.columns.values())
    if is_weighted or best.options.log_scale:
        return False
    options, features = best.options, np.flatnonzero(~fit.layout.select("--raw", best.options.raw))
    settings = options.settings(fit.layout)
    costs = FeatureCosts(FitRequest(fit.layout, options, settings, features, statistics, statistics.features, None, 0))
    return not any(costs.is_long_tailed_count(feature) for feature in features.tolist())


def _changes(old: FitOptions, new: FitOptions, shared: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options to remove from `old` and to add, to get `new`. A `shared` one can only be overridden."""
    given, wanted, resolved = old.to_plain(), new.to_plain(), new.model_dump(mode="json")
    if "scheme" not in shared and new.without("scheme").scheme == new.scheme:
        wanted.pop("scheme", None)
    remove = {key: value for key, value in given.items() if value != resolved[key]}
    add = {key: value for key, value in wanted.items() if value != given.get(key)}
    return remove, add | {key: resolved[key] for key in sorted(shared & remove.keys() - set(SIZES))}


def _flag(key: str, value: Any) -> str:
    if isinstance(value, list):
        value = ",".join(f"{item:.15g}" if isinstance(item, float) else item for item in value)
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    return f"--{key.replace('_', '-')}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"


def _config_line(key: str, value: Any) -> str:
    return f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
