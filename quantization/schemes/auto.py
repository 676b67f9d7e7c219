"""`auto`: codebooks or a rotation for each vector column and for the scalar columns, whichever has less error.

Codebooks can do all that `clip` does, and `trellis` also tries `pca`'s design, so only those two compete.
"""

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..budget.budgeted_scheme import BudgetedScheme, rotation_fitters
from ..budget.row_split import RowSplit, RowSplitter, split_for_options
from ..levels.feature_costs import FeatureCosts
from ..rotation.fit import RotationFitter
from ..rotation.groups import SAMPLE, rotation_collectors
from ..scheme import Coding, FitRequest
from ..statistics.summary import Collector

# Codebooks are fast and keep zeros and flags exact, so a rotation must lower its features' error to this share.
_MAX_ERROR_RATIO = 0.98
_Candidates = list[list[RotationFitter]]


class Auto(BudgetedScheme):
    """Chooses between codebooks and a rotation for each group, and puts long-tailed counts on a log scale."""

    name = "auto"
    accepts = BudgetedScheme.accepts | {"effort", "goal"}

    def collectors(self, layout: Layout, options: FitOptions) -> dict[str, Collector]:
        return {} if options.goal == "model" and not len(layout.vectors) else rotation_collectors(layout)

    def fit(self, request: FitRequest) -> Coding:
        costs = FeatureCosts(request)
        unranked = request.features[~costs.ranked[request.features]]
        counts = [j for j in unranked.tolist() if costs.is_long_tailed_count(j)]
        log_scaled = _log_scale_counts(request, costs, counts)
        # --goal model serves any statistics, as `means` does: without a row sample it rotates nothing.
        rotates = request.options.goal != "model" or (len(unranked) and SAMPLE in request.statistics.parts)
        candidates = _candidate_rotations(request, costs, np.setdiff1d(unranked, counts)) if rotates else []
        min_bytes = RowSplitter(request, costs).min_bytes
        split = split_for_options(request, costs, min_bytes, lambda size: _best_split(request, costs, candidates, size))
        coding = split.coding(request)
        coding.params = {"log_scale": [request.layout.feature_names[feature] for feature in log_scaled]}
        return coding


def _log_scale_counts(request: FitRequest, costs: FeatureCosts, counts: list[int]) -> list[int]:
    """Put on a log scale the counts that would collapse to zero at the widths `means` gives them, and return those."""
    if not counts:
        return []
    splitter = RowSplitter(request, costs)
    split = split_for_options(request, costs, splitter.min_bytes, splitter.split, allow_miss=True)
    widths = dict(zip(split.columns.tolist(), split.widths.tolist(), strict=True))
    collapsing = [j for j in counts if not costs.settings[j].log_scale and costs.collapses(j, widths[j])]
    for feature in collapsing:
        costs.use_log_scale(feature)
    return collapsing


def _candidate_rotations(request: FitRequest, costs: FeatureCosts, allowed: np.ndarray) -> _Candidates:
    """Per group: the rotation of all its features, then one without its flags and categories, if it has any."""
    candidates = {rotation.group.part: [rotation] for rotation in rotation_fitters(request, costs, allowed)}
    categorical = [j for j in allowed.tolist() if costs.has_few_values(j)]
    for rotation in rotation_fitters(request, costs, np.setdiff1d(allowed, categorical)) if categorical else []:
        alternatives = candidates.setdefault(rotation.group.part, [])
        if not alternatives or len(rotation.columns) < len(alternatives[0].columns):
            alternatives.append(rotation)
    return list(candidates.values())


def _best_split(request: FitRequest, costs: FeatureCosts, candidates: _Candidates, size: int) -> RowSplit:
    """Start from the better of rotating nothing and everything, then try each group's alternatives in turn."""

    def cost(split: RowSplit) -> float:
        return split.error + split.rotated_error * (1 / _MAX_ERROR_RATIO - 1)

    def feasible_splits(*selections: list[RotationFitter]) -> list[RowSplit]:
        ordered = (sorted(rotations, key=lambda rotation: rotation.columns[0]) for rotations in selections)
        splitters = (RowSplitter(request, costs, rotations, trellis=True) for rotations in ordered)
        return [splitter.split(size) for splitter in splitters if splitter.min_bytes <= size]

    best = min(feasible_splits([], [alternatives[0] for alternatives in candidates]), key=cost)
    for alternatives in candidates:
        others = [rotation for rotation in best.rotated if rotation not in alternatives]
        best = min([best, *feasible_splits(others, *([*others, rotation] for rotation in alternatives))], key=cost)
    return best


SCHEMES = [Auto()]
