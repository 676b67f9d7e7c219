"""Base classes of the schemes that allocate a byte budget: `means`, `pca`, `trellis` and `auto`."""

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..errors import ConfigError
from ..levels.feature_costs import FeatureCosts
from ..rotation.fit import RotationFitter
from ..rotation.groups import SAMPLE, groups_of, require_part, rotation_collectors
from ..scheme import Coding, FitRequest, Scheme
from ..statistics.covariance import MAX_DIMENSIONS
from ..statistics.sample import RowSample
from ..statistics.summary import Collector
from .row_split import RowSplitter, split_for_options

# With fewer held-out rows, a feature's sample variance would often fall to a quarter of the true one by chance.
_MIN_HELD_OUT_ROWS = 64


class BudgetedScheme(Scheme):
    """A scheme that accepts `bytes_per_row` and `target_error`, and widths of 0 to 8 bits."""

    bits = tuple(range(9))
    accepts = frozenset({"bytes_per_row", "target_error", "log_scale", "columns"})

    def check(self, layout: Layout, options: FitOptions) -> None:
        super().check(layout, options)
        for pattern, column in options.columns.items():
            if column.range or column.percentiles:
                raise ConfigError(f"columns: {pattern!r} sets a clip range, which the {self.name} scheme does not use.")
        raw = layout.select("--raw", options.raw)
        coded = [settings for settings, is_raw in zip(options.settings(layout), raw, strict=True) if not is_raw]
        pinned_bits = sum(settings.bits or 0 for settings in coded if settings.pinned)
        min_bytes = 4 * int(raw.sum()) + -(-pinned_bits // 8)
        if options.bytes_per_row and options.bytes_per_row < min_bytes:
            raise ConfigError(
                f"--bytes-per-row {options.bytes_per_row} is too few: raw features and pinned widths alone take "
                f"{min_bytes} bytes. Allow more, or use fewer of them."
            )


class RotatingScheme(BudgetedScheme):
    """Rotates each vector column, and the scalar columns together."""

    trellis: bool

    def check(self, layout: Layout, options: FitOptions) -> None:
        super().check(layout, options)
        for group in groups_of(layout):
            if group.too_wide:
                raise ConfigError(
                    f"the {self.name} scheme rotates at most {MAX_DIMENSIONS:,} features together, and {group.name} "
                    f"has {len(group.features):,}. Use --scheme means or --scheme auto."
                )

    def collectors(self, layout: Layout, options: FitOptions) -> dict[str, Collector]:
        return rotation_collectors(layout)

    def fit(self, request: FitRequest) -> Coding:
        costs = FeatureCosts(request)
        splitter = RowSplitter(request, costs, rotation_fitters(request, costs, request.features), self.trellis)
        return split_for_options(request, costs, splitter.min_bytes, splitter.split).coding(request)


def rotation_fitters(request: FitRequest, costs: FeatureCosts, allowed: np.ndarray) -> list[RotationFitter]:
    """Create a fitter for each group that can be rotated, limited to its `allowed` features.

    Features with a log scale, shared levels or a pinned width are left out, as are those that the sample does not
    represent. A vector pinned entirely to one width is still rotated, with that many bits per dimension.
    """
    rotations, eligible = [], np.isin(np.arange(request.layout.width), allowed) & _represented_in_sample(request, costs)
    eligible &= [not settings.shared_levels for settings in request.settings]
    for group in groups_of(request.layout):
        columns = [j for j in group.features.tolist() if eligible[j] and not costs.settings[j].log_scale]
        pinned_widths = {costs.settings[j].bits if costs.settings[j].pinned else None for j in columns}
        if not (group.is_vector and len(pinned_widths) == 1 and 0 not in pinned_widths):
            columns = [j for j in columns if not costs.settings[j].pinned]
        if not group.too_wide and costs.variance[columns].any():
            rotations.append(RotationFitter(request, costs, group, np.array(columns)))
    return rotations


def _represented_in_sample(request: FitRequest, costs: FeatureCosts) -> np.ndarray:
    """Per feature, whether the held-out rows reflect its variance. A rare flag could otherwise be erased unnoticed."""
    rows, weights = require_part(request.statistics, SAMPLE, RowSample, request.options.scheme).split()[1]
    present = ~np.isnan(rows)
    if request.fill is not None:
        rows = np.where(present, rows, request.fill)
    squares = weights @ np.nan_to_num(np.square(rows.clip(costs.low, costs.high) - costs.mean))
    expected_squares = np.maximum(weights @ present, 1) * costs.variance
    return (len(rows) < _MIN_HELD_OUT_ROWS) | (squares >= expected_squares / 4)
