"""The warnings about single features, each with the options that would help and are not yet in use."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...quantization.base.options import FitOptions
from ...quantization.errors import listing
from ...quantization.levels.logscale import log_scale_would_help
from ...quantization.quality.scaled import Rule, rounded
from ...quantization.statistics.distribution import Distribution
from .quality import FeatureQuality, Figures, QualityWarning

# About what 8 bits lose on a uniform feature.
_NOTABLE_CAST_NMSE = 1e-5
_SATURATED_SHARE = 0.25
# The years 2000 to 2050 in seconds since 1970.
_UNIX_SECONDS = (9.46e8, 2.53e9)

_LOG_SCALE_SCHEMES = ("clip", "means", "pca", "trellis", "auto")
_REFIT = (
    " If the change is lasting, fit again. --max-clipped and --max-error make a job stop when a change costs precision."
)
_GROWING = (
    "If a feature grows with time, as a timestamp does, pack an age or a time of day instead, or leave it out of "
    "--features so that it passes through. If seven digits are enough, --raw works too."
)
_MESSAGES = {
    "all_missing": "Every value is missing in {features}. Leave such a column out with --drop.",
    "infinite": "Infinite values saturate in {features}.",
    "outliers": "Outliers lie beyond the fitted range, and saturate, in {features}. If they matter, {remedies}.",
    "heavy_tail": "Many small non-zero values share the code of zero in {features}. To keep them apart, {remedies}.",
    "erased": "The error is as large as the variance in {features}. Use another scheme, more bits, or --raw.",
    "collapsed": "Most values share one code in {features}, because a few far ones set the range. Clean those, or "
    "{remedies}.",
    "cast": "Converting to float32 loses digits that matter in {features}. --raw is float32 too. Subtract an offset "
    "from such a column first, or pass it through instead of making it a feature.",
    "coarse": "Many scattered extreme values blur the statistics of {features}. Clean them, or use --raw.",
    "saturated": "Many values lie beyond the fitted range, and so decode to one value, in {features}. "
    f"{_GROWING} Any of these takes a new fit. For other causes, fit again on recent rows.",
    "drift": "The distribution differs from that of the fit's rows in {features}.{remedies}",
}


@dataclass
class AssessedFeature:
    """A feature's figures, and what else its warnings depend on."""

    quality: FeatureQuality
    values: Distribution
    rule: Rule | None
    baseline: Figures | None
    is_logged: bool
    is_ranked: bool
    zero_code_share: float
    """The share of non-zero values that get the code that zero would get."""
    largest_cast_error: float


def feature_warnings(features: list[AssessedFeature], options: FitOptions, sparse: set[str]) -> list[QualityWarning]:
    """One warning for each kind of problem and set of remedies. `sparse` names the sparse features."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for feature in features:
        name = feature.quality.name
        for kind, detail in _problems(feature):
            remedies = ""
            if kind == "drift":
                remedies = "" if feature.quality.bits == 32 else _REFIT  # A new fit does nothing for a raw feature.
            elif "{remedies}" in _MESSAGES[kind]:
                remedies = _remedies(feature, options, name in sparse)
            groups.setdefault((kind, remedies), {})[name] = f"{name} ({detail})" if detail else name
    return [
        QualityWarning(
            kind=kind,
            features=list(named),
            message=_MESSAGES[kind].format(features=listing(named.values()), remedies=remedies),
        )
        for (kind, remedies), named in groups.items()
    ]


def timestamp_advice(features: list[AssessedFeature]) -> list[str]:
    """Advice on the quantized features that look like Unix times, which outgrow any fit."""
    names = [each.quality.name for each in features if each.quality.bits != 32 and _looks_like_unix_time(each.values)]
    text = f"The values of {listing(names)} look like Unix times. If they are, later ones will all decode to one value."
    return [f"{text} {_GROWING}"] * bool(names)


def _remedies(feature: AssessedFeature, options: FitOptions, is_sparse: bool) -> str:
    """The options that would keep a feature's small and large values apart, and that this fit would accept."""
    remedies = []
    if options.goal != "model":
        takes_goal = "scheme" not in options.model_fields_set or options.scheme in ("auto", "means")
        conflicts = ["--scheme"] * (not takes_goal) + ["--target-error"] * bool(options.target_error)
        conflicts += [f"--{name}" for name in ("range", "percentiles") if name in options.model_fields_set]
        remedies.append("--goal model" + (f" (without {' or '.join(conflicts)})" if conflicts else ""))
    if not (feature.is_logged or feature.is_ranked) and (is_sparse or options.scheme in _LOG_SCALE_SCHEMES):
        remedies.append("--log-scale")
    remedies.append("more bits" if is_sparse else "--raw")
    choice = " or ".join(filter(None, [", ".join(remedies[:-1]), remedies[-1]]))
    return f"make a new fit with {choice}" if feature.baseline else f"use {choice}"


