"""The size and error that each scheme and width would give a table, from its statistics alone."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...quantization.base.options import FitOptions
from ...quantization.base.serialization import split_arrays
from ...quantization.codec import Codec
from ...quantization.fitting import fit_statistics
from ...quantization.quality.prediction import Prediction, predict
from ...quantization.quality.score import scaled_table_error, table_error
from ...quantization.rotation.groups import groups_of
from ...quantization.scheme import get_scheme
from ...quantization.statistics.table import Statistics
from ...storage import Fit
from ...storage.table.sparse import SparseFit, dense_fit_options, sparse_bits, sparse_stats

Setting = dict[str, Any]
"""A scheme, a goal or both, and at most one of `SIZES`, as a config has them."""

SIZES = ("bits", "bytes_per_row", "target_error")
WIDTHS = {"clip": (1, 2, 4, 8), "means": (1, 2, 3, 4, 6, 8), "pca": (1, 2, 4, 8), "trellis": (1, 2, 4)}
_INDEX_BYTES = 4


@dataclass
class Forecast:
    """What one setting would do. Errors are squared errors over variance, and None where nothing varies."""

    setting: Setting
    bytes_per_row: int
    packed_bytes: int
    """Of all rows, with the indices and codes of sparse features."""
    codec_bytes: int = 0
    error: float | None = None
    """On the rows that the statistics describe."""
    held_out_error: float | None = None
    """On new rows like them."""
    worst_feature: str | None = None
    worst_error: float | None = None
    sparse_error: float | None = None
    """The worst of the sparse features."""
    unbeaten: bool = False
    """Whether it is Pareto-optimal: no setting of at most its size has a lower loss."""
    scaled_error: float | None = None
    """As `held_out_error`, with each feature in the scale that it was fitted in. None if all are in plain units."""
    probe_loss: float | None = None
    """The points (hundredths) of its metric that the probe loses against float32."""
    probe_noise: float | None = None
    """Two standard errors of `probe_loss`."""
    recall: dict[str, float] = field(default_factory=dict)
    """Recall@10, by vector column."""

    @property
    def loss(self) -> float:
        """What settings are ranked by. Held-out rows count, so that a codec gains nothing by memorising its sample."""
        return max(self.held_out_error or 0, self.sparse_error or 0)


def setting_of(options: FitOptions) -> Setting:
    """The scheme, goal and size that the options state, without defaults."""
    keys = {"scheme", *SIZES} if options.goal == "error" else {"scheme", "goal", *SIZES}
    return options.model_dump(include=keys, exclude_unset=True, exclude_none=True)


def flags_of(setting: Setting) -> str:
    """A setting as command-line flags."""
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in setting.items())


def options_for(options: FitOptions, setting: Setting) -> FitOptions:
    """A table's fit options under another setting, less those that its scheme would refuse."""
    scheme = get_scheme(FitOptions(**setting).scheme)
    accepted = {"raw", "fill", *["nullable"] * scheme.has_mask, *scheme.accepts} - {"goal", *SIZES}
    if setting_of(options).get("scheme") != scheme.name:
        accepted.discard("params")
    return FitOptions(**setting, **{key: getattr(options, key) for key in options.model_fields_set & accepted})


def widest_rotation(fit: Fit) -> int:
    """The number of features in the largest group that pca or trellis would rotate."""
    return max((len(group.features) for group in groups_of(fit.layout)), default=0)


@dataclass
class Forecaster:
    """Forecasts settings from statistics. `fit` gives the columns, and `options` hold under every setting."""

    statistics: Statistics
    fit: Fit
    options: FitOptions

    @property
    def float32_bytes(self) -> int:
        """The size of all rows with every feature as float32."""
        return 4 * self.statistics.rows * self.fit.layout.width + self.sparse_bytes(32)

    def sparse_bytes(self, bits: int) -> int:
        """The size of all sparse entries, each an index and a value of `bits` bits."""
        entries = sum(sparse_stats(self.statistics, index).values.count[0] for index in range(len(self.fit.sparse)))
        return int(entries * (8 * _INDEX_BYTES + bits) // 8)

    def predict(self, setting: Setting) -> Prediction:
        """Fit the dense features under a setting, and predict each one's error."""
        return predict(self.statistics, self.fit.layout, self._dense_options(setting))

    def codec(self, setting: Setting) -> Codec:
        """Fit the dense features under a setting."""
        return fit_statistics(self.statistics, self.fit.layout, self._dense_options(setting))

    def _dense_options(self, setting: Setting) -> FitOptions:
        return dense_fit_options(options_for(self.options, setting), [feature.name for feature in self.fit.sparse])

    def forecast(self, setting: Setting) -> Forecast:
        """Size and errors under one setting. Raises `ConfigError` or `DataError` if it cannot be fitted."""
        bits = sparse_bits(setting.get("bits"))
        result = Forecast(setting, 0, self.sparse_bytes(bits))
        for index, feature in enumerate(self.fit.sparse):
            stats, changes = sparse_stats(self.statistics, index), {"bits": bits, "goal": setting.get("goal", "error")}
            levels = SparseFit.fitted(feature.name, stats, self.options.model_copy(update=changes)).codec.levels()[0]
            if levels is not None and (value_variance := stats.values.variance[0]):
                error = float(stats.values.distribution(0).error(np.sort(levels)) / value_variance)
                result.sparse_error = max(error, result.sparse_error or 0)
        if self.fit.layout.width:
            prediction, variance = self.predict(setting), self.statistics.source_variance
            result.bytes_per_row = prediction.codec.bytes_per_row
            result.packed_bytes += self.statistics.rows * result.bytes_per_row
            result.codec_bytes = sum(array.nbytes for array in split_arrays(prediction.codec.to_plain())[1].values())
            result.error = table_error(self.fit.layout, variance, prediction.errors)
            result.held_out_error = table_error(self.fit.layout, variance, prediction.held_out_errors)
            if not np.isnan(scaled := prediction.scaled_errors).all():
                result.scaled_error = scaled_table_error(self.fit.layout, variance, prediction.held_out_errors, scaled)
            shares = np.where(np.isnan(scaled), prediction.errors / np.where(variance > 0, variance, np.inf), scaled)
            if shares.any():
                result.worst_feature, result.worst_error = self.fit.feature_names[shares.argmax()], float(shares.max())
        return result
