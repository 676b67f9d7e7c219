"""The figures of each feature that one codec packs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ...quantization.codec import Codec
from ...quantization.forms.rotated import Rotated
from ...quantization.levels.logscale import LogScale
from ...quantization.levels.rankscale import RankScale
from ...quantization.quality.damage import Damage
from ...quantization.quality.prediction import predict_errors, rotation_errors
from ...quantization.quality.profile import Profile
from ...quantization.quality.scaled import rounding_rules, scaled_errors
from ...quantization.statistics.distribution import Distribution
from ...quantization.statistics.table import Statistics
from .drift import judge_drift
from .feature_warnings import AssessedFeature
from .quality import Baseline, FeatureQuality


@dataclass
class CodecQuality:
    """Assesses one codec's features: a table's dense ones, or a sparse feature's values.

    `variances`, `errors`, `held_out_errors` and `scaled_errors` are arrays `[width]`, the first three in plain units.
    `held_out_errors` are to be measured against `fit_variances`, those of the fit's rows.
    `units` are what errors are shares of: the variance, or for a constant its square.
    `logged` is a bool mask of the features that `--log-scale` names.
    """

    names: Sequence[str]
    codec: Codec
    statistics: Statistics
    baseline: Baseline | None
    profile: Profile | None
    logged: np.ndarray

    def __post_init__(self) -> None:
        statistics, stats = self.statistics, self.statistics.features
        self._damage = cast(Damage | None, statistics.parts.get("damage"))
        self._rules, self._scales = rounding_rules(self.codec), self.profile.scales if self.profile else {}
        self.fit_variances = statistics.source_variance
        if self.baseline:
            self.fit_variances = np.array([(before.deviation or 0) ** 2 for before in self.baseline])
        # The larger of the two, so that a few rows of nearly one value do not seem to have a huge error.
        self.variances = np.maximum(statistics.source_variance, self.fit_variances)
        self.units = np.where(self.variances > 0, self.variances, np.where(stats.mean != 0, stats.mean**2, 1))
        if self._damage:
            self.errors = self._damage.squared_error / np.maximum(stats.count, 1)
        else:
            self.errors = predict_errors(self.codec, statistics).errors
        self.scaled_errors = scaled_errors(self._rules, self._scales, statistics)
        self._cast_errors = statistics.cast_loss.errors(stats)
        self.held_out_errors = self._held_out_errors()
        self._held_out_shares = self.held_out_errors / np.where(self.fit_variances > 0, self.fit_variances, self.units)
        if self.baseline:  # The first release did not record the error on held-out rows.
            self.baseline = [
                before
                if before.held_out_nmse is not None
                else before.model_copy(update={"held_out_nmse": _number(share)})
                for before, share in zip(self.baseline, self._held_out_shares, strict=True)
            ]

    def _held_out_errors(self) -> np.ndarray:
        """What the fit would lose on new rows like its own. Only a rotation does better on the rows that it saw."""
        if self.baseline:
            errors = np.array([before.nmse for before in self.baseline], float) * self.fit_variances
        else:
            errors = self.errors.copy()
        if self.baseline and all(before.held_out_nmse is not None for before in self.baseline):
            return np.array([before.held_out_nmse for before in self.baseline]) * self.fit_variances
        for segment in self.codec.segments:
            if isinstance(segment, Rotated):
                stats = None if self.baseline else self.statistics.features
                held_out = rotation_errors(segment, stats) + self._cast_errors[segment.columns]
                # The error of an all but constant dimension is too small for the float32 that the fit stores.
                errors[segment.columns] = np.where(segment.held_out_error > 0, held_out, errors[segment.columns])
        return errors

    def features(self) -> list[AssessedFeature]:
        """Each feature's figures."""
        largest_cast_errors = self.statistics.cast_loss.largest
        return [self._feature(j, levels, largest_cast_errors[j]) for j, levels in enumerate(self.codec.levels())]

    def _feature(self, j: int, levels: np.ndarray | None, largest_cast_error: float) -> AssessedFeature:
        stats, damage, scale = self.statistics.features, self._damage, self._scales.get(j)
        values, (low, high) = stats.distribution(j), self.codec.limits[:, j].tolist()
        count, infinite, zeros = int(stats.count[j]), int(stats.infinite[j]), int(stats.zeros[j])
        is_raw, baseline = low == -np.inf, self.baseline[j] if self.baseline else None
        if damage:
            clipped, zero_code_share = int(damage.clipped[j]), int(damage.lost[j]) / max(count + infinite - zeros, 1)
        else:
            clipped, zero_code_share = 0 if is_raw else _estimated_clipped(values, low, high) + infinite, 0.0
        # A value is lost only if it decodes to zero, or as the feature's real zeros do.
        can_lose = zeros or levels is None or 0 in levels
        quality = FeatureQuality(
            name=self.names[j],
            bits=32 if is_raw else None if levels is None else len(levels).bit_length() - 1,
            count=count,
            missing=int(stats.missing[j]),
            infinite=infinite,
            zeros=zeros,
            min=_number(stats.minimum[j]),
            max=_number(stats.maximum[j]),
            mean=_number(stats.mean[j]) if count else None,
            deviation=_number(np.sqrt(self.statistics.source_variance[j])) if count else None,
            low=_number(low),
            high=_number(high),
            mse=_number(self.errors[j]),
            nmse=_number(self.errors[j] / self.units[j]),
            scale=None if scale is None else "rank" if isinstance(scale, RankScale) else "log",
            scaled_nmse=_number(self.scaled_errors[j]),
            held_out_nmse=_number(self._held_out_shares[j]),
            cast_nmse=_number(self._cast_errors[j] / self.units[j]),
            clipped=clipped,
            clipped_share=clipped / max(count + infinite, 1),
            missing_share=int(stats.missing[j]) / max(self.statistics.rows, 1),
            lost_share=(zero_code_share if can_lose else 0.0) if damage else None,
            outliers=0 if is_raw else _outliers(values, low, high),
            drift=None,
            drifted=None,
        )
        if baseline:
            changes: dict[str, Any] = {"drifted": baseline.differs_from(quality)}
            if self.profile:
                changes["drift"], changes["drifted"] = judge_drift(quality, values, baseline, self.profile, j)
            quality = quality.model_copy(update=changes)
        is_logged, is_ranked = bool(self.logged[j]) or isinstance(scale, LogScale), isinstance(scale, RankScale)
        rule = self._rules.get(j)
        return AssessedFeature(
            quality, values, rule, baseline, is_logged, is_ranked, zero_code_share, largest_cast_error
        )


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _estimated_clipped(values: Distribution, low: float, high: float) -> int:
    below, up_to = values.count_below(np.array([low, np.nextafter(high, np.inf)]))
    return round(below + values.total - up_to)


def _outliers(values: Distribution, low: float, high: float) -> int:
    """Values beyond the fence that the codec clips."""
    if not len(values) or (values.low[0] >= low and values.high[-1] <= high):
        return 0
    kept = values.without_outliers()
    outside = (values.high < min(kept.low[0], low)) | (values.low > max(kept.high[-1], high))
    return int(values.count[outside].sum())