def _problems(feature: AssessedFeature) -> Iterator[tuple[str, str]]:
    """Each problem's kind, and a detail to put after the feature's name."""
    quality, values, is_raw = feature.quality, feature.values, feature.quality.bits == 32
    if not quality.count + quality.infinite and quality.missing_share == 1:  # Padding is neither.
        yield "all_missing", ""
    # --raw is asked for to keep values exact, so there a changed whole number matters whatever the variance.
    if (quality.cast_nmse or 0) > _NOTABLE_CAST_NMSE or (is_raw and feature.largest_cast_error >= 1):
        yield "cast", f"off by up to {feature.largest_cast_error:.3g}"
    if quality.drifted:
        yield "drift", ""
    if is_raw:
        return
    if quality.infinite:
        yield "infinite", f"{quality.infinite:,}"
    if _too_coarse(values):
        yield "coarse", ""
    if feature.baseline and (share := _saturated_share(quality, values, feature.baseline)):
        yield "saturated", f"{share:.0%}"
        return  # That explains the feature's error and its collapse to one code.
    if quality.outliers:
        yield "outliers", f"{quality.outliers:,}"
    elif quality.bits and quality.deviation and (quality.error or 0) - (quality.cast_nmse or 0) > 0.9:
        yield "erased", ""
    is_scaled = feature.is_logged or feature.is_ranked
    if not is_scaled and log_scale_would_help(values, quality.bits or 0, feature.zero_code_share):
        yield "heavy_tail", f"{feature.zero_code_share:.0%}"
    elif feature.rule and (quality.bits or 0) >= 4 and not quality.drifted and _collapsed(feature, feature.rule):
        yield "collapsed", ""


def _saturated_share(quality: FeatureQuality, values: Distribution, baseline: Figures) -> float:
    """The share of values beyond one end of the range, if that is large and far more than the fit's rows had."""
    if not len(values) or quality.low is None or quality.high is None:
        return 0.0
    below, up_to = values.count_below(np.array([quality.low, np.nextafter(quality.high, np.inf)])) / values.total
    share = float(max(below, 1 - up_to))
    return share if share > max(_SATURATED_SHARE, 2 * (baseline.clipped_share or 0)) else 0.0


def _looks_like_unix_time(values: Distribution) -> bool:
    """Whether all values but zeros could be recent times in seconds, or in milli-, micro- or nanoseconds."""
    if len(values) < 3:
        return False
    lowest, highest = values.where(values.centers != 0).quantiles([0, 1])
    return any(_UNIX_SECONDS[0] * unit < lowest and highest < _UNIX_SECONDS[1] * unit for unit in (1, 1e3, 1e6, 1e9))


def _collapsed(feature: AssessedFeature, rule: Rule) -> bool:
    """Whether most of the values differ yet get one code. The most frequent one, such as padding, does not count."""
    values = feature.values
    if len(values) < 3:
        return False
    others = values.where(np.arange(len(values)) != values.count.argmax())
    ends = others.quantiles([0.1, 0.9])
    first, second = rounded(ends, rule)
    return bool(ends[0] < ends[1] and first == second) or feature.zero_code_share > 0.5


def _too_coarse(values: Distribution) -> bool:
    """Whether a few wide bins hold most of the rows, because strays have used up the sketch."""
    spread = values.count[values.high - values.low > 0]
    return len(values) > 512 and np.sort(spread)[-8:].sum() > values.total / 2
