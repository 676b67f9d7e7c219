"""Judging a feature on the scale that it was fitted on: a log scale, or the rank scale of `--goal model`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..codec import Codec
from ..forms import Affine, Table
from ..levels.logscale import LogScale
from ..levels.model_goal import ranked_features
from ..levels.rankscale import RankScale
from ..statistics.distribution import Distribution
from ..statistics.features import FeatureStats
from ..statistics.table import Statistics

Scale = LogScale | RankScale
Rule = tuple[np.ndarray, np.ndarray]
"""A feature's levels in order of rising input value, and the edges between them."""


def fitted_scales(codec: Codec, layout: Layout, options: FitOptions, stats: FeatureStats) -> dict[int, Scale]:
    """The scale of each varying feature that `codec` was not fitted on in plain units. Each has a variance of 1."""
    stats = stats if codec.fill is None else stats.filled(codec.fill)
    ranked = ranked_features(layout, options, stats)
    chosen_by_auto = codec.params.get("log_scale", []) if codec.scheme == "auto" else []
    logged = layout.select("--log-scale", [*options.log_scale, *chosen_by_auto]) & ~layout.select("--raw", options.raw)
    scales: dict[int, Scale] = {}
    for feature in np.flatnonzero((ranked | logged) & (stats.variance > 0)).tolist():
        values = stats.distribution(feature)
        if ranked[feature]:
            scales[feature] = RankScale.fit(values)
        elif variance := values.variance_of((scale := LogScale.fit(values))(values.centers)):
            scales[feature] = replace(scale, slope=variance**-0.5)
    return scales


def rounding_rules(codec: Codec) -> dict[int, Rule]:
    """The rule of each feature that has levels of its own."""
    rules = {}
    for segment in (segment for segment in codec.segments if isinstance(segment, Affine | Table)):
        start = 0
        for feature, levels in zip(segment.columns.tolist(), segment.levels(), strict=True):
            entries, start = slice(start, start + len(levels)), start + len(levels)
            if segment.thresholds is None:
                rules[feature] = levels, (levels[:-1].astype(np.float64) + levels[1:]) / 2
            else:
                edges, codes = segment.thresholds.edges[entries], segment.thresholds.codes[entries]
                reached = edges < np.inf
                rules[feature] = levels[codes[reached]], np.nan_to_num(edges[reached][1:])
    return rules


def rounded(values: np.ndarray, rule: Rule) -> np.ndarray:
    """What these values decode to, as float64."""
    levels, edges = rule
    return levels[np.searchsorted(edges, values.astype(np.float32), "right")].astype(np.float64)


def scaled_error(values: Distribution, rule: Rule, scale: Scale) -> float:
    """The mean squared error on `scale`, whose unit is the deviation of the fitted values."""
    exact = values.centers.astype(np.float32).astype(np.float64)
    errors = np.square(scale(exact) - scale(rounded(exact, rule)))
    return float((values.count * errors).sum() / max(values.total, 1))


def scaled_errors(rules: Mapping[int, Rule], scales: Mapping[int, Scale], statistics: Statistics) -> np.ndarray:
    """`[width]`: the `scaled_error` of each feature in `scales`, from its sketch, and NaN for the others.

    What the conversion to float32 lost is added, as a share of the plain variance.
    """
    stats, variance = statistics.features, statistics.source_variance
    errors = np.full(len(stats), np.nan)
    for feature in scales.keys() & rules.keys():
        errors[feature] = scaled_error(stats.distribution(feature), rules[feature], scales[feature])
    return errors + statistics.cast_loss.errors(stats) / np.where(variance > 0, variance, np.inf)
