"""The size and error that each scheme and width would give a table, from its statistics alone."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ...quantization.base.options import FitOptions
from ...quantization.base.serialization import split_arrays
from ...quantization.errors import ConfigError, DataError
from ...quantization.quality.prediction import Prediction, predict
from ...quantization.quality.score import table_error
from ...quantization.rotation.groups import SAMPLE, groups_of
from ...quantization.scheme import get_scheme
from ...quantization.statistics.table import Statistics
from ...storage import Fit
from ...storage.table.sparse import SparseFit, SparseStats

Setting = dict[str, Any]
"""A scheme, a goal or both, and at most one of `SIZES`, as a config has them."""

SIZES = ("bits", "bytes_per_row", "target_error")
WIDTHS = {"clip": (1, 2, 4, 8), "means": (1, 2, 3, 4, 6, 8), "pca": (1, 2, 4, 8), "trellis": (1, 2, 4)}
ROTATING = ("pca", "trellis")
# Beyond this many features, the slow settings are tried only when asked for: rotations, whose fit grows with the cube
# of their features, and most widths of means, which at 8 bits fits five times slower than clip.
_WIDE = 1024
_WIDTHS_WHEN_WIDE = {"means": (2, 4)}
# Unless the user requests a size, the choice is the smallest setting within this error.
GOOD_ERROR = 0.01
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

    @property
    def loss(self) -> float:
        """What settings are ranked by. Held-out rows count, so that a codec gains nothing by memorising its sample."""
        return max(self.held_out_error or 0, self.sparse_error or 0)


@dataclass
class Comparison:
    """Forecasts in order of size, the recommended one, and notes on settings that were left out."""

    forecasts: list[Forecast]
    choice: Forecast | None = None
    reason: str = ""
    notes: list[str] = field(default_factory=list)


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
        entries = sum(self._sparse(index).values.count[0] for index in range(len(self.fit.sparse)))
        return int(entries * (8 * _INDEX_BYTES + bits) // 8)

    def _sparse(self, index: int) -> SparseStats:
        return cast(SparseStats, self.statistics.parts[f"sparse_{index}"])

    def predict(self, setting: Setting) -> Prediction:
        """Fit the dense features under a setting, and predict each one's error."""
        options = options_for(self.options, setting)
        sparse = {feature.name for feature in self.fit.sparse}
        log_scale = [name for name in options.log_scale if name not in sparse]
        return predict(self.statistics, self.fit.layout, options.replace(log_scale=log_scale))

    def forecast(self, setting: Setting) -> Forecast:
        """Size and errors under one setting. Raises `ConfigError` or `DataError` if it cannot be fitted."""
        bits = setting["bits"] if setting.get("bits") in WIDTHS["clip"] else 8
        result = Forecast(setting, 0, self.sparse_bytes(bits))
        for index, feature in enumerate(self.fit.sparse):
            stats, logged = self._sparse(index), feature.name in self.options.log_scale
            levels = SparseFit.fitted(feature.name, stats, bits, logged, None).codec.levels()[0]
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
            shares = prediction.errors / np.where(variance > 0, variance, np.inf)
            if shares.any():
                result.worst_feature, result.worst_error = self.fit.feature_names[shares.argmax()], float(shares.max())
        return result

    def compare(self, request: Setting, workers: int = 1) -> Comparison:
        """The usual settings and those that `request` asks for, by size, with one of them chosen."""
        comparison = Comparison([])
        if not (self.fit.layout.width or self.fit.sparse):
            return comparison
        self.statistics.features  # noqa: B018  Joined once, before the threads need it.
        pending, max_bits = _requested_settings(request), 8
        widths = {**WIDTHS, **(_WIDTHS_WHEN_WIDE if self.fit.layout.width > _WIDE else {})}
        with ThreadPoolExecutor(workers) as pool:
            for scheme in self._schemes(request, comparison.notes):
                # Once a width loses nothing, no wider setting can be worth its bytes.
                usual = [{"scheme": scheme, "bits": bits} for bits in widths[scheme] if bits <= max_bits]
                settings = usual + [setting for setting in pending if setting["scheme"] == scheme]
                pending = [setting for setting in pending if setting["scheme"] != scheme]
                self._add_forecasts(settings, comparison, pool)
                lossless = [forecast.setting for forecast in comparison.forecasts if not forecast.loss]
                max_bits = min((setting["bits"] for setting in lossless if "bits" in setting), default=9) - 1
            remaining = [setting for setting in pending if "scheme" in request or setting["scheme"] == "auto"]
            self._add_forecasts(remaining, comparison, pool)
        comparison.forecasts.sort(key=lambda forecast: (forecast.packed_bytes, forecast.loss))
        best_loss = np.inf
        for forecast in comparison.forecasts:
            forecast.unbeaten = forecast.loss < best_loss
            best_loss = min(forecast.loss, best_loss)
        comparison.choice, comparison.reason = _choose(comparison.forecasts, request)
        return comparison

    def _schemes(self, request: Setting, notes: list[str]) -> list[str]:
        if not self.fit.layout.width:
            return ["clip"]
        asked = [scheme for scheme in ROTATING if scheme == request.get("scheme")]
        if SAMPLE not in self.statistics.parts:
            notes.append("pca and trellis need a row sample, which these statistics lack. Plan from --input for them.")
            return ["clip", "means"]
        if (widest := widest_rotation(self.fit)) > _WIDE:
            if not asked:
                notes.append(f"Rotating {widest:,} features is slow to fit. To try it, add --scheme pca or trellis.")
            return ["clip", "means", *asked]
        return list(WIDTHS)

    def _add_forecasts(self, settings: Iterable[Setting], comparison: Comparison, pool: ThreadPoolExecutor) -> None:
        distinct = {flags_of(setting): setting for setting in settings}
        refusals: dict[str, str] = {}
        for flags, future in [(flags, pool.submit(self.forecast, setting)) for flags, setting in distinct.items()]:
            try:
                comparison.forecasts.append(future.result())
            except (ConfigError, DataError) as error:
                refusals.setdefault(str(error), flags)
        comparison.notes += [f"No forecast for {flags}: {message}" for message, flags in refusals.items()]


def _requested_settings(request: Setting) -> list[Setting]:
    """The settings that match the user's scheme or size."""
    if request.keys() == {"bits"}:
        return [{"scheme": name, **request} for name in WIDTHS if request["bits"] in get_scheme(name).bits]
    if request.keys() == {"scheme"}:
        allowed = get_scheme(request["scheme"]).bits
        return [{**request, "bits": bits} for bits in WIDTHS["clip"] if bits in allowed] or [request]
    return [{"scheme": "auto", **request}] if request else []


def _choose(forecasts: list[Forecast], request: Setting) -> tuple[Forecast | None, str]:
    """The recommended forecast and the reason for it. `forecasts` are in order of size."""
    matching = [forecast for forecast in forecasts if request.items() <= forecast.setting.items()]
    if matching and request.keys() & set(SIZES):
        return min(matching, key=lambda forecast: forecast.loss), f"the least error under {flags_of(request)}"
    among = f" of {request['scheme']}" if request and matching else ""
    target, candidates = request.get("target_error", GOOD_ERROR), matching or forecasts
    candidates = [forecast for forecast in candidates if forecast.bytes_per_row <= request.get("bytes_per_row", np.inf)]
    for forecast in candidates:
        if forecast.loss <= target:
            return forecast, f"the smallest setting{among} with an error of at most {target:g}"
    return min(candidates, key=lambda forecast: forecast.loss, default=None), f"the least error{among} in the table"
